"""The autotuner: `autotune`, and the way by which calls reach the core."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import Fields, context_of
from foveate._tune import results
from foveate._tune.search import search
from foveate._tune.trials import GpuTrials

_lock = threading.RLock()  # Two searches at once would disturb each other's timings.
_scopes: list[object] = []  # Not for each thread, since autograd has threads of its own.
_loaded: set[int] = set()


@contextlib.contextmanager
def autotune() -> Iterator[None]:
    """GPU calls inside, backward passes too, are tuned unless a result for their kind is stored.

    The winners are kept on disk, and later calls use them with or without this. The logger
    "foveate" reports the progress. Tuning waits for the device.
    """
    _loaded.clear()  # Other processes may have stored more.
    _scopes.append(None)
    try:
        yield
    finally:
        _scopes.pop()


def steered_context(like: Tensor) -> Fields:
    """The context for a call that stored results apply to."""
    if torch.are_deterministic_algorithms_enabled():
        return context_of(like, _core.Steering(uses_results=False))
    if like.is_cuda and (device := like.get_device()) not in _loaded:
        _publish(device)
    return context_of(like)


def launch(
    enter: Callable[[Fields], None],
    like: Tensor,
    outputs: Sequence[Tensor | None],
    prefilled: bool = False,
) -> None:
    """`enter(context)` calls the core, which writes `outputs`: all of them, unless `prefilled`."""
    if _scopes and like.is_cuda and not torch.are_deterministic_algorithms_enabled():
        _tune(GpuTrials(enter, like, [t for t in outputs if t is not None], prefilled))
    enter(steered_context(like))


def attend_directly(call: Any, by_token: bool = False) -> Tensor | None:
    """The binding's shorter way, which makes its own context. None if the call needs more."""
    return None if _scopes else _core.attend_directly(call, _loaded, by_token)


def _publish(device: int) -> None:
    _core.set_tuning_results(device, results.usable_on(torch.cuda.get_device_name(device)))
    _loaded.add(device)


def _tune(trials: GpuTrials) -> None:
    device = trials.like.get_device()
    with _lock, torch.cuda.device(device), torch.no_grad():
        if device not in _loaded:
            _publish(device)
        if not trials.untuned():
            return
        if torch.cuda.is_current_stream_capturing():
            warnings.warn(
                "a call cannot be tuned while it is captured: run it once before", stacklevel=2
            )
            return
        _publish(device)
        for job in trials.untuned():
            with trials.running(job.key):
                found = search(job, trials)
            results.store(found.result(torch.cuda.get_device_name(device), job.key))
            _publish(device)
