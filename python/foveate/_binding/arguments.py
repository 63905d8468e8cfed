"""Checks and conversions of the arguments that several functions take."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from foveate._binding.tensors import check_tensor

_REAL = (float, int, torch.SymFloat, numbers.Real)
_INTEGER = (int, torch.SymInt, numbers.Integral)
_LONGEST = 2**31 - 1


def check_axes(tensor: Tensor, name: str, *axes: str) -> None:
    check_tensor(tensor, name)
    if tensor.dim() != len(axes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must have {len(axes)} axes: "
            f"[{', '.join(axes)}]"
        )


def check_heads(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_tensor(tensor, name)
        if tensor.dim() != 4:
            check_axes(tensor, name, "batch", "heads", "length", "head size")


def check_device(tensor: Tensor, name: str, like: Tensor) -> None:
    if tensor.device != like.device:
        raise ValueError(f"{name} is on {tensor.device} but must be on {like.device}")


def check_optional(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(tensor, name)


def integer(number: Any, name: str, least: int = -(2**63), most: int = 2**63 - 1) -> int:
    if not isinstance(number, _INTEGER):
        raise TypeError(f"{name} is {type(number).__name__} but must be an integer")
    if not least <= number <= most:  # type: ignore[operator]
        raise ValueError(f"{name} is {number} but must be from {least} to {most}")
    return number if isinstance(number, torch.SymInt) else int(number)  # type: ignore[return-value]


def real(number: Any, name: str) -> float:
    if type(number) is int or type(number) is float:
        return float(number)
    if not isinstance(number, _REAL):
        raise TypeError(f"{name} is {type(number).__name__} but must be a Python number")
    return number if isinstance(number, torch.SymFloat) else float(number)  # type: ignore[return-value]


def number_or_tensor(value: Any, name: str) -> tuple[float | None, Tensor | None]:
    """An operator has an argument for each."""
    if isinstance(value, Tensor):
        check_tensor(value, name)
        return None, value
    return None if value is None else real(value, name), None


def word(value: Any, name: str, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        *others, last = [f'"{one}"' for one in allowed]
        raise ValueError(f"{name} is {value!r} but must be {', '.join(others)} or {last}")
    return value


def precision_of(precision: Any) -> str | None:
    if precision is not None and (not isinstance(precision, str) or precision != "fp8"):
        raise ValueError(f'precision is {precision!r} but must be "fp8" or None')
    return precision


def size_of(value: Any, name: str, least: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} is {type(value).__name__} but must be an integer")
        value = operator.index(value)
    if not least <= value <= _LONGEST:
        raise ValueError(f"{name} is {value} but must be from {least} to 2^31 - 1")
    size: int = value
    return size


def block_size_of(size: Any, name: str = "BLOCK_SIZE") -> tuple[int, int]:
    sizes = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{name} is {size} but must be one integer or two")
    return size_of(sizes[0], name, 1), size_of(sizes[1], name, 1)
