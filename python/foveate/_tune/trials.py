"""Runs one call under other configurations, on its own inputs and into its own outputs."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import Fields, context_of

_SECONDS_PER_TIMING = 0.003
_MOST_REPEATS = 12
_SWEPT_BYTES, _SWEEPS = 64 << 20, 4


def agree(found: Tensor, expected: Tensor) -> bool:
    """Row by row, so that one wrong tile shows among thousands. Rounding stays far below this."""
    if not expected.is_floating_point() or expected.numel() == 0:
        return torch.equal(found, expected)
    finite = expected.isfinite()
    if not bool(
        (
            (found == expected) | (found.isfinite() & finite) | (found.isnan() & expected.isnan())
        ).all()
    ):
        return False
    sizes, errors = (
        torch.linalg.vector_norm(t.where(finite, 0), dim=-1, dtype=torch.float32)
        for t in (expected, found - expected)
    )
    return bool((errors <= sizes / 32 + sizes.mean() / 128).all())


class GpuTrials:
    def __init__(
        self,
        enter: Callable[[Fields], None],
        like: Tensor,
        outputs: Sequence[Tensor],
        prefilled: bool,
    ) -> None:
        self.like = like
        self._enter, self._outputs, self._prefilled = enter, outputs, prefilled
        self._key = ""
        self._initial: list[Tensor] = []
        self._expected: list[Tensor] = []
        self._repeats = 1

    def untuned(self) -> list[_core.Job]:
        return self._steer(surveys=True).jobs

    @contextlib.contextmanager
    def running(self, key: str) -> Iterator[None]:
        self._key, self._expected, self._repeats = key, [], 1
        self._initial = [output.clone() for output in self._outputs if self._prefilled]
        self._swept = self.like.new_empty(_SWEPT_BYTES, dtype=torch.uint8)
        torch.cuda.synchronize()
        yield
        self._reset()
        self._expected = []

    def build(self, config: str) -> _core.Job:
        return self._steer(key=self._key, trial=config, surveys=True).jobs[0]

    def check(self, config: str) -> None:
        self._reset()
        self._steer(key=self._key, trial=config)
        if not self._expected:
            self._expected = [output.clone() for output in self._outputs]
            self._repeats = min(math.ceil(_SECONDS_PER_TIMING / self.time(config)), _MOST_REPEATS)
        elif not all(map(agree, self._outputs, self._expected)):
            raise RuntimeError("its result differs from the default's")

    def time(self, config: str) -> float:
        spans = [
            [torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(self._repeats)
        ]
        for start, end in spans:
            # This empties the cache, and lets the host run ahead so that its time does not count.
            for _ in range(_SWEEPS):
                self._swept.zero_()
            start.record()
            self._steer(key=self._key, trial=config)
            end.record()
        end.synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in spans)) / 1e3

    def _reset(self) -> None:
        """A configuration that writes nothing must not inherit the right answer."""
        for at, output in enumerate(self._outputs):
            if self._prefilled:
                output.copy_(self._initial[at])
            else:
                output.fill_(math.nan if output.is_floating_point() else -2)

    def _steer(self, *, key: str = "", trial: str = "", surveys: bool = False) -> _core.Steering:
        steering = _core.Steering(key=key, trial=trial, surveys=surveys)
        self._enter(context_of(self.like, steering))
        return steering
