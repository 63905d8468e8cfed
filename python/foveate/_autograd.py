"""Autograd for operators whose arguments start and end like those of `foveate::flex_attention`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from foveate._dispatch import refuse_second_derivative
from foveate._launch import Gradients
from foveate._serialize import score_tensor_places

_KEY, _VALUE, _FUNCTIONS, _CAPTURED, _SINKS = 1, 2, 3, 4, 6  # Among the forward arguments.


def register(forward: Any, backward: Any) -> None:
    """`backward` takes d_out, d_lse, out, lse, trainable, and all but `forward`'s last."""
    forward.register_autograd(partial(_backward, backward), setup_context=_save)
    backward.register_autograd(refuse_second_derivative)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    """Saving the functions' tensors too makes autograd refuse a change between the two passes."""
    leaves, ctx.structure = pytree.tree_flatten((*output[:2], *inputs[:-1]))
    ctx.others = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    ctx.save_for_backward(*[leaf if isinstance(leaf, Tensor) else None for leaf in leaves])
    places, captured = score_tensor_places(inputs[_FUNCTIONS]), inputs[_CAPTURED]
    ctx.trainable = {slot: at for slot, at in enumerate(places) if captured[at].requires_grad}
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def same_batches(key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """Autograd sums over what was expanded."""
    batches = value.shape[0] if key.shape[0] == 1 else key.shape[0]
    return [tensor.expand(batches, -1, -1, -1) for tensor in (key, value)]


def _backward(
    operator: Callable[..., Gradients],
    ctx: Any,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    _: None,
) -> tuple[Any, ...]:
    leaves = [b if a is None else a for a, b in zip(ctx.saved_tensors, ctx.others, strict=True)]
    out, lse, *inputs = pytree.tree_unflatten(leaves, ctx.structure)
    inputs[_KEY], inputs[_VALUE] = same_batches(inputs[_KEY], inputs[_VALUE])
    d_out = torch.zeros_like(out) if d_out is None else d_out
    *d_inputs, d_sinks, flat = operator(d_out, d_lse, out, lse, list(ctx.trainable), *inputs)

    # An empty list counts as a list of tensors, and wants a list of gradients.
    rest: list[Any] = [
        [None] * len(value)
        if isinstance(value, list) and all(isinstance(v, Tensor) for v in value)
        else None
        for value in inputs
    ]
    captured, sinks, start = inputs[_CAPTURED], inputs[_SINKS], 0
    for at in ctx.trainable.values():
        tensor = captured[at]
        rest[_CAPTURED][at] = (
            flat.narrow(0, start, tensor.numel()).view(tensor.shape).to(tensor.dtype)
        )
        start += tensor.numel()
    if sinks is not None:
        rest[_SINKS] = d_sinks.sum((0, 2)).to(sinks.dtype)
    return *d_inputs, *rest[_FUNCTIONS:], None
