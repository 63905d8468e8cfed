"""The usual calls in plain PyTorch, and a comparison of both passes."""

import itertools

import torch

from reference import INF, assert_close, attention, matmul


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def rand(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def sdpa(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """As PyTorch's, which would not round like 16 bits."""
    if enable_gqa:
        k, v = (t.repeat_interleave(q.shape[-3] // t.shape[-3], -3) for t in (k, v))
    scores = matmul(q, k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_added = attn_mask.dtype != torch.bool
        scores = scores + attn_mask if is_added else scores.masked_fill(~attn_mask, -INF)
    if is_causal:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(later, -INF)
    empty = scores.isneginf().all(-1, keepdim=True)
    return matmul((scores.masked_fill(empty, 0).softmax(-1) * ~empty).to(v.dtype), v)


def one_by_one(q, k, v, q_starts, k_starts, score_mod=None, mask_mod=None, **options):
    """The output and lse of packed sequences. Each last query is aligned with its last key."""
    out = q.new_zeros(*q.shape[:2], v.shape[2])
    lse = q.new_full(q.shape[:2], -INF, dtype=torch.promote_types(q.dtype, torch.float32))
    spans = zip(itertools.pairwise(q_starts), itertools.pairwise(k_starts), strict=True)
    for n, ((a, b), (c, d)) in enumerate(spans):

        def placed(function, n=n, lead=(d - c) - (b - a)):
            return function and (
                lambda *x: function(*x[:-4], x[-4] + n, x[-3], x[-2] + lead, x[-1])
            )

        if a < b and c < d:
            heads = [t.transpose(0, 1)[None] for t in (q[a:b], k[c:d], v[c:d])]
            found = attention(*heads, placed(score_mod), placed(mask_mod), **options)
            out[a:b], lse[a:b] = (t[0].transpose(0, 1) for t in found[:2])
    return out, lse


def compare(ours, reference, inputs, backward=True):
    """Each gives a tensor or a tuple. The gradients go through every finite result."""

    def run(attend, tensors):
        tensors = [t.detach().requires_grad_(backward) for t in tensors]
        results = attend(*tensors)
        results = results if isinstance(results, tuple) else (results,)
        if not backward:
            return results
        generator = torch.Generator().manual_seed(1)
        d_results = [
            torch.randn(t.shape, generator=generator).bfloat16().to(t) * t.isfinite()
            for t in results
        ]
        return *results, *torch.autograd.grad(results, tensors, d_results)

    found, plain = run(ours, inputs), run(reference, inputs)
    exact = run(reference, [t.double() for t in inputs])
    assert [t.dtype for t in found] == [t.dtype for t in plain]
    for results in zip(found, exact, plain, strict=True):
        assert_close(*results, inputs[0].dtype)


def replayed(call, change):
    """What a CUDA graph of `call()` gives after `change()`. Neither may wait for the device."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    change()
    graph.replay()
    return result
