"""Autograd for operators with arguments like `foveate::flex_attention`'s, or with no derivative."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveate._functions.serialize import score_tensor_places
from foveate._machinery.dispatch import dense, refuse_second_derivative, refuse_tangents
from foveate._ops.flex.call import Gradients

_KEY, _VALUE, _FUNCTIONS, _CAPTURED, _SINKS = 1, 2, 3, 4, 6  # Among the forward arguments.

_Passes = tuple[Callable[..., tuple[Tensor, Tensor, Tensor]], Callable[..., Gradients]]


def register(forward: Any, backward: Any) -> None:
    """`backward` takes d_out, d_lse, out, lse, trainable, and all but `forward`'s last."""
    forward.register_autograd(partial(_backward, backward), setup_context=_save)
    backward.register_autograd(refuse_second_derivative)
    refuse_tangents(forward, backward)


class _Untraced(torch.autograd.Function):
    """Autograd finds no tensor in a list, so those that may get a gradient come once more."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, inputs: tuple[Any, ...], *_: Tensor | None) -> Any:
        attend, ctx.differentiate = passes
        _save(ctx, inputs, output := attend(*inputs))
        return output

    @staticmethod
    def backward(ctx: Any, *d_outputs: Any) -> Any:
        found = _backward(ctx.differentiate, ctx, *d_outputs)
        return None, None, *found[:_FUNCTIONS], found[_SINKS], *found[_CAPTURED]


def call_untraced(passes: _Passes, inputs: tuple[Any, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """As `register`, for plain functions in the operators' place. It saves the same tensors."""
    results: tuple[Tensor, Tensor, Tensor] = _Untraced.apply(
        passes, inputs, *inputs[:_FUNCTIONS], inputs[_SINKS], *inputs[_CAPTURED]
    )
    return results


def _is_tensor_list(value: object) -> bool:
    """An empty list counts, and wants a list of gradients."""
    return isinstance(value, (list, tuple)) and (not value or isinstance(value[0], Tensor))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    """Saving the functions' tensors too makes autograd refuse a change between the two passes."""
    tensors: list[Tensor] = []
    ctx.others, ctx.places = [*output[:2], *inputs[:-1]], {}
    for at, value in enumerate(ctx.others):
        if isinstance(value, Tensor):
            ctx.others[at], ctx.places[at] = None, len(tensors)
            tensors.append(value)
        elif _is_tensor_list(value):
            ctx.others[at], ctx.places[at] = None, slice(len(tensors), len(tensors) + len(value))
            tensors += value
    ctx.save_for_backward(*tensors)
    places, captured = score_tensor_places(inputs[_FUNCTIONS]), inputs[_CAPTURED]
    ctx.trainable = {slot: at for slot, at in enumerate(places) if captured[at].requires_grad}
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _restore(ctx: Any) -> list[Any]:
    values, tensors = list(ctx.others), list(ctx.saved_tensors)
    for at, place in ctx.places.items():
        values[at] = tensors[place]
    return values


def same_batches(key: Tensor, value: Tensor) -> Sequence[Tensor]:
    """Autograd sums over what was expanded."""
    if key.shape[0] == value.shape[0]:
        return key, value
    batches = value.shape[0] if key.shape[0] == 1 else key.shape[0]
    return [tensor.expand(batches, -1, -1, -1) for tensor in (key, value)]


def _backward(
    operator: Callable[..., Gradients],
    ctx: Any,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    _: None,
) -> tuple[Any, ...]:
    out, lse, *saved = _restore(ctx)
    inputs = list(saved)  # Traced by PyTorch 2.11, it is a tuple.
    inputs[_KEY], inputs[_VALUE] = same_batches(inputs[_KEY], inputs[_VALUE])
    d_out = torch.zeros_like(out) if d_out is None else dense(d_out)
    d_lse = None if d_lse is None else dense(d_lse)
    *d_inputs, d_sinks, flat = operator(d_out, d_lse, out, lse, list(ctx.trainable), *inputs)

    rest: list[Any] = [[None] * len(value) if _is_tensor_list(value) else None for value in inputs]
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


@torch.library.custom_op("foveate::missing_gradient", mutates_args=())
def _missing_gradient(d_out: Tensor, message: str) -> Tensor:
    raise NotImplementedError(message)


_missing_gradient.register_fake(lambda d_out, message: d_out.new_empty(()))


def save_forms(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """For `refuse_derivative`."""

    def form_of(value: Any) -> Any:
        if _is_tensor_list(value):
            return [form_of(tensor) for tensor in value]
        trains = isinstance(value, Tensor) and value.requires_grad
        return (value.shape, value.dtype) if trains else None

    ctx.forms = [form_of(value) for value in inputs]


def refuse_derivative(message: str, ctx: Any, d_out: Tensor, *_: Any) -> tuple[Any, ...]:
    """It raises when it runs: the compiler also traces backward passes that never will."""
    missing = _missing_gradient(d_out, message)

    def gradient_of(form: Any) -> Any:
        if isinstance(form, list):
            return [gradient_of(one) for one in form]
        return form and missing.to(form[1]).expand(form[0])

    return tuple(map(gradient_of, ctx.forms))
