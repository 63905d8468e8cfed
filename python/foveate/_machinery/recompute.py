"""Activation checkpointing, also under `torch.func`, which refuses PyTorch's own."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foveate._machinery.autograd import SECOND_DERIVATIVE
from foveate._machinery.dispatch import is_transformed
from foveate._machinery.tangents import refuse_tangents


def recomputed(function: Callable[..., Tensor], *arguments: Any) -> Any:
    """`function(*arguments)`, which draws no random numbers. Only its arguments are saved."""
    if torch.compiler.is_compiling() or not is_transformed():
        return checkpoint(function, *arguments, use_reentrant=False)
    others = {at: value for at, value in enumerate(arguments) if not isinstance(value, Tensor)}
    count = len(arguments)

    def of_tensors(*tensors: Tensor) -> Tensor:
        rest = iter(tensors)
        return function(*[others[at] if at in others else next(rest) for at in range(count)])

    return _Forward.apply(of_tensors, *[v for v in arguments if isinstance(v, Tensor)])


class _Pass(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_tangents("this operation")


class _Forward(_Pass):
    @staticmethod
    def forward(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> Any:
        needed = ctx.needs_input_grad[1:]
        slots = frozenset(at for at, is_needed in enumerate(needed) if is_needed)
        found = iter(_Backward.apply(ctx.function, slots, d_result, *ctx.saved_tensors))
        return None, *[next(found) if is_needed else None for is_needed in needed]


class _Backward(_Pass):
    """`grad` records its backward pass too, which would keep all that is recomputed."""

    @staticmethod
    def forward(function: Any, slots: frozenset[int], d_result: Tensor, *tensors: Tensor) -> Any:
        def of_trained(*trained: Tensor) -> Any:
            rest = iter(trained)
            return function(*[next(rest) if at in slots else t for at, t in enumerate(tensors)])

        return torch.func.vjp(of_trained, *[tensors[at] for at in sorted(slots)])[1](d_result)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(SECOND_DERIVATIVE)
