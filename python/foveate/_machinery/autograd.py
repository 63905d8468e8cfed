"""The one node that stands for any call in autograd's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from foveate._machinery.calls import field_of, replaced, written
from foveate._machinery.dispatch import is_transformed

SECOND_DERIVATIVE = "Foveate's attention has no second derivative"


class _Place:
    """Of a tensor, among the node's inputs."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


def differentiably(operator: Any, call: Any, run: Callable[[Any], Any]) -> Any:
    """`run(call)`, with `operator`'s derivative."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _Place:
        tensors.append(tensor)
        return _Place(len(tensors) - 1)

    # Saving the functions' tensors too makes autograd refuse a change between the two passes.
    places = replaced(operator.saved(call), take)
    if not is_transformed():
        return _apply(operator, places, lambda: run(call), *tensors)

    # This runs once for each level of torch.func, and the levels below must still record.
    def run_below() -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
            return run(call)

    with enable_single_level_autograd_function():
        return _CallInLevel.apply(operator, places, run_below, *tensors)  # type: ignore[attr-defined]


class FoveateCall(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Any, places: Any, run: Callable[[], Any], *inputs: Any) -> Any:
        results = run()
        ctx.refusal = operator.refusal(places)
        if ctx.refusal:
            ctx.forms = [(t.shape, t.dtype) if t.requires_grad else None for t in inputs]
            return results
        every = results if isinstance(results, tuple) else (results,)
        ctx.operator, ctx.places, ctx.count = operator, places, len(inputs)
        score = field_of(places, "score")
        captured = [] if score is None else score.tensors
        ctx.trainable = [slot for slot, at in enumerate(captured) if inputs[at.index].requires_grad]
        ctx.save_for_backward(*inputs, *every[: operator.saved_results])
        ctx.mark_non_differentiable(*[t for t in every[operator.differentiable :] if t is not None])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *d_results: Any) -> Any:
        if ctx.refusal:
            return None, None, None, *_refused(ctx.refusal, ctx.forms, d_results[0])
        return None, None, None, *_gradients(ctx, d_results[: ctx.operator.differentiable])

    @staticmethod
    def _compiled_autograd_key(ctx: Any) -> Any:
        """Compiled autograd asks for this before Dynamo traces `backward`, or runs its trace."""
        if not ctx.refusal:
            ctx.written_places = written(ctx.places)
        return torch.autograd.Function._compiled_autograd_key(ctx)


# `Function.apply` only adds checks for torch.func, which take as long as all the rest.
_apply: Callable[..., Any] = super(torch.autograd.Function, FoveateCall).apply


class _CallInLevel(torch.autograd.function._SingleLevelFunction):
    forward, backward = staticmethod(FoveateCall.forward), staticmethod(FoveateCall.backward)


def _gradients(ctx: Any, d_results: Sequence[Tensor | None]) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None] * ctx.count
    if all(gradient is None for gradient in d_results):
        return gradients
    saved = ctx.saved_tensors
    with_places = ctx.written_places if torch.compiler.is_dynamo_compiling() else ctx.places
    call = replaced(with_places, lambda place: saved[place.index], _Place)
    results = saved[ctx.count :]
    d_results = [None if gradient is None else _dense(gradient) for gradient in d_results]
    if d_results[0] is None:
        d_results[0] = torch.zeros_like(results[0])
    for name, found in ctx.operator.gradients(call, results, d_results, ctx.trainable).items():
        if name == "score":
            for slot, gradient in zip(ctx.trainable, found, strict=True):
                gradients[field_of(with_places, name).tensors[slot].index] = gradient
        elif found is not None:
            gradients[field_of(with_places, name).index] = found
    return gradients


def _dense(gradient: Tensor) -> Tensor:
    """A lookup with `sparse=True` sends back a sparse one."""
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


@torch.library.custom_op("foveate::missing_gradient", mutates_args=())
def _missing_gradient(d_out: Tensor, message: str) -> Tensor:
    raise NotImplementedError(message)


_missing_gradient.register_fake(lambda d_out, message: d_out.new_empty(()))
_missing_gradient.register_vmap(lambda _, __, *arguments: (_missing_gradient(*arguments), None))


def _refused(message: str, forms: Sequence[Any], d_out: Tensor) -> list[Tensor | None]:
    """It raises when it runs: the compiler also traces backward passes that never will."""
    missing = _missing_gradient(d_out.detach(), message)
    return [None if form is None else missing.to(form[1]).expand(form[0]) for form in forms]
