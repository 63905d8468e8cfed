"""Attention in plain PyTorch, the accuracy rule, and ways to see what a function computed."""

import contextlib
from functools import partial

import torch
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

import foveate

FLOOR = {torch.float32: 3e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
INF = float("inf")


def make_qkv(device, B=2, H=2, L=200, S=None, E=64, *, Hkv=None, Ev=None, dtype=torch.bfloat16):
    S = L if S is None else S
    shapes = (B, H, L, E), (B, Hkv or H, S, E), (B, Hkv or H, S, Ev or E)
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def on_grid(function, shape, device, *scores):
    """A mask function, or a score function of `scores`, at every (b, h, q, kv)."""
    for axis in reversed(range(4)):
        mapped = [0 if other == axis else None for other in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(scores), *mapped))
    with TransformGetItemToIndex():
        return function(*scores, *[torch.arange(size, device=device) for size in shape])


def matmul(a, b):
    """As `a @ b`, which in 16 bits is very slow on most CPUs."""
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a.to(wide) @ b.to(wide)).to(a.dtype)


def attention(q, k, v, score_mod=None, mask_mod=None, scale=None, sinks=None, dropout=None):
    """The output, lse and max_scores."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], dim=1) for t in (k, v))
    scores = matmul(q, k.mT).to(torch.promote_types(q.dtype, torch.float32))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if score_mod is not None:
        scores = on_grid(score_mod, scores.shape, q.device, scores).to(scores.dtype)
    if mask_mod is not None:
        scores = scores.masked_fill(~on_grid(mask_mod, scores.shape, q.device), -INF)
    # Rows without keys are computed on zeros, which keeps NaN out of their gradients.
    largest = scores.amax(-1)
    empty = (largest == -INF)[..., None]
    scores = scores.masked_fill(empty, 0)
    lse, weights = scores.logsumexp(-1, keepdim=True), scores.softmax(-1)
    if dropout is not None:
        weights = weights * dropout
    if sinks is not None:
        weights = weights * (lse - sinks[:, None, None]).sigmoid()
    out = matmul(weights.to(v.dtype), v) * ~empty
    return out, lse.masked_fill(empty, -INF).squeeze(-1), largest


@contextlib.contextmanager
def deterministic(on=True):
    torch.use_deterministic_algorithms(on, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def assert_close(actual, exact, plain, dtype):
    """Twice as far from `exact` as plain PyTorch is, plus a floor for rounding."""
    assert actual.shape == exact.shape
    finite = exact.isfinite()
    if not finite.all():  # Indexing by a mask is slow.
        assert torch.equal(actual[~finite].double(), exact[~finite])
        actual, exact, plain = (t[finite] for t in (actual, exact, plain))
    if exact.numel():
        actual, exact, plain = (t.double() for t in (actual, exact, plain))
        allowed = 2 * (plain - exact).abs().max() + FLOOR[dtype] * exact.abs().max().clamp(min=0.25)
        assert (actual - exact).abs().max() <= allowed


def listed(*arguments, **keywords):
    """As `create_block_mask`, but its lists rule."""
    blocks = foveate.create_block_mask(*arguments, **keywords)
    blocks.kv_indices = blocks.kv_indices.clone()
    return blocks


def check(
    qkv, score_mod=None, mask_mod=None, *, block_mask=None, config=None, max_scores=False, **options
):
    """With `block_mask`, `mask_mod` goes to the reference alone."""
    out, aux = foveate.flex_attention(
        *qkv,
        score_mod,
        block_mask,
        enable_gqa=True,
        kernel_options={"config": config},
        return_aux=foveate.AuxRequest(lse=True, max_scores=max_scores),
        mask_mod=mask_mod if block_mask is None else None,
        **options,
    )
    assert (out.dtype, aux.lse.dtype) == (qkv[0].dtype, torch.float32)
    exact = attention(*[t.double() for t in qkv], score_mod, mask_mod, **options)
    plain = attention(*qkv, score_mod, mask_mod, **options)
    for results in zip((out, *aux), exact, plain, strict=True):
        if results[0] is not None:
            assert_close(*results, out.dtype)


def in_modes(run, both):
    """`run()`, and with `both` once more under deterministic algorithms: one reference serves."""
    yield run()
    if both:
        with deterministic():
            results = run()
        yield results


def check_gradients(
    inputs, make_score=None, mask_mod=None, *,
    block_mask=None, last_is_sinks=False, both_modes=False, config=None, **options,
):  # fmt: skip
    """Through both the output and lse. Inputs past the first three go to `make_score`."""

    def run(attend, tensors):
        tensors = [t.detach().requires_grad_() for t in tensors]
        score_mod = make_score and make_score(*tensors[3:])
        sinks = tensors[-1] if last_is_sinks else None
        out, lse = attend(*tensors[:3], score_mod, sinks=sinks, **options)[:2]
        generator = torch.Generator().manual_seed(1)
        d_out, d_lse = (
            torch.randn(t.shape, generator=generator).bfloat16().to(t) for t in (out, lse)
        )
        return torch.autograd.grad((out, lse), tensors, (d_out, d_lse), materialize_grads=True)

    mask = {"mask_mod": mask_mod} if block_mask is None else {"block_mask": block_mask}
    pinned = {"kernel_options": {"config": config}} if config else {}
    attend = partial(foveate.flex_attention, enable_gqa=True, return_lse=True, **mask, **pinned)
    reference = partial(attention, mask_mod=mask_mod)
    exact, plain = run(reference, [t.double() for t in inputs]), run(reference, inputs)
    for ours in in_modes(lambda: run(attend, inputs), both_modes):
        for tensor, *gradients in zip(inputs, ours, exact, plain, strict=True):
            assert gradients[0].dtype == tensor.dtype
            assert_close(*gradients, inputs[0].dtype)


def kept_by_kernel(mask_mod, shape, device, config=None):
    """With equal scores and one-hot values, a row's output shows which keys it kept."""
    batches, heads, queries, keys = shape
    zeros = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16, device=device)
    q, k = zeros.expand(batches, heads, queries, 16), zeros.expand(1, 1, keys, 16)
    v = torch.eye(keys, dtype=torch.bfloat16, device=device)[None, None]
    return (
        foveate.flex_attention(
            q, k, v, enable_gqa=True, kernel_options={"config": config}, mask_mod=mask_mod
        )
        > 0
    )


