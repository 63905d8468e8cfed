"""Checks and conversions of the arguments that several functions take."""

import numbers
from typing import Any

import torch
from torch import Tensor

from foveate._tensors import check_tensor

_REAL = (float, int, torch.SymFloat, numbers.Real)
_INTEGER = (int, torch.SymInt, numbers.Integral)


def check_axes(tensor: Tensor, name: str, *axes: str) -> None:
    check_tensor(tensor, name)
    if tensor.dim() != len(axes):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} but must have {len(axes)} axes: "
            f"[{', '.join(axes)}]"
        )


def check_heads(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        check_axes(tensor, name, "batch", "heads", "length", "head size")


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
    if not isinstance(number, _REAL):
        raise TypeError(f"{name} is {type(number).__name__} but must be a Python number")
    return number if isinstance(number, torch.SymFloat) else float(number)  # type: ignore[return-value]


def autocast(tensor: Tensor) -> Tensor:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype.itemsize in (2, 4)
    if eligible and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        return tensor.to(torch.get_autocast_dtype(kind))
    return tensor
