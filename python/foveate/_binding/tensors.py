"""PyTorch's tensors, streams and allocator, in the form that the extension module takes."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core

Fields = tuple[Any, ...]

DTYPES: list[torch.dtype] = [getattr(torch, name) for name in _core.DTYPES]
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_CPU = -1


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


@functools.lru_cache(maxsize=256)
def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    """How many entries lie from a tensor's first to its last."""
    steps = zip(sizes, strides, strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if all(sizes) else 0


def describe(tensor: Tensor, name: str) -> Fields:
    """Of the tensor, or of a copy if its memory does not hold its values. That comes last."""
    device = tensor.get_device()
    if not (tensor.is_cpu if device == _CPU else tensor.is_cuda):
        raise ValueError(f"{name} is on {tensor.device} but must be on the CPU or a CUDA device")
    address, sizes, strides = tensor.data_ptr(), tensor.shape, tensor.stride()
    if span := span_of(sizes, strides):
        size = tensor.itemsize
        start = tensor.storage_offset() * size
        held = 0 if address == start else tensor.untyped_storage().nbytes()
        if held < start + span * size:
            if tensor._is_zerotensor():  # As autograd gives for sgn.
                return describe(torch.zeros(sizes, dtype=tensor.dtype, device=tensor.device), name)
            raise ValueError(
                f"{name} has {held} bytes of storage but must have {start + span * size} for "
                f"shape {list(sizes)}: it was freed or shrunk, or only wraps other tensors"
            )
    if tensor.is_neg():
        return describe(tensor.resolve_neg(), name)
    return address, dtype_code(tensor.dtype, name), device, sizes, strides, tensor


def describe_own(tensor: Tensor, name: str) -> Fields:
    """Quicker, for a result that was just allocated or checked."""
    dtype = dtype_code(tensor.dtype, name)
    return tensor.data_ptr(), dtype, tensor.get_device(), tensor.shape, tensor.stride(), tensor


def readable(tensor: Tensor, name: str) -> Tensor:
    """For a tensor that PyTorch is to copy, which does not check its storage."""
    found: Tensor = describe(tensor, name)[-1]
    return found


def describe_optional(tensor: Tensor | None, name: str) -> Fields | None:
    return None if tensor is None else describe(tensor, name)


def context_of(tensor: Tensor, steering: _core.Steering | None = None) -> Fields:
    """The stream, threads and allocator for a call on this tensor's device."""
    scratch: list[Tensor] = []

    def allocate(size: int) -> int:
        scratch.append(tensor.new_empty(size, dtype=torch.uint8))
        return scratch[-1].data_ptr()

    device = tensor.get_device()
    if device == _CPU:
        return device, 0, torch.get_num_threads(), allocate, steering
    if torch.version.hip:  # Its devices are called "cuda" too.
        raise NotImplementedError(
            f"this PyTorch is built for ROCm {torch.version.hip}, but Foveate runs on NVIDIA's "
            "GPUs and on the CPU alone"
        )
    return device, torch._C._cuda_getCurrentRawStream(device), 1, allocate, steering
