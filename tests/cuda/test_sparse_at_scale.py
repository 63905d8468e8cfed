"""DeepSeek's sparse attention at real sizes, on sampled rows."""

import pytest
import torch

import foveate
from reference import assert_close, deterministic
from sparse_reference import best, dequantize, index_scores, make_sparse, sparse_mla

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]


def check_rows(results, q, kv, indices):
    exact = sparse_mla(q.double(), kv.double(), indices, causal=False)
    for parts in zip(results, exact, sparse_mla(q, kv, indices, causal=False), strict=True):
        assert_close(*parts, q.dtype)


@pytest.mark.parametrize("exact", [False, True])
def test_queries_and_gradients_past_2_to_the_31_elements(exact):
    S, rows = 33000, [0, 17001, 32999]
    _, kv, indices = make_sparse("cuda", 1, S, 8192, 1, topk=128)
    q = torch.randn(1, S, 128, 576, device="cuda", dtype=torch.bfloat16)
    inputs = q.requires_grad_(), kv.requires_grad_()
    out, lse = foveate.sparse_mla(*inputs, indices, causal=False)
    assert out.numel() > 2**31
    check_rows((out[:, rows], lse[:, rows]), q[:, rows], kv, indices[:, rows])
    pull = torch.zeros_like(out)
    pull[:, rows] = torch.randn_like(out[:, rows])
    with deterministic(exact):
        d_q, d_kv = torch.autograd.grad(out, inputs, pull)

    def reference(dtype):
        few = q[:, rows].to(dtype), kv.to(dtype)
        own = sparse_mla(*few, indices[:, rows], causal=False)[0]
        return torch.autograd.grad(own, few, pull[:, rows].to(dtype))

    for parts in zip(
        (d_q[:, rows], d_kv), reference(torch.float64), reference(q.dtype), strict=True
    ):
        assert_close(*parts, q.dtype)


@pytest.mark.parametrize("quantized", [False, True])
def test_a_cache_past_2_to_the_32_bytes(quantized):
    cache = torch.randn(110_000, 64, 1, 576, device="cuda", dtype=torch.bfloat16)
    cache = foveate.quantize_mla_cache(cache) if quantized else cache
    assert cache.nbytes > 2**32
    q, _, indices = make_sparse("cuda", 3, 2, 6400, 128, topk=2048)
    indices = indices[:, :, 0].clamp(min=0)
    results = foveate.sparse_mla_decode(q, cache, indices + (110_000 - 100) * 64)
    last = (dequantize(cache[-100:]) if quantized else cache[-100:]).flatten(0, 1)
    assert 0.9 < last.float().std() < 1.1
    check_rows(results, q, last.expand(3, -1, -1, -1), indices)


def test_the_indexer_goes_through_many_chunks():
    S, Skv, rows = 3000, 131072, [0, 499, 500, 1777, 2999]
    q, k, weights = (
        torch.randint(-2, 3, shape, device="cuda").float()
        for shape in [(1, S, 64, 128), (1, Skv, 128), (1, S, 64)]
    )
    fp8 = [t.to(torch.float8_e4m3fn) for t in (q, k)]
    found = foveate.indexer_topk(*fp8, weights, 2048, q_offset=Skv - S)
    allowed = (
        torch.arange(Skv, device="cuda") <= torch.tensor(rows, device="cuda")[:, None] + Skv - S
    )
    assert torch.equal(
        found[:, rows], best(index_scores(q[:, rows], k, weights[:, rows]), 2048, allowed)
    )


def test_a_graph_replays_a_decode_step_on_new_values():
    q, kv, _ = make_sparse("cuda", 1, 1, 4096, 128)
    index_q, index_k = (
        torch.randn(shape, device="cuda").bfloat16() for shape in [(1, 1, 64, 128), (64, 64, 128)]
    )
    weights, table = (
        torch.randn(1, 1, 64, device="cuda"),
        torch.randperm(64, device="cuda").int()[None],
    )
    position = torch.tensor([3000], device="cuda")

    def step():
        slots = foveate.indexer_topk(
            index_q, index_k, weights, 2048, q_offset=position, block_table=table, return_slots=True
        )
        return foveate.sparse_mla_decode(
            q, foveate.quantize_mla_cache(kv).view(64, 64, 1, -1), slots
        )

    before, graph = step(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = step()
    position += 500
    kv.neg_()
    for _ in range(200):
        graph.replay()
        assert all(map(torch.equal, replayed, step()))
    assert not torch.equal(replayed[0], before[0])
