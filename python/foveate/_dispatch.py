"""What all `torch.ops.foveate` operators share."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_RECORDING = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

Result = TypeVar("Result")


def is_traced(values: Sequence[Any]) -> bool:
    """Whether a tracer, a mode or a subclass needs to see the call."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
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
    return torch.is_grad_enabled() and any(getattr(v, "requires_grad", False) for v in values)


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


def check_devices(first: Tensor, *others: Any) -> None:
    """For fake implementations: one tensor on "meta" is enough to end up in them."""
    for other in others:
        if isinstance(other, Tensor) and other.device != first.device:
            raise ValueError(f"one tensor is on {other.device} but all must be on {first.device}")


def refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError("Foveate's attention has no second derivative")
