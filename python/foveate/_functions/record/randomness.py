"""A function runs once for all pairs, so a random number in it would be drawn once."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

# This mode of PyTorch's dispatcher refuses random operators, and costs the others nothing.
_MODE = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))
_enter, _leave = torch._C._vmapmode_increment_nesting, torch._C._vmapmode_decrement_nesting
_MISSED = "native_dropout", "rrelu_with_noise", "binomial", "_standard_gamma", "_sample_dirichlet"

_recording: set[int] = set()  # Threads.


def refusal() -> TypeError:
    return TypeError(
        "a mask or score function cannot draw random numbers. Pass dropout_p= to drop attention "
        "weights, or draw a tensor beforehand and index that"
    )


def is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return "dropout" in name or any(torch.Tag.nondeterministic_seeded in o.tags for o in overloads)


def call_without_random_numbers(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    thread = threading.get_ident()
    _recording.add(thread)
    _enter()
    try:
        return function(*arguments)
    except RuntimeError as error:
        if "random operations inside of vmap" not in str(error):
            raise
        raise refusal().with_traceback(error.__traceback__) from None
    finally:
        _leave()
        _recording.discard(thread)


def _refuse_while_recording(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if threading.get_ident() in _recording:
        raise refusal()
    with torch._C._ExcludeDispatchKeyGuard(_MODE):
        return operator(*args, **kwargs)


_library = torch.library.Library("aten", "IMPL", "VmapMode")
for _name in _MISSED:
    _operator = getattr(torch.ops.aten, _name).default
    _library.impl(_name, functools.partial(_refuse_while_recording, _operator))
