"""Dense causal attention that also pools its weights, in the same kernel."""

from typing import Any

import torch
from torch import Tensor

from foveate import masks
from foveate._binding.arguments import check_heads, real, size_of
from foveate._functions.record import record_mask
from foveate._machinery.autocast import autocast
from foveate._machinery.dispatch import check_devices, count_flops, dispatch, refuse_tangents
from foveate._ops.flex import call as _launch
from foveate._ops.flex import operators as _operators


def _causal_call(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> _launch.Call:
    mask = record_mask(masks.shifted(masks.causal, key.shape[2] - query.shape[2]), query.device)
    options = _launch.Options(None, (), (), scale, True, "", 0.0, lse=True, max_scores=False)
    return _launch.Call(query, key, value, None, mask, options)


def _empty_maxima(query: Tensor, key: Tensor, block_size: int) -> Tensor:
    blocks = [(tensor.shape[2] + block_size - 1) // block_size for tensor in (query, key)]
    return query.new_empty((*query.shape[:2], *blocks), dtype=torch.float32)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, block_size: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    maxima = _empty_maxima(query, key, block_size)
    out, lse, _ = _launch.attend(_causal_call(query, key, value, scale), maxima, block_size)
    assert lse is not None
    # A row of blocks whose queries see no key stays 0.
    sums = maxima.sum(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
    return out, lse, maxima.div_(sums)


_operator = torch.library.custom_op("foveate::attention_with_targets", _attend, mutates_args=())


@_operator.register_fake
def _(
    query: Tensor, key: Tensor, value: Tensor, block_size: int, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    check_devices(query, key, value)
    out, lse = _launch.empty_output(query, value), _launch.empty_statistic(query)
    return out, lse, _empty_maxima(query, key, block_size)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output[:2])
    ctx.scale = inputs[4]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 5
    query, key, value, out, lse = ctx.saved_tensors
    call = _causal_call(query, key, value, ctx.scale)
    return *_operators.differentiate(call, out, lse, d_out), None, None


_operator.register_autograd(_backward, setup_context=_save)
refuse_tangents(_operator)
count_flops(_operator, _operators.forward_flops)


def attention_with_targets(
    query: Tensor, key: Tensor, value: Tensor, *, block_size: int = 64, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Dense causal attention, and what a gate should learn from it.

    Args:
        query: `[B, Hq, L, E]`, after the rotary embedding. Its last token is the key's last.
        key: `[B or 1, Hkv, S, E]`, where `Hkv` divides `Hq`.
        value: `[B or 1, Hkv, S, Ev]`.
        block_size: A multiple of 16.
        scale: Defaults to `E ** -0.5`.

    Returns:
        The output, which is differentiable, and fp32 targets `[B, Hq, query blocks, key blocks]`:
        each block's largest weight, with each row then scaled to sum to 1.
    """
    check_heads(query=query, key=key, value=value)
    block_size = size_of(block_size, "block_size", 1)
    scale = None if scale is None else real(scale, "scale")
    inputs = autocast(query, "query"), autocast(key, "key"), autocast(value, "value")
    out, _, targets = dispatch(_operator, _attend, *inputs, block_size, scale)
    return out, targets
