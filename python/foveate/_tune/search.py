"""Finds a launch's fastest configuration. It knows nothing of attention, nor of the device."""

import logging
import os
import statistics
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

from foveate import _core
from foveate._tune.results import Result

_log = logging.getLogger("foveate")

_WORTH_A_RACE = 1.12  # Times the best first timing.
_MOST_RIVALS = 5
_LAPS = 5
_LEAST_GAIN = 0.015  # Less is noise, and the incumbent stays.
_MOST_ROUNDS = 3  # Of variations.


class Trials(Protocol):
    def build(self, config: str) -> _core.Job:
        """Compiles it, and names it in full. Many threads call this at once."""

    def check(self, config: str) -> None:
        """Runs it, and raises unless its results are those of the first that ran."""

    def time(self, config: str) -> float: ...


class Found(NamedTuple):
    config: str
    seconds: float
    default: str  # Or the first that worked.
    default_seconds: float

    def result(self, device: str, key: str) -> Result:
        return {
            "device": device,
            "kernels": _core.KERNEL_VERSION,
            "key": key,
            "config": self.config,
            "microseconds": round(self.seconds * 1e6, 1),
            "default": self.default,
            "default_microseconds": round(self.default_seconds * 1e6, 1),
        }


class _Search:
    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.seen: set[str] = set()
        self.working: dict[str, _core.Job] = {}
        self.failures: dict[str, str] = {}

    def admit(self, configs: Iterable[str]) -> list[str]:
        """The full names of those that are new, build, run and agree."""
        new = [config for config in dict.fromkeys(configs) if config not in self.seen]
        _log.info("compiling and checking %d configurations", len(new))
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            builds = [pool.submit(self.trials.build, config) for config in new]
        admitted = []
        for config, build in zip(new, builds, strict=True):
            try:
                job = build.result()
                if job.config not in self.seen:
                    self.seen.add(job.config)
                    self.trials.check(job.config)
                    self.working[job.config] = job
                    admitted.append(job.config)
            except (RuntimeError, ValueError) as error:
                self.failures[config or "the default"] = str(error)
                _log.warning("tuning skips %s: %s", config or "the default", error)
        self.seen.update(new)
        return admitted

    def race(self, configs: list[str]) -> dict[str, float]:
        """In turns, since a card's speed drifts."""
        laps: dict[str, list[float]] = {config: [] for config in configs}
        for lap in range(_LAPS):
            for config in reversed(laps) if lap % 2 else laps:
                laps[config].append(self.trials.time(config))
        return {config: statistics.median(times) for config, times in laps.items()}

    def best_of(self, incumbent: str, rivals: list[str]) -> str:
        first = {config: self.trials.time(config) for config in (incumbent, *rivals)}
        bar = _WORTH_A_RACE * min(first.values())
        close = sorted((c for c in rivals if first[c] <= bar), key=first.__getitem__)
        if not close:
            return incumbent
        _log.info("timing %d configurations", len(close[:_MOST_RIVALS]) + 1)
        seconds = self.race([incumbent, *close[:_MOST_RIVALS]])
        seconds[incumbent] *= 1 - _LEAST_GAIN
        return min(seconds, key=seconds.__getitem__)


def search(job: _core.Job, trials: Trials) -> Found:
    """First among the kernels, and then one setting at a time for as long as that gains."""
    _log.info("tuning %s", job.key)
    state = _Search(trials)
    working = state.admit([job.config, *job.candidates]) or state.admit(job.smaller)
    if not working:
        reasons = "".join(f"\n  {config}: {why}" for config, why in state.failures.items())
        raise RuntimeError(f"no configuration works for {job.key}:{reasons}")
    default = working[0]
    best = state.best_of(default, working[1:])
    for _ in range(_MOST_ROUNDS):
        before, best = best, state.best_of(best, state.admit(state.working[best].variations))
        if best == before:
            break
    # Afresh, since the timings that chose the winner flatter it.
    seconds = state.race([default, best])
    best = min(seconds, key=seconds.__getitem__)
    _log.info("chose %s, %.2fx as fast as %s", best, seconds[default] / seconds[best], default)
    return Found(best, seconds[best], default, seconds[default])
