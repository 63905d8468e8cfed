"""Hopper's tiles of several queries, which walk the union of their sets of small blocks."""

import pytest
import torch

import foveate
from reference import deterministic, make_qkv
from selected_reference import check_selected, make_lists


def explained(H, E, Ev, **options):
    """Without `Ev`, the keys are the values."""
    query, key = (torch.empty(1, heads, 999, E, dtype=torch.bfloat16) for heads in (H, 1))
    value = key.new_empty(1, 1, 999, Ev) if Ev else key
    indices = torch.empty(1, 1, 999, 50, dtype=torch.int32)
    return foveate.explain_selected(
        query, key, value, indices, block_size=4, arch="sm_90a", **options
    )


@pytest.mark.parametrize(
    ("sizes", "backward", "queries"),
    [((12, 256, 256), False, 10), ((12, 256, 256), True, 10), ((16, 512, None), False, 1)],
    ids=str,
)
def test_the_kernels_neither_spill_nor_serialise(sizes, backward, queries):
    found = explained(*sizes, backward=backward)
    assert (found.backend, found.route, found.tile[0]) == ("hopper", "gather", queries)
    assert (found.spilled_bytes, found.serialized_matmuls) == (0, False)


@pytest.mark.hopper
@pytest.mark.parametrize("heads", [1, 5, 12, 64, 70])
@pytest.mark.parametrize("window", [0, 100])
def test_tiles_of_any_number_of_queries(heads, window):
    qkv = make_qkv("cuda", 2, 2 * heads, 333, 700, 128, Hkv=2)
    indices = make_lists("cuda", 2, 2, 333, 234, 40)
    check_selected(qkv, indices, block_size=3, window=window, both_modes=True)


@pytest.mark.hopper
@pytest.mark.parametrize("E", [64, 136])
def test_keys_as_values_beside_local_ones(E):
    q, entries, _ = make_qkv("cuda", 1, 16, 500, 125, E, Hkv=1)
    recent, sinks = torch.randn_like(q[:, :1]), torch.randn(16, device="cuda")
    indices = make_lists("cuda", 1, 1, 500, 125, 30)
    options = {"window": 70, "tokens_per_key": 4, "sinks": sinks, "both_modes": True}
    check_selected([q, entries, entries, recent, recent], indices, **options)


@pytest.mark.hopper
def test_each_query_has_a_position_of_its_own():
    qkv = make_qkv("cuda", 2, 8, 50, 900, 128, Hkv=1)
    offsets = torch.randint(-60, 1000, (2, 50), device="cuda")
    indices = make_lists("cuda", 2, 1, 50, 900, 200)
    for causal in (True, False):
        check_selected(qkv, indices, q_offset=offsets, window=30, causal=causal)


@pytest.mark.hopper
@pytest.mark.parametrize("L", [1, 23])
def test_a_union_of_many_stretches_is_split(L):
    qkv = make_qkv("cuda", 1, 8, L, 70_000, 128, Hkv=1)
    indices = make_lists("cuda", 1, 1, L, 70_000, 3000)
    assert foveate.explain_selected(*qkv, indices).splits > 1
    check_selected(qkv, indices)


@pytest.mark.hopper
def test_doubtful_rows_among_others():
    q, k, v = make_qkv("cuda", 1, 12, 300, 300, 128, Hkv=1)
    indices = make_lists("cuda", 1, 1, 300, 75, 30)
    check_selected([q, k + 4, v + 30], indices, block_size=4)
    q[:, :, 57] += 8
    check_selected([q, k + 8, v], indices, block_size=4)


@pytest.mark.hopper
def test_many_tasks_give_the_same_bits_every_time():
    qkv = [t.requires_grad_() for t in make_qkv("cuda", 1, 12, 9000, E=128, Hkv=1)]
    indices, d_out = make_lists("cuda", 1, 1, 9000, 2250, 64), torch.randn_like(qkv[0])

    def both_passes():
        out = foveate.selected_attention(*qkv, indices, block_size=4)
        return out, *torch.autograd.grad(out, qkv, d_out)

    with deterministic():
        first = both_passes()
        for _ in range(20):
            assert all(map(torch.equal, first, both_passes()))
