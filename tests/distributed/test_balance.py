import pytest
import torch

from foveate import masks
from foveate._bench.workloads import gpu_workloads
from foveate.distributed import _balance, balanced_positions


@pytest.mark.parametrize(("length", "ranks"), [(0, 2), (3, 4), (1000, 1), (5000, 3), (8192, 8)])
def test_each_token_is_dealt_once(length, ranks):
    shards = balanced_positions(masks.causal, length, ranks, device="cpu")
    assert torch.equal(torch.cat(shards).sort().values, torch.arange(length))
    assert {len(shard) for shard in shards} <= {length // ranks, -(-length // ranks)}
    assert all((shard.diff() > 0).all() for shard in shards)


def test_causal_pairs_early_with_late(monkeypatch):
    monkeypatch.setattr(_balance, "_BLOCKS_AT_ONCE", 100)
    shards = balanced_positions(masks.causal, 4096, 4, device="cpu")
    assert [(s[::512] // 512).tolist() for s in shards] == [[0, 7], [1, 6], [2, 5], [3, 4]]


def test_a_window_stays_contiguous():
    for shard in balanced_positions(masks.sliding_window(128), 2**16, 4, device="cpu"):
        assert (shard.diff() == 1).all()


def test_documents_on_eight_ranks_are_even_in_tiles_and_in_pairs():
    mask_mod, keys = gpu_workloads("cpu")["documents"].mask_mod, torch.arange(32768)
    tiles, pairs = [], []
    for shard in balanced_positions(mask_mod, 32768, 8, device="cpu"):
        kept = mask_mod(0, 0, shard[:, None], keys)
        tiles.append(int(kept.view(-1, 128, 256, 128).any(3).any(1).sum()))
        pairs.append(int(kept.count_nonzero()))
    assert max(tiles) <= 1.02 * sum(tiles) / 8
    assert max(pairs) <= 1.1 * sum(pairs) / 8


def test_a_mask_that_uses_the_batch_needs_its_size():
    with pytest.raises(ValueError, match="B is None"):
        balanced_positions(masks.prefix_lm(torch.tensor([5, 9])), 1024, 2, device="cpu")
