"""Copies of an operation's inputs, which PyTorch makes before the operator."""

import torch
from torch import Tensor

from foveate._binding.tensors import ATTENTION_DTYPES, readable
from foveate._machinery.dispatch import is_traced


def _is_autocast(tensor: Tensor) -> bool:
    kind = tensor.device.type
    eligible = tensor.is_floating_point() and tensor.dtype.itemsize in (2, 4)
    return eligible and kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)


def autocast(tensor: Tensor, name: str, dtype: torch.dtype | None = None) -> Tensor:
    """To autocast's dtype, or to that of a cache, which is too large to cast."""
    if not _is_autocast(tensor):
        return tensor
    if dtype not in ATTENTION_DTYPES:
        dtype = torch.get_autocast_dtype(tensor.device.type)
    return copyable(tensor, name).to(dtype)


def copyable(tensor: Tensor, name: str) -> Tensor:
    """As `readable`, but also outside an operator, where a tensor may be traced."""
    if not torch.compiler.is_compiling() and not is_traced([tensor]):
        readable(tensor, name)
    return tensor
