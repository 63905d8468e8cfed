from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from faults import check_fault
from foveate._ops.deepseek import loss
from reference import INF, deterministic
from sparse_reference import best, compare, index_scores, make_sparse, per_query, sparse_weights

E4M3 = torch.float8_e4m3fn

ROWS = {
    "normal": torch.randn_like,
    "one_ulp_apart": lambda x: 1 + (x * 3000).floor() * 2**-23,
    "below_fp16": lambda x: -1e5 - 1e30 * x,
    "subnormal": lambda x: (x - 0.5) * 1e-41,
    "four_values": lambda x: (x * 4).floor(),
    "zeros_of_both_signs": lambda x: (x - 0.5) * 0,
    "not_finite": lambda x: torch.tensor([-INF, INF, torch.nan, -torch.nan, 1])[
        (x**0.1 * 4.99).long()
    ],
    "all_minus_infinity": lambda x: x - INF,
    "rising": lambda x: x.cumsum(-1),
}


@pytest.mark.parametrize("row", ROWS)
@pytest.mark.parametrize(
    ("length", "k"), [(300, 7), (1024, 900), (5001, 700), (40003, 2048), (20000, 19000)]
)
def test_topk_is_exact(device, row, length, k):
    scores = ROWS[row](torch.rand(4, length))
    assert torch.equal(foveate.topk(scores.to(device), k).cpu(), best(scores, k))


