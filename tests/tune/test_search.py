"""The search, on a device whose timings and faults the test decides."""

import math
from types import SimpleNamespace

import pytest
import torch

from foveate._tune.search import search
from foveate._tune.trials import agree


class Trials:
    def __init__(self, seconds, variations=(), broken=(), wrong=()):
        self.seconds, self.variations, self.broken, self.wrong = seconds, variations, broken, wrong
        self.checked = []

    def build(self, config):
        config = config or "a"
        if config in self.broken:
            raise ValueError(f"{config} is too large")
        kernel = config.split(",")[0]
        return SimpleNamespace(config=config, variations=[f"{kernel},{v}" for v in self.variations])

    def check(self, config):
        self.checked.append(config)
        if config in self.wrong:
            raise RuntimeError(f"{config} differs")

    def time(self, config):
        return self.seconds.get(config, 9)


JOB = SimpleNamespace(key="a call", config="", candidates=["a", "b", "b", "c"], smaller=["s", "t"])


def test_it_finds_the_best_kernel_and_then_its_best_options():
    trials = Trials({"a": 4, "b": 3, "b,usage=2": 5, "b,usage=8": 2}, ["usage=2", "usage=8"])
    assert search(JOB, trials) == ("b,usage=8", 2, "a", 4)
    assert trials.checked == ["a", "b", "c", "b,usage=2", "b,usage=8"]


def test_a_gain_within_the_noise_keeps_the_default():
    assert search(JOB, Trials({"a": 1, "b": 0.99})).config == "a"


def test_a_wrong_or_broken_candidate_is_logged_and_never_wins(caplog):
    trials = Trials({"a": 4, "b": 1, "c": 1}, broken=["b"], wrong=["c"])
    assert search(JOB, trials).config == "a"
    assert caplog.messages == ["tuning skips b: b is too large", "tuning skips c: c differs"]


def test_smaller_ones_are_tried_if_all_fail():
    assert search(JOB, Trials({"t": 1}, broken=["a", "b"], wrong=["c"])).config == "t"


def test_one_error_lists_every_reason():
    with pytest.raises(RuntimeError, match="no configuration works for a call") as raised:
        search(JOB, Trials({}, broken=["a", "b", "s"], wrong=["c", "t"]))
    for reason in ("a is too large", "b is too large", "c differs", "s is too large", "t differs"):
        assert reason in str(raised.value)


def test_agreement_allows_rounding_but_not_one_wrong_row():
    expected = (torch.randn(4096, 64) / torch.arange(1, 4097)[:, None].sqrt()).bfloat16()
    expected[5, 5] = -math.inf
    assert agree(expected * (1 + torch.randn_like(expected) / 256), expected)
    for wrong in (0, math.nan, math.inf, expected[-2]):
        found = expected.clone()
        found[-1] = wrong
        assert not agree(found, expected)
    assert not agree(expected.nan_to_num(), expected)
    assert not agree(torch.tensor([1000, 1001]), torch.tensor([1000, 1002]))
