"""Checks and conversions of the arguments that several functions take."""

import numbers
from typing import Any

import torch
from torch import Tensor

from foveate._binding.tensors import check_tensor, readable
from foveate._machinery.dispatch import is_traced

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
        check_tensor(tensor, name)
        if tensor.dim() != 4:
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


def _is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype.itemsize in (2, 4)
    return eligible and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)


def autocast(tensor: Tensor, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """To autocast's dtype, or to that of a cache, which is too large to cast."""
    if not _is_autocast(tensor):
        return tensor
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        dtype = torch.get_autocast_dtype(tensor.device.type)
    return copyable(tensor, name).to(dtype)


def copyable(tensor: Tensor, name: str) -> Tensor:
    """As `readable`, but also outside an operator, where a tensor may be traced."""
    if not torch.compiler.is_compiling() and not is_traced([tensor]):
        readable(tensor, name)
    return tensor
