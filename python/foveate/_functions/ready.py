"""What the ready masks and scores share. Unlike closures, they can be pickled and copied."""

import dataclasses
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveate._binding.arguments import integer
from foveate._binding.faults import checked
from foveate._binding.tensors import check_tensor
from foveate._functions.record.keeping import FIXED_TYPES, NUMBERS, Fixed
from foveate._functions.record.tape import Tape

# Any position that is this far from 0 can still be added to another in int64.
FARTHEST = 2**61

Self = TypeVar("Self", bound="Ready")
Function = TypeVar("Function")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Ready(Fixed):
    """A function that its fields define. Equal ones have equal numbers and the same tensors."""

    def to(self: Self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """The same function, with its tensors on `device`."""
        moved = {
            name: value.to(torch.device(device), non_blocking=non_blocking)
            for name, value in vars(self).items()
            if isinstance(value, (Tensor, Ready))
        }
        return dataclasses.replace(self, **moved)

    def _tensors(self, tape: Tape) -> list[Tensor] | None:
        tensors = []
        for field in vars(self).values():
            if type(field) in NUMBERS or field is None:
                continue
            if type(field) in FIXED_TYPES and (inner := field._tensors(tape)) is not None:
                tensors += inner
            elif isinstance(field, Tensor):
                tensors.append(field)
            elif type(field) is not tuple or not NUMBERS.issuperset(map(type, field)):
                return None
        return tensors

    def _identity(self) -> tuple[Any, ...]:
        fields = vars(self).values()
        return type(self), *[(Tensor, id(v)) if isinstance(v, Tensor) else v for v in fields]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Ready) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __repr__(self) -> str:
        fields = [f"{name}={_brief(v)}" for name, v in vars(self).items() if v is not None]
        return f"{type(self).__name__}({', '.join(fields)})"


def _brief(value: Any) -> str:
    if isinstance(value, Tensor):  # Its values would be long, and would wait for the device.
        return f"<{value.dtype} {list(value.shape)} on {value.device}>"
    return getattr(value, "__name__", None) or repr(value)


def check_function(function: Function, name: str) -> Function:
    if not callable(function):
        raise TypeError(f"{name} is {type(function).__name__} but must be a function")
    return function


def check_per_batch(tensor: Tensor, name: str) -> None:
    check_tensor(tensor, name)
    if tensor.dim() > 1:
        raise ValueError(f"{name} has shape {list(tensor.shape)} but must be [batch]")


def check_integers(tensor: Tensor, name: str) -> None:
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} is {tensor.dtype} but must hold integers, such as torch.int32")


def checked_offset(q_offset: int | Tensor) -> int | Tensor:
    if not isinstance(q_offset, Tensor):
        return integer(q_offset, "q_offset", -FARTHEST, FARTHEST)
    check_per_batch(q_offset, "q_offset")
    check_integers(q_offset, "q_offset")
    return q_offset


def require(tensor: Tensor, condition: Tensor, message: str) -> Tensor:
    """The tensor, whose later values count, and a ValueError unless the condition holds."""
    zero: Tensor = checked(tensor.new_zeros(()), condition, message)
    return tensor + zero if torch.compiler.is_compiling() else tensor  # Or the check is dropped.


def of_batch(value: int | Tensor, b: Tensor) -> Any:
    """A batch axis of size 1 serves every batch."""
    if not isinstance(value, Tensor) or value.dim() == 0:
        return value
    return value[b if value.shape[0] != 1 else 0]
