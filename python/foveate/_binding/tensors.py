"""PyTorch's tensors, streams and allocator, in the form that the extension module takes."""

from typing import Any

import torch
from torch import Tensor

from foveate import _core

Fields = tuple[Any, ...]

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _core.DTYPES]
ATTENTION_DTYPES = torch.bfloat16, torch.float16, torch.float32
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}


def dtype_code(dtype: torch.dtype, name: str) -> int:
    code = _DTYPE_CODES.get(dtype)
    if code is None:
        raise TypeError(f"{name} is {dtype} but must be a real dtype, such as torch.bfloat16")
    return code


def check_tensor(tensor: object, name: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__} but must be a torch.Tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is a nested or sparse tensor but must be a dense torch.Tensor")


# A view of the tensor, or of a copy if its memory does not hold its values.
describe = _core.describe
# Quicker, for a result that was just allocated or checked.
describe_own = _core.describe_own
# The stream, threads and allocator for a call on a tensor's device.
context_of = _core.context_of


def readable(tensor: Tensor, name: str) -> Tensor:
    """For a tensor that PyTorch is to copy, which does not check its storage."""
    return describe(tensor, name).tensor
