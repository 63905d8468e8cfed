"""Candidates, keys and the identity of a configuration. None of this needs a GPU."""

from functools import partial

import pytest
import torch

import foveate
from foveate import _core, masks
from foveate._binding.tensors import context_of
from foveate._ops.flex.attention import checked_call
from foveate._tune import results
from reference import deterministic


def inputs(L=4096, E=128, H=16):
    return [torch.empty(E, dtype=torch.bfloat16).expand(4, H, L, E)] * 3


def explain(config=None, qkv=None, **options):
    return foveate.explain(
        *(qkv or inputs()), kernel_options={"config": config}, arch="sm_90a", **options
    )


def survey(qkv=None, trial=None, backward=False, **options):
    qkv = qkv or inputs()
    steered = (
        {} if trial is None else {"key": survey(qkv, None, backward, **options).key, "trial": trial}
    )
    steering = _core.Steering(surveys=True, **steered)
    arguments = checked_call(*qkv, **options)
    _core.explain(context_of(qkv[0], steering), arguments, [], "sm_90a", backward, False, False)
    return steering.jobs[0]


def builds():
    return foveate.stats().compiles + foveate.stats().disk_loads


def test_what_cannot_fit_is_dropped_before_compiling():
    before = builds()
    narrow, wide = (survey(inputs(E=E)) for E in (64, 256))
    assert builds() == before
    assert "192x128-s2-smem" in narrow.candidates
    assert not [name for name in wide.candidates if name.startswith(("192", "128x128"))]
    assert "128x80-s2-smem" in wide.candidates
    assert "64x32-s2-smem" in wide.smaller


def test_options_count_in_removing_duplicates():
    job = survey(trial=" usage = 8, 128x128-s2-regs ,tiles=4")
    assert job.config == "128x128-s2-regs,tiles=4,usage=8"
    assert job.variations == [
        "128x128-s2-regs,tiles=1,usage=8",
        "128x128-s2-regs,tiles=4,usage=2",
    ]


def test_options_reach_the_compiler_and_its_cache_but_not_the_source():
    plain, before = explain("64x64-s2-smem"), builds()
    capped = explain("64x64-s2-smem,maxregs=136")
    assert builds() == before + 1
    assert capped.source == plain.source
    assert capped.registers <= 136 < plain.registers
    assert explain("64x64-s2-smem,maxregs=136,tiles=3").registers == capped.registers
    assert builds() == before + 1


def test_options_survive_a_round_trip_to_disk():
    config = "64x64-s2-smem,splits=3,maxregs=136"
    results.store(
        {"device": "any", "kernels": _core.KERNEL_VERSION, "key": survey().key, "config": config}
    )
    _core.set_tuning_results(-1, results.usable_on("any"))
    report = explain()
    assert (report.config, report.why_config, report.splits) == (config, "tuned", 3)
    assert report.registers <= 136
    assert explain("usage=8").why_config == "pinned"
    with deterministic():
        assert (explain().config, explain().why_config[-15:]) == (
            "192x80-s2-smem",
            "ignores timings",
        )


def test_options_stay_with_every_fallback():
    assert all(name.endswith(",usage=8") for name in survey(trial="usage=8").smaller)
    # With so few registers, the first choice spills.
    decode = partial(explain, qkv=inputs(L=1, E=256))
    first, fallback = decode(), decode("maxregs=176")
    assert fallback.config.endswith(",maxregs=176")
    assert fallback.config.split(",")[0] != first.config
    assert fallback.registers <= 176


@pytest.mark.parametrize("stored", ["192x128-s3-regs", "128x128-s2-regs,speed=9"])
def test_a_stored_result_that_cannot_be_used_is_explained(stored):
    _core.set_tuning_results(-1, {survey().key: stored})
    assert (explain().config, stored in explain().why_config) == ("192x80-s2-smem", True)


def test_keys_have_buckets_of_shape_and_sparsity():
    key = lambda width=300, **sizes: (
        survey(inputs(**sizes), mask_mod=masks.sliding_window(width)).key
    )
    assert key() == key(280, L=3900, H=13)
    assert (
        len(
            {key(), key(1100), key(L=4097), key(E=64), key(H=17), survey(mask_mod=masks.causal).key}
        )
        == 6
    )
    assert [key(width).split("kept=")[1] for width in (1, 256, 1024, 4096)] == [
        "1/64",
        "1/16",
        "1/4",
        "1/2",
    ]
    assert survey(mask_mod=masks.documents(torch.zeros(4096))).key.endswith("kept=unknown")
    assert survey(backward=True).key.startswith("backward torch.bfloat16 size=128/128 heads=64")


def test_each_pass_can_be_pinned():
    both = "128x64-s3-regs; dkv-64x64-s2 + dq-128x64-s4,tiles=2"
    assert [explain(both, backward=b).config for b in (False, True)] == both.split("; ")
    assert explain("128x64-s3-regs", backward=True).config == explain(backward=True).config
    with deterministic(), pytest.raises(ValueError, match="must be one of: dqkv-128x64-s3-relay"):
        explain("dqkv-128x64-s3", backward=True)
    with deterministic(), pytest.raises(ValueError, match="tiles is 2 but"):
        explain("dqkv-128x64-s3-relay,tiles=2", backward=True)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("128x128-s2-regs,tiles=0", "tiles is 0"),
        ("tiles=two", "tiles is two"),
        ("usage=3 --help", "usage is 3 --help"),
        ("128x128-s2-regs,fast", "must be splits="),
        ("128x128-s2-regs-c2,splits=2", "in a cluster"),
        ("128x128-s2-regs,maxregs=160", "leave maxregs out"),
        ("usage=2;usage=3", "once at most"),
    ],
)
def test_bad_pins(config, message):
    with pytest.raises(ValueError, match=message):
        explain(config)


def test_tuning_leaves_the_cpu_alone(tuning_file):
    with foveate.autotune():
        foveate.flex_attention(*torch.randn(3, 1, 1, 70, 16))
    assert not tuning_file.exists()