@settings(max_examples=40)
@given(
    length=st.integers(0, 40) | st.integers(250, 1030) | st.integers(8000, 18000),
    k=st.integers(0, 50) | st.integers(8000, 9000),
    start=st.integers(0, 3),
    step=st.integers(1, 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
def test_topk_of_any_length_and_layout(device, length, k, start, step, dtype):
    scores = torch.randn(2, 2, length, device=device).to(dtype)[..., start::step]
    assert torch.equal(foveate.topk(scores, k), best(scores, k))


def make_index(device, B, S, Skv, Hi=64, Di=128):
    """Small integers make every score exact in any order of summation."""
    shapes = (B, S, Hi, Di), (B, Skv, Di), (B, S, Hi), (B, Skv)
    return [torch.randint(-2, 3, shape, device=device).float() for shape in shapes]


def expected(q, k, weights, k_scale, topk, causal=True, q_offset=0, k_start=0, k_end=2**31):
    keys, queries = (torch.arange(t.shape[1], device=q.device) for t in (k, q))
    offset, start, end = (per_query(x, q)[..., 0] for x in (q_offset, k_start, k_end))
    allowed = (keys >= start) & (keys < end) & ((keys <= queries[:, None] + offset) | (not causal))
    return best(index_scores(q, k, weights) * k_scale[:, None], topk, allowed)


@pytest.mark.parametrize(
    ("dtype", "Hi", "Di", "S"),
    [
        (E4M3, 64, 128, 101),
        (E4M3, 32, 64, 1),
        (E4M3, 128, 256, 7),
        (E4M3, 5, 37, 101),
        (torch.bfloat16, 64, 128, 101),
        (torch.bfloat16, 20, 256, 9),
        (torch.float16, 16, 20, 2),
    ],
    ids=str,
)
def test_indexer(device, dtype, Hi, Di, S):
    q, k, weights, k_scale = make_index(device, 2, S, 2500, Hi, Di)
    found = foveate.indexer_topk(
        q.to(dtype), k.to(dtype), weights, 300, k_scale=k_scale, q_offset=2450
    )
    assert torch.equal(found, expected(q, k, weights, k_scale, 300, q_offset=2450))


@settings(max_examples=20)
@given(
    sizes=st.tuples(
        st.integers(0, 3), st.integers(0, 20), st.integers(0, 1300), st.integers(0, 99)
    ),
    causal=st.booleans(),
    axes=st.integers(1, 2),
)
def test_indexer_ranges(device, sizes, causal, axes):
    B, S, Skv, topk = sizes
    q, k, weights, k_scale = make_index(device, B, S, Skv)
    draw = lambda: torch.randint(-9, Skv + 9, (B, S)[:axes], device=device)
    rules = {"causal": causal, "q_offset": draw(), "k_start": draw().int() // 2, "k_end": draw()}
    found = foveate.indexer_topk(q.to(E4M3), k.to(E4M3), weights.mT.contiguous().mT, topk, **rules)
    assert torch.equal(found, expected(q, k, weights, k_scale * 0 + 1, topk, **rules))


def make_pages(device, page_size, S):
    """Each page holds its keys and then their scales, as serving engines keep them."""
    B, per_request = 3, 1500 // page_size
    q, k, weights, k_scale = make_index(device, B, S, per_request * page_size)
    table = torch.randperm(B * per_request, device=device).int().view(B, -1)
    pages = torch.zeros(
        B * per_request, (page_size * 132 + 15) // 16 * 16, device=device, dtype=torch.uint8
    )
    keys = pages[:, : page_size * 128].unflatten(1, (page_size, 128))
    scales = pages[:, page_size * 128 : page_size * 132].view(torch.float32)
    keys[table] = k.to(E4M3).view(torch.uint8).unflatten(1, (-1, page_size))
    scales[table] = k_scale.unflatten(1, (-1, page_size))
    paged = partial(
        foveate.indexer_topk,
        q.to(E4M3),
        keys.view(E4M3),
        weights,
        200,
        k_scale=scales,
        block_table=table,
    )
    return paged, partial(expected, q, k, weights, k_scale, 200), table


@pytest.mark.parametrize("page_size", [1, 12, 64, 256])
@pytest.mark.parametrize("S", [2, 9])
def test_paged_indexer(device, page_size, S):
    paged, reference, table = make_pages(device, page_size, S)
    offsets = torch.tensor([1200, 30, 700], device=device)
    table[1, 40 // page_size + 1 :], table[2, 710 // page_size + 1 :] = -7, 2**31 - 1
    keys = reference(q_offset=offsets)
    assert torch.equal(paged(q_offset=offsets), keys)
    pages = table.gather(1, keys.clamp(min=0).flatten(1).long() // page_size).view_as(keys)
    slots = (pages * page_size + keys % page_size).masked_fill(keys < 0, -1)
    assert torch.equal(paged(q_offset=offsets, return_slots=True), slots)


def test_a_bad_page_is_reported(device):
    paged, _, table = make_pages(device, 64, 1)
    table[1, 2] = 10**6
    message = r"block_table\[1, 2\] is 1000000 but is in use"
    check_fault(device, lambda: paged(q_offset=230), ValueError, message, "indexer_topk")
    paged(q_offset=230, k_start=torch.full((3, 1), 192, device=device))
    paged(q_offset=127)


def reference_loss(index_q, index_k, weights, indices, q, kv, **rules):
    B, S, Skv = *q.shape[:2], kv.shape[1]
    if indices is None:
        indices = torch.arange(Skv, device=q.device).expand(B, S, -1)
    targets = sparse_weights(q.double(), kv.double(), indices, **rules)[0].mean((2, 3))
    scores = index_scores(index_q, index_k, weights).gather(2, indices.long().clamp(0, Skv - 1))
    targets = targets.to(scores.dtype)
    log_chances = scores.masked_fill(targets == 0, -1e30).log_softmax(-1)
    return (targets.xlogy(targets) - targets * log_chances).sum(-1)


def make_loss(device, H=16, Hi=8, Di=128, S=20, dtype=torch.bfloat16):
    q, kv, indices = make_sparse(device, 2, S, H=H, dtype=dtype)
    index_q, index_k, weights = (
        torch.randn(shape, device=device) for shape in [(2, S, Hi, Di), (2, 150, Di), (2, S, Hi)]
    )
    return (
        [index_q.to(dtype), index_k.to(dtype), weights / (Hi * Di) ** 0.5],
        indices[:, :, 0],
        q,
        kv,
    )


def check_loss(inputs, indices, q, kv, **rules):
    compare(
        lambda *t: [foveate.indexer_loss(*t, indices, q, kv, reduction="none", **rules)],
        lambda *t: [reference_loss(*t, indices, q, kv, **rules)],
        inputs,
    )


@pytest.mark.parametrize(
    ("sizes", "exact"),
    [
        ({"H": 130, "Hi": 64}, False),
        ({"Hi": 70, "Di": 37}, False),
        ({"Di": 256}, False),
        ({"S": 210}, True),
        ({"Di": 37, "dtype": torch.float32}, False),
    ],
    ids=str,
)
def test_loss(device, sizes, exact):
    with deterministic(exact):
        check_loss(*make_loss(device, **sizes), q_offset=torch.tensor([100, -5], device=device))


@pytest.mark.parametrize("axes", [None, 1, 2])
def test_dense_loss_in_chunks(device, axes, monkeypatch):
    monkeypatch.setattr(loss, "_PAIRS_IN_CHUNK", 1)
    monkeypatch.setattr(loss, "_LEAST_IN_CHUNK", 16)
    inputs, _, q, kv = make_loss(device)
    q_offset = 90 if axes is None else torch.randint(150, (2, 20)[:axes], device=device)
    check_loss(inputs, None, q, kv, q_offset=q_offset)


def test_the_loss_is_a_mean_and_trains_the_indexer_alone(device):
    inputs, indices, q, kv = make_loss(device)
    everything = [t.requires_grad_() for t in (*inputs, q, kv)]
    run = partial(foveate.indexer_loss, *inputs, indices, q, kv, causal=False)
    torch.testing.assert_close(run(), run(reduction="none").mean())
    torch.testing.assert_close(run(reduction="sum"), run() * 40)
    run().backward()
    assert [t.grad is not None for t in everything] == [True, True, True, False, False]


def loss_of_rank():
    rank = torch.distributed.get_rank()
    inputs, indices, q, kv = make_loss("cpu")
    for chosen in (indices, None):
        shared = foveate.indexer_loss(
            *inputs, chosen, q.chunk(2, 2)[rank], kv, group=torch.distributed.group.WORLD
        )
        torch.testing.assert_close(shared, foveate.indexer_loss(*inputs, chosen, q, kv))
        loss = lambda weights, q, group, chosen=chosen: foveate.indexer_loss(
            *inputs[:2], weights, chosen, q, kv, group=group
        )
        gradients = torch.func.vmap(torch.func.grad(loss), (0, None, None))
        weights = torch.stack([inputs[2], -inputs[2]])
        found = gradients(weights, q.chunk(2, 2)[rank], torch.distributed.group.WORLD)
        torch.testing.assert_close(found, gradients(weights, q, None))


@pytest.mark.xdist_group("ranks")
def test_ranks_share_the_heads_of_the_loss(pools):
    pools[2].run(loss_of_rank)


def test_the_dense_loss_with_an_int32_offset_near_its_limit(device, monkeypatch):
    monkeypatch.setattr("foveate._ops.deepseek.loss._PAIRS_IN_CHUNK", 1)
    monkeypatch.setattr("foveate._ops.deepseek.loss._LEAST_IN_CHUNK", 1)
    shapes = (1, 6, 2, 64), (1, 8, 64), (1, 6, 2), (1, 6, 2, 576), (1, 8, 1, 576)
    index_q, index_k, weights, q, kv = (torch.randn(s, device=device).bfloat16() for s in shapes)
    arguments = index_q, index_k, weights.float(), None, q, kv
    offset = torch.tensor([2**31 - 1], dtype=torch.int32, device=device)
    found = foveate.indexer_loss(*arguments, q_offset=offset)
    torch.testing.assert_close(found, foveate.indexer_loss(*arguments, causal=False))
