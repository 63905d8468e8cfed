"""The `torch.ops.foveate` operators of sparse MLA."""

import math
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import Fields, context_of, readable
from foveate._machinery.autograd import refuse_derivative, save_forms
from foveate._machinery.dispatch import (
    check_devices,
    count_flops,
    dense,
    refuse_second_derivative,
    refuse_tangents,
)
from foveate._ops.deepseek import calls
from foveate._ops.deepseek.calls import LATENT_SIZE, Causality, address_of, floats
from foveate._tune import launch

Three = tuple[Tensor, Tensor, Tensor]


def _empty_results(
    q: Tensor, max_scores: bool, out: Tensor | None = None, lse: Tensor | None = None
) -> Three:
    rows = q.shape[:3]
    return (
        q.new_empty((*rows, LATENT_SIZE)) if out is None else out,
        floats(q, *rows) if lse is None else lse,
        floats(q, *(rows if max_scores else [0])),
    )


def fill(arguments: Fields, q: Tensor, max_scores: bool, *buffers: Tensor | None) -> Three:
    """Any buffers are for the output and lse."""
    results = _empty_results(q, max_scores, *buffers)
    addresses = [t.data_ptr() for t in results]
    launch(lambda context: _core.sparse_mla(context, arguments, *addresses), q, results)
    return results


def attend(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    topk_length: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    offset: int,
    scale: float | None,
    paged: bool,
    max_scores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    causality = Causality(causal, offset, offsets)
    arguments = calls.describe_gather(q, kv, indices, causality, topk_length, sinks, scale, paged)
    return fill(arguments, q, max_scores)


attend_operator = torch.library.custom_op("foveate::sparse_mla", attend, mutates_args=())


@attend_operator.register_fake
def _(q: Tensor, *rest: Any) -> Three:
    check_devices(q, *rest)
    return _empty_results(q, rest[-1])


def _empty_gradients(q: Tensor, kv: Tensor, sinks: Tensor | None) -> Three:
    """The last is each row's share of the sinks'."""
    return (
        q.new_empty(q.shape),
        q.new_empty(kv.shape),
        floats(q, *([0] if sinks is None else q.shape[:3])),
    )


@torch.library.custom_op("foveate::sparse_mla_backward", mutates_args=())
def _differentiate(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    topk_length: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    causal: bool,
    offset: int,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    causality, rows = Causality(causal, offset, offsets), q.shape[:3]
    arguments = calls.describe_gather(q, kv, indices, causality, topk_length, sinks, scale)
    out = calls.check_saved(out, "out", (*rows, LATENT_SIZE), q, q.dtype)
    lse = calls.check_saved(lse, "lse", rows, q, torch.float32)
    if d_lse is not None:
        d_lse = calls.check_saved(d_lse, "lse's gradient", rows, q, torch.float32)
    gradients = _empty_gradients(q, kv, sinks)
    fields = calls.describe_rows(d_out, "out's gradient"), *map(address_of, (d_lse, *gradients))
    rest = arguments, out.data_ptr(), lse.data_ptr(), fields
    launch(lambda context: _core.sparse_mla_backward(context, *rest), q, gradients)
    return gradients


@_differentiate.register_fake
def _(
    q: Tensor,
    kv: Tensor,
    _indices: Any,
    _offsets: Any,
    _lengths: Any,
    sinks: Tensor | None,
    *_: Any,
) -> Three:
    return _empty_gradients(q, kv, sinks)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Three) -> None:
    *tensors, causal, offset, scale, paged, _ = inputs
    if paged:
        save_forms(ctx, inputs, output)
    else:
        ctx.save_for_backward(*tensors, *output[:2])
    ctx.numbers, ctx.paged = (causal, offset, scale), paged
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(paged)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    if ctx.paged:
        assert d_out is not None
        return refuse_derivative("sparse_mla_decode has no derivative: use sparse_mla", ctx, d_out)
    *inputs, sinks, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else dense(d_out)
    d_lse = None if d_lse is None else dense(d_lse)
    d_q, d_kv, d_sinks = _differentiate(*inputs, sinks, out, lse, d_out, d_lse, *ctx.numbers)
    d_sinks = None if sinks is None else d_sinks.sum((0, 1)).to(sinks.dtype)
    return d_q, d_kv, None, None, None, d_sinks, *[None] * 5


def _flops(q: torch.Size, indices: torch.Size, key_products: int, value_products: int) -> int:
    """Every slot counts."""
    return 2 * math.prod(q[:3]) * indices[-1] * (key_products * q[3] + value_products * LATENT_SIZE)


count_flops(attend_operator, lambda q, _kv, indices, *_: _flops(q, indices, 1, 1))
count_flops(_differentiate, lambda q, _kv, indices, *_: _flops(q, indices, 3, 2))
refuse_tangents(attend_operator, _differentiate)
attend_operator.register_autograd(_backward, setup_context=_save)
_differentiate.register_autograd(refuse_second_derivative)


def _empty_cache(kv: Tensor) -> Tensor:
    return kv.new_empty((*kv.shape[:-1], calls.QUANTIZED_BYTES), dtype=torch.uint8)


def quantize(kv: Tensor) -> Tensor:
    kv, cache = readable(kv, "kv"), _empty_cache(kv)
    rows = calls.describe_rows(kv.reshape(kv.shape[:-1].numel(), kv.shape[-1]), "kv")
    _core.quantize_mla_cache(context_of(kv), rows, cache.data_ptr())
    return cache


quantize_operator = torch.library.custom_op(
    "foveate::quantize_mla_cache", quantize, mutates_args=()
)
quantize_operator.register_fake(_empty_cache)
