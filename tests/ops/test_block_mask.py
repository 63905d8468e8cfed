import pytest
import torch
from torch.nn.attention import flex_attention as pytorch

import foveate
from foveate import masks
from reference import check, make_qkv

LISTS = [
    f"{full}{side}_{part}"
    for full in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]


def per_head(b, h, q, kv):
    return (q - kv + 30 * b).abs() < 70 + 100 * h


@pytest.mark.parametrize("size", [16, 128, (48, 200), 1000], ids=str)
@pytest.mark.parametrize("mask_mod", [masks.causal, per_head, foveate.noop_mask])
def test_lists_equal_pytorchs(device, mask_mod, size):
    ours, theirs = (
        m.create_block_mask(mask_mod, 2, 3, 400, 530, device, size) for m in (foveate, pytorch)
    )
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name), msg=name)
    assert (ours.shape, ours.BLOCK_SIZE, ours.mask_mod) == (
        theirs.shape,
        theirs.BLOCK_SIZE,
        mask_mod,
    )


@pytest.mark.parametrize("size", [7, 64, 128, (256, 32)], ids=str)
@pytest.mark.parametrize("separate", [True, False])
def test_attention_with_any_block_size(device, size, separate):
    blocks = foveate.create_block_mask(
        per_head, 5, 8, 333, 450, device, size, separate_full_blocks=separate
    )
    assert (blocks.full_kv_indices is not None) == separate
    check(make_qkv(device, 5, 8, 333, 450, Hkv=2), mask_mod=per_head, block_mask=blocks)


def from_lists(device, counts, indices, *full, mask_mod=None):
    lists = [torch.tensor([[rows]], device=device) for rows in (counts, indices, *full)]
    return foveate.BlockMask.from_kv_blocks(
        *lists, mask_mod=mask_mod, seq_lengths=(256, 384), compute_q_blocks=False
    )


def test_lists_decide_and_the_function_counts_in_partial_blocks_alone(device):
    even = lambda b, h, q, kv: kv % 2 == 0
    blocks = from_lists(device, [2, 0], [[2, 0], [99, -7]], [1, 1], [[2], [1]], mask_mod=even)
    classes = torch.tensor([[1, 0, 2], [0, 2, 0]], device=device)
    listed = lambda b, h, q, kv: classes[q // 128, kv // 128] + (kv % 2 == 0) >= 2
    check(make_qkv(device, L=256, S=384), mask_mod=listed, block_mask=blocks)


@pytest.mark.parametrize(
    ("counts", "indices"),
    [([2, 1], [[0, 3], [1, 0]]), ([2, 1], [[-1, 0], [1, 0]]), ([1, 3], [[0, 0], [1, 1]])],
)
def test_a_bad_entry_is_reported_or_skipped(device, counts, indices, monkeypatch):
    qkv, blocks = make_qkv(device, L=256, S=384), from_lists(device, counts, indices)
    if device == "cuda":
        check(qkv, mask_mod=lambda b, h, q, kv: q // 128 == kv // 128, block_mask=blocks)
        monkeypatch.setenv("FOVEATE_DEBUG", "1")
    with pytest.raises(ValueError, match="block_mask has an entry out of range"):
        foveate.flex_attention(*qkv, block_mask=blocks)


@pytest.mark.parametrize(("B", "H", "named"), [(None, 2, "B=None"), (2, None, "H=None")])
def test_an_axis_left_out_but_used(device, B, H, named):
    blocks = foveate.create_block_mask(per_head, B, H, 200, 200, device).to(device)
    check(make_qkv(device, B or 1, H or 1), mask_mod=per_head, block_mask=blocks)
    with pytest.raises(ValueError, match=named):
        foveate.flex_attention(*make_qkv(device), block_mask=blocks)


def test_an_axis_that_is_touched_but_does_not_matter(device):
    mask_mod = foveate.and_masks(masks.causal, foveate.noop_mask)
    check(
        make_qkv(device),
        mask_mod=mask_mod,
        block_mask=foveate.create_block_mask(mask_mod, None, None, 200, 200, device),
    )


@pytest.mark.parametrize(("L", "S"), [(0, 200), (200, 0)])
def test_empty_lengths(device, L, S):
    blocks = foveate.create_block_mask(masks.causal, None, None, L, S, device)
    assert not blocks.kv_num_blocks.any()
    assert not blocks.q_num_blocks.any()
    assert not foveate.flex_attention(*make_qkv(device, L=L, S=S), block_mask=blocks).any()
