"""A tile that the planner calls empty or full really is, and it misses none."""

import random

import pytest
import torch

import foveate
from random_functions import SHAPE, build, draw_mask, eagerly
from reference import on_grid


def listed(counts, indices):
    in_use = torch.arange(indices.shape[-1]) < counts.cpu()[..., None]
    return torch.zeros_like(in_use).scatter(-1, indices.cpu().long(), in_use)


@pytest.mark.parametrize("first_seed", range(1000, 1024))
def test_classes_of_random_masks(device, first_seed):
    for seed in range(first_seed, 1500 if device == "cpu" else 1024, 24):
        source = draw_mask(seed, depth=1 + seed % 3)
        keep, rng = eagerly(source), random.Random(seed)
        for size in [(1, 1), (2, 3), (rng.randint(3, 20), rng.randint(3, 20)), (70, 75)]:
            blocks = foveate.create_block_mask(build(source, device), *SHAPE, device, size)
            padded = torch.nn.functional.pad(keep, (0, -SHAPE[3] % size[1], 0, -SHAPE[2] % size[0]))
            tiles = padded.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0]))
            some, full = tiles.any((3, 5)), tiles.all((3, 5))
            assert torch.equal(listed(blocks.full_kv_num_blocks, blocks.full_kv_indices), full), (
                source
            )
            assert torch.equal(listed(blocks.kv_num_blocks, blocks.kv_indices), some & ~full), (
                source
            )


def test_one_pair_keeps_a_tile_from_being_empty_or_full(device):
    table = torch.zeros(512, 512, dtype=torch.bool, device=device)
    table[:256], table[77, 301], table[401, 99] = True, False, True
    blocks = foveate.create_block_mask(lambda b, h, q, kv: table[q, kv], 1, 1, 512, 512, device)
    assert listed(blocks.kv_num_blocks, blocks.kv_indices)[0, 0].nonzero().tolist() == [
        [0, 2],
        [3, 0],
    ]
    assert blocks.full_kv_num_blocks.flatten().tolist() == [3, 4, 0, 0]


@pytest.mark.parametrize(("start", "width"), [(0, 400), (0, 391), (5, 400)])
@pytest.mark.parametrize("turned", [False, True])
def test_a_table_is_read_to_the_edges_of_its_tiles(device, start, width, turned):
    """Each tile is of one value but for one entry at most, which is often at its edge."""
    blocks, rng = torch.rand(3, 2, 7, 9) < 0.5, random.Random(0)
    table = blocks.repeat_interleave(56, 2).repeat_interleave(48, 3)[..., :391, :391].clone()
    for b, h, row, column in (torch.rand(blocks.shape) < 0.4).nonzero().tolist():
        q, kv = 56 * row + rng.choice([0, 9, 55]), 48 * column + rng.choice([0, 17, 47])
        table[b, h, min(q, 390), min(kv, 390)] ^= True
    stored = torch.rand(3, 2, 391, width, device=device) < 0.5
    stored = stored[..., start : start + 391].copy_(table.mT if turned else table)
    mask_mod = lambda b, h, q, kv: stored[b, h, kv, q] if turned else stored[b, h, q, kv]
    found = foveate.create_block_mask(mask_mod, 3, 2, 391, 391, device, (56, 48))
    tiles = torch.nn.functional.pad(table, (0, 41, 0, 1)).view(3, 2, 7, 56, 9, 48)
    some, full = tiles.any((3, 5)), tiles.all((3, 5))
    assert torch.equal(listed(found.full_kv_num_blocks, found.full_kv_indices), full)
    assert torch.equal(listed(found.kv_num_blocks, found.kv_indices), some & ~full)


def test_rows_of_more_tiles_than_a_thread_block_has_threads(device):
    blocks = foveate.create_block_mask(foveate.masks.causal, 1, 1, 1200, 1200, device, 2)
    assert blocks.full_kv_num_blocks.flatten().tolist() == list(range(600))
    assert blocks.kv_indices[0, 0, :, 0].tolist() == list(range(600))


@pytest.mark.parametrize("size", [(64, 1), (3, 2)], ids=str)
def test_coarse_levels_decide_what_fine_ones_would(device, size):
    ids = torch.randint(400, (9001,), device=device).eq(0).cumsum(0)
    mask_mod = lambda b, h, q, kv: (
        ((ids[q * 47 + h] == ids[kv]) & (kv <= q * 47)) | ((kv > 8000) & ((q * kv) % 7 != b))
    )
    shape = (2, 2, 192, 9000)
    blocks = foveate.create_block_mask(mask_mod, *shape, device, size)
    tiles = on_grid(mask_mod, shape, device).cpu().unflatten(3, (-1, size[1]))
    tiles = tiles.unflatten(2, (-1, size[0]))
    some, full = tiles.any((3, 5)), tiles.all((3, 5))
    assert torch.equal(listed(blocks.full_kv_num_blocks, blocks.full_kv_indices), full)
    assert torch.equal(listed(blocks.kv_num_blocks, blocks.kv_indices), some & ~full)
    assert torch.equal(listed(blocks.full_q_num_blocks, blocks.full_q_indices), full.mT)
    assert torch.equal(listed(blocks.q_num_blocks, blocks.q_indices), (some & ~full).mT)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8, torch.half], ids=str)
def test_labels_in_any_order_and_labels_that_return(device, dtype):
    """A difference hides the comparison from the planner, which then evaluates the tiles."""
    length = 1500 if device == "cpu" else 33_000  # Shorter ones get no table of labels.
    runs = torch.rand(2, 2, length, device=device).lt(12 / length).cumsum(-1)
    ids, tags = torch.randint(-20, 20, (100,), device=device)[runs].to(dtype)
    if dtype.is_floating_point:
        ids[0, :200], ids[0, -200:], ids[1, 300:400] = 0.0, -0.0, torch.nan
    for form in (
        lambda same, b, q, kv: same(ids[b, q], ids[b, kv]) & (q >= kv),
        lambda same, b, q, kv: ~same(ids[b, kv], tags[0, q]),
        lambda same, b, q, kv: same(ids[b, q], ids[b, kv]) | same(tags[b, kv], tags[b, q]),
    ):
        expected, *found = (
            foveate.create_block_mask(
                lambda b, h, q, kv: form(same, b, q, kv),  # noqa: B023
                *(2, 1, length - 9, length, device, (40, 100)),
            )
            for same in (lambda x, y: x - y == 0, lambda x, y: x == y, lambda x, y: ~(x != y))
        )
        for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
            assert all(torch.equal(getattr(one, name), getattr(expected, name)) for one in found)


@pytest.mark.parametrize("ordered", [True, False])
def test_documents_of_a_million_tokens(device, ordered):
    length = 2**20
    ids = torch.arange(length, device=device) // 3001
    labels = ids if ordered else torch.randperm(400, device=device)[ids] << 40
    blocks = foveate.create_block_mask(
        foveate.masks.documents(labels), 1, 1, length, length, device, 256
    )
    row = torch.arange(length // 256, device=device)
    start = ids[row * 256] * 3001
    within_one = ids[row * 256] == ids[row * 256 + 255]
    full = (row + start // -256).clamp(min=0) * within_one
    assert torch.equal(blocks.full_kv_num_blocks[0, 0], full)
    assert torch.equal(blocks.kv_num_blocks[0, 0], row - start // 256 + 1 - full)
