"""What all `torch.ops.foveate` operators share."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

_LIBRARY = torch.library.Library("foveate", "IMPL")
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None), bool, int, float))
_RECORDING = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

Result = TypeVar("Result")


def is_traced(values: Sequence[Any]) -> bool:
    """Whether a tracer, a mode, a subclass or forward-mode autograd needs to see the call."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    if forward_ad._current_level >= 0:
        return True
    for value in values:
        if type(value) not in _PLAIN and isinstance(value, Tensor):
            return True
    return bool(values[0].is_meta or torch._C._get_tracing_state())


def may_be_replayed(like: Tensor) -> bool:
    """Whether what runs now could run again on other values, without Python."""
    if torch.compiler.is_compiling() or torch._C._get_tracing_state():
        return True
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _RECORDING)):
        return True
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def needs_gradients(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*values)


def is_observed(values: Sequence[Any]) -> bool:
    """An operator costs more host time than all the rest, so calls that nobody watches skip it."""
    return needs_gradients(values) or is_traced(values)


def dispatch(
    operator: Callable[..., Any], direct: Callable[..., Result], *arguments: Any
) -> Result:
    if torch.compiler.is_compiling() or is_observed(arguments):
        result: Result = operator(*arguments)
        return result
    return direct(*arguments)


def _tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _tensors_in(value)
        elif isinstance(value, Tensor):
            yield value


def check_devices(first: Tensor, *others: Any) -> None:
    """For fake implementations: one tensor on "meta" is enough to end up in them."""
    for other in _tensors_in(others):
        if other.device != first.device and (other.dim() > 0 or not other.is_cpu):
            raise ValueError(f"one tensor is on {other.device} but all must be on {first.device}")


def count_flops(operator: Any, formula: Callable[..., int]) -> None:
    """For FlopCounterMode. `formula` takes the operator's arguments, with shapes for tensors."""
    register_flop_formula(operator._opoverload.overloadpacket)(
        lambda *arguments, out_shape: formula(*arguments)
    )


def refuse_tangents(*operators: Any) -> None:
    """PyTorch would drop them. Here they show, in an exported program and under any transform."""

    def register(operator: Any) -> None:
        differentiate = make_autograd_impl(operator._opoverload, operator)

        def refuse_or_differentiate(keys: Any, *arguments: Any) -> Any:
            if forward_ad._current_level >= 0 and any(
                forward_ad.unpack_dual(t).tangent is not None for t in _tensors_in(arguments)
            ):
                raise NotImplementedError(
                    f"foveate::{operator._name} has no forward-mode derivative: "
                    "use reverse mode, or detach its inputs"
                )
            return differentiate(keys, *arguments)

        for key in ("AutogradCPU", "AutogradCUDA"):
            _LIBRARY.impl(operator._name, refuse_or_differentiate, key, with_keyset=True)

    for operator in operators:
        register(operator)


def dense(gradient: Tensor) -> Tensor:
    """A lookup with `sparse=True` sends back a sparse one."""
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("Foveate's attention has no second derivative")
