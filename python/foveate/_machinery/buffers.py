"""Checks of the tensors that a caller passes to be filled."""

import torch
from torch import Tensor

from foveate._binding.arguments import check_device
from foveate._binding.tensors import check_tensor, describe_own
from foveate._machinery.autocast import copyable


def check_buffer(
    buffer: Tensor | None, name: str, shape: tuple[int, ...], dtype: torch.dtype, q: Tensor
) -> None:
    if buffer is None:
        return
    check_tensor(buffer, name)
    if buffer.dtype != dtype:
        raise TypeError(f"{name} is {buffer.dtype} but must be {dtype}")
    if buffer.shape != shape:
        raise ValueError(f"{name} has shape {list(buffer.shape)} but must have shape {list(shape)}")
    check_device(buffer, name, q)
    if not buffer.is_contiguous():
        raise ValueError(f"{name} has strides {list(buffer.stride())} but must be contiguous")
    copyable(buffer, name)


def is_writable(buffer: Tensor | None) -> bool:
    """By a kernel. PyTorch's `copy_` fills, or refuses, the others."""
    return buffer is None or not (buffer.is_neg() or buffer._is_zerotensor())


def _bytes_of(tensor: Tensor, name: str) -> range:
    view = describe_own(tensor, name)
    return range(view.address, view.address + view.bytes_spanned)


def refuse_aliases(inputs: dict[str, Tensor], buffers: dict[str, Tensor]) -> None:
    taken = {name: _bytes_of(tensor, name) for name, tensor in inputs.items()}
    for name, buffer in buffers.items():
        own = _bytes_of(buffer, name)
        for other, its in taken.items():
            if max(own.start, its.start) < min(own.stop, its.stop):
                raise ValueError(f"{name} aliases {other}, but must have memory of its own")
        taken[name] = own