def kept_by_dropout(shape, device, probability):
    """Which weights the next call keeps."""
    zeros = torch.zeros(*shape[:3], 16, dtype=torch.bfloat16, device=device)
    eye = torch.eye(shape[3], dtype=torch.bfloat16, device=device).expand(1, shape[1], -1, -1)
    return foveate.flex_attention(zeros, eye[..., :16], eye, dropout_p=probability) > 0


def scores_by_kernel(score_mod, q, k, config=None):
    """Each batch is repeated once for each key, keeps that key alone, and reports its score."""
    batches, keys = q.shape[0], k.shape[2]
    q, k = (t.repeat_interleave(keys, 0) for t in (q, k))
    _, aux = foveate.flex_attention(
        q, k, k,
        lambda score, b, h, q, kv: score_mod(score, b // keys, h, q, kv),
        scale=1.0,
        kernel_options={"config": config},
        return_aux=foveate.AuxRequest(lse=True, max_scores=True),
        mask_mod=lambda b, h, q, kv: kv == b % keys,
    )  # fmt: skip
    is_nan = aux.lse.isnan() & (aux.max_scores != INF)
    return (
        aux.max_scores.masked_fill(is_nan, torch.nan)
        .unflatten(0, (batches, keys))
        .permute(0, 2, 3, 1)
    )


def check_both_passes(attend, qkv, score_mod=None, mask_mod=None, **options):
    """`attend(q, k, v)` gives the output first, and the functions go to the reference alone."""

    def run(attend, tensors):
        tensors = [t.detach().requires_grad_() for t in tensors]
        out = attend(*tensors)[0]
        d_out = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
        return out, *torch.autograd.grad(out, tensors, d_out.to(out))

    reference = partial(attention, score_mod=score_mod, mask_mod=mask_mod, **options)
    exact, plain = run(reference, [t.double() for t in qkv]), run(reference, qkv)
    for results in zip(run(attend, qkv), exact, plain, strict=True):
        assert_close(*results, qkv[0].dtype)
