"""A ready function is recorded once, unless that could ever show."""

import copy
import dataclasses
import pickle

import pytest
import torch

import foveate
from foveate import masks, scores
from foveate._functions.record import record_mask, record_score
from reference import kept_by_kernel, make_qkv

CPU = torch.device("cpu")


def assert_follows(mask_mod, batches=1):
    expected = foveate.create_mask(mask_mod, batches, 1, 8, 8, "cpu")
    assert torch.equal(kept_by_kernel(mask_mod, (batches, 1, 8, 8), "cpu"), expected)


@pytest.mark.parametrize(
    "mask_mod",
    [
        masks.causal,
        masks.neighbourhood((2, 4), (1, 3)),
        ~masks.shifted(masks.sliding_window(3), 2) | masks.documents(torch.arange(8) // 3),
    ],
    ids=repr,
)
def test_a_ready_mask_is_recorded_once_for_a_device(mask_mod):
    stored = pickle.dumps(mask_mod)
    tape = record_mask(mask_mod, CPU)
    assert record_mask(mask_mod, CPU) is tape
    assert record_mask(mask_mod, torch.device("meta")).device.type == "meta"
    assert pickle.dumps(mask_mod) == stored
    assert copy.copy(mask_mod) == mask_mod
    with pytest.raises(TypeError, match="score_mod must be a function of"):
        record_score(mask_mod, CPU)


def test_what_a_user_adds_is_recorded_at_every_call():
    reach = 1

    class Near(masks.Causal):
        def __call__(self, b, h, q, kv):
            return q - kv < reach

    @dataclasses.dataclass(frozen=True)
    class Far(masks.ReadyMask):
        def __call__(self, b, h, q, kv):
            return q - kv >= reach

    mask_mods = Near(), ~Far(), masks.causal & (lambda b, h, q, kv: q - kv < reach)
    for reach in (1, 4):  # noqa: B007
        for mask_mod in mask_mods:
            assert_follows(mask_mod)


def test_a_tensor_may_change_its_values_storage_dtype_and_shape():
    offset = torch.tensor([1, 2])
    mask_mod = masks.shifted(masks.causal, offset)
    for change in (
        lambda: None,
        lambda: offset.add_(2),
        lambda: offset.set_(torch.tensor([5, 0, -1])[::2]),
        lambda: setattr(offset, "data", torch.tensor([-2, 1], dtype=torch.int16)),
        lambda: setattr(offset, "data", torch.tensor([3])),
        lambda: setattr(offset, "data", torch.tensor([-3])),
        lambda: torch.utils.swap_tensors(offset, torch.tensor(2)),
    ):
        change()
        assert_follows(mask_mod, batches=2)


def test_what_is_computed_from_a_tensor_is_computed_anew():
    cap, qkv = torch.tensor(1.0), make_qkv("cpu", L=8, dtype=torch.float32)
    score_mod = scores.soft_cap(cap)
    for value in (1.0, 0.25):
        cap.fill_(value)
        torch.testing.assert_close(
            foveate.flex_attention(*qkv, score_mod),
            foveate.flex_attention(*qkv, scores.soft_cap(value)),
        )


def test_another_default_dtype_records_anew():
    tape = record_mask(masks.causal, CPU)
    torch.set_default_dtype(torch.float64)
    try:
        assert record_mask(masks.causal, CPU) is not tape
    finally:
        torch.set_default_dtype(torch.float32)
