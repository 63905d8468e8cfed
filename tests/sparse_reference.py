"""DeepSeek's sparse attention written the obvious way."""

from functools import partial

import torch

import foveate
from reference import INF, assert_close, in_modes, matmul


def make_sparse(device, B=1, S=20, Skv=150, H=16, G=1, topk=100, D=576, dtype=torch.bfloat16):
    """Indices are unordered. Some repeat, and some lie just outside."""
    q, kv = (
        torch.randn(shape, device=device).to(dtype) for shape in [(B, S, H, D), (B, Skv, G, D)]
    )
    return q, kv, torch.randint(-2, Skv + 2, (B, S, G, topk), device=device, dtype=torch.int32)


def per_query(value, like):
    value = torch.as_tensor(value, device=like.device)
    return value.view(*value.shape, *[1] * (4 - value.dim()))


def slots_in_use(indices, keys, causal=True, q_offset=0, topk_length=None):
    used = (indices >= 0) & (indices < keys)
    if causal:
        positions = torch.arange(indices.shape[1], device=indices.device)[:, None, None]
        used &= indices <= positions + per_query(q_offset, indices)
    if topk_length is not None:
        used &= torch.arange(indices.shape[3], device=indices.device) < per_query(
            topk_length, indices
        )
    return used


def gather(kv, indices, used):
    B, _, G, D = kv.shape
    with_zeros = torch.cat([kv, kv.new_zeros(B, 1, G, D)], 1)
    batch, group = torch.arange(B)[:, None, None, None], torch.arange(G)[:, None]
    return with_zeros[batch, indices.long().masked_fill(~used, -1), group]


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def sparse_weights(q, kv, indices, sm_scale=None, sinks=None, **rules):
    """The weights `[B, S, G, H / G, topk]`, lse, and the gathered rows."""
    G = kv.shape[2]
    indices = (
        indices.expand(-1, -1, G, -1)
        if indices.dim() == 4
        else indices[:, :, None].expand(-1, -1, G, -1)
    )
    used = slots_in_use(indices, kv.shape[1], **rules)
    rows, empty = gather(kv, indices, used), ~used.any(-1)[..., None, None]
    scores = widened(matmul(q.unflatten(2, (G, -1)), rows.mT)) * (
        q.shape[3] ** -0.5 if sm_scale is None else sm_scale
    )
    scores = scores.masked_fill(~used[..., None, :], -INF).masked_fill(empty, 0)
    lse = scores.logsumexp(-1, keepdim=True)
    total = lse if sinks is None else lse.logaddexp(sinks.view(G, -1, 1).to(lse.dtype))
    return (scores - total).exp() * ~empty, lse.masked_fill(empty, -INF).flatten(2), rows


def sparse_mla(q, kv, indices, *args, d_v=512, **options):
    weights, lse, rows = sparse_weights(q, kv, indices, *args, **options)
    return matmul(weights.to(q.dtype), rows[..., :d_v]).flatten(2, 3), lse


def compare(ours, reference, inputs, backward=True, both_modes=False):
    """The results, and with `backward` the gradients through all of them."""

    def run(function, tensors):
        tensors = [t.detach().requires_grad_(backward) for t in tensors]
        results = function(*tensors)
        if not backward:
            return results
        generator = torch.Generator().manual_seed(1)
        pulls = [
            torch.randn(t.shape, generator=generator).bfloat16().to(t).masked_fill(t.isinf(), 0)
            for t in results
        ]
        return *results, *torch.autograd.grad(results, tensors, pulls, materialize_grads=True)

    exact, plain = run(reference, [t.double() for t in inputs]), run(reference, inputs)
    for found in in_modes(lambda: run(ours, inputs), both_modes):
        for results in zip(found, exact, plain, strict=True):
            assert results[0].dtype == results[2].dtype
            assert_close(*results, inputs[0].dtype)


def check_sparse(q, kv, indices, *, sinks=None, backward=True, both_modes=False, **options):
    def run(function, q, kv, sinks=None):
        return function(q, kv, indices, sinks=sinks, **options)

    inputs = [q, kv] if sinks is None else [q, kv, sinks]
    compare(
        partial(run, foveate.sparse_mla), partial(run, sparse_mla), inputs, backward, both_modes
    )


def dequantize(cache):
    latent, scales, rotary = (part.contiguous() for part in cache.split([512, 16, 128], -1))
    latent = latent.view(torch.float8_e4m3fn).float() * scales.view(
        torch.float32
    ).repeat_interleave(128, -1)
    return torch.cat([latent.bfloat16(), rotary.view(torch.bfloat16)], -1)


def index_scores(q, k, weights):
    return (widened(torch.einsum("bthd,bsd->bths", q, k)).relu() * weights[..., None]).sum(2)


def best(scores, k, allowed=None):
    """A stable sort keeps ties in order, and puts NaN first."""
    length = scores.shape[-1]
    order = (scores + 0).sort(descending=True, stable=True).indices
    allowed = (
        torch.ones_like(order, dtype=torch.bool)
        if allowed is None
        else allowed.expand_as(order).gather(-1, order)
    )
    chosen = order.masked_fill(~allowed | (allowed.cumsum(-1) > k), length).sort().values[..., :k]
    chosen = chosen.masked_fill(chosen == length, -1).int()
    return torch.nn.functional.pad(chosen, (0, k - chosen.shape[-1]), value=-1)
