"""What the operators of this package share."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate._binding.arguments import integer
from foveate._binding.tensors import (
    Fields,
    check_tensor,
    describe,
    describe_optional,
    readable,
)
from foveate._core import View
from foveate._machinery.autocast import copyable

LATENT_SIZE, KEY_SIZE, QUANTIZED_BYTES = 512, 576, 656
ALIGNMENT = 16  # Of rows, in bytes.


class Causality(NamedTuple):
    causal: bool
    offset: int
    offsets: Tensor | None


def describe_causality(call: Any) -> Fields:
    """Of a call with the fields of `Causality`."""
    return call.causal, call.offset, describe_optional(call.offsets, "q_offset")


def causality_of(causal: bool, q_offset: int | Tensor) -> Causality:
    if isinstance(q_offset, Tensor):
        check_tensor(q_offset, "q_offset")
        return Causality(bool(causal), 0, q_offset)
    return Causality(bool(causal), integer(q_offset, "q_offset"), None)


def describe_rows(tensor: Tensor, name: str) -> View:
    """Of the tensor, or of a copy if the kernels cannot read its rows in place."""
    view = describe(tensor, name)
    offsets, tensor = view.address, view.tensor
    *strides, last = tensor.stride()
    for stride in strides:
        offsets |= stride * tensor.itemsize
    if last != 1 or offsets % ALIGNMENT:
        return describe(tensor.clone(memory_format=torch.contiguous_format), name)
    return view


class GatherCall(NamedTuple):
    """Queries that each name their rows of `kv`."""

    q: Tensor
    kv: Tensor
    indices: Tensor
    causal: bool
    offset: int
    offsets: Tensor | None
    topk_length: Tensor | None = None
    sinks: Tensor | None = None
    scale: float | None = None
    paged: bool = False
    max_scores: bool = False

    def describe(self) -> Fields:
        return (
            describe_rows(self.q, "q"),
            describe_rows(self.kv, "cache" if self.paged else "kv"),
            describe(self.indices, "indices"),
            describe_causality(self),
            describe_optional(self.topk_length, "topk_length"),
            describe_optional(self.sinks, "sinks"),
            self.scale,
            self.paged,
            torch.are_deterministic_algorithms_enabled(),
        )


def pad_rows(q: Tensor, k: Tensor, q_name: str, k_name: str) -> tuple[Tensor, Tensor]:
    """With zeros up to whole vectors, which change no product."""
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"{k_name} has shape {list(k.shape)} but its last size must be {q.shape[-1]}"
        )
    missing = -q.shape[-1] % (16 if q.dtype.itemsize == 1 else 8)
    if missing == 0:
        return q, k
    q, k = copyable(q, q_name), copyable(k, k_name)
    q, k = (torch.cat([t, t.new_zeros((*t.shape[:-1], missing))], -1) for t in (q, k))
    return q, k


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def address_of(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def check_saved(
    tensor: Tensor, name: str, shape: tuple[int, ...], like: Tensor, dtype: torch.dtype
) -> Tensor:
    """For what the core takes as a bare address."""
    if tensor.dtype != dtype:
        raise TypeError(f"{name} is {tensor.dtype} but must be {dtype}")
    if (tensor.shape, tensor.device) != (shape, like.device):
        raise ValueError(
            f"{name} has shape {list(tensor.shape)} on {tensor.device} "
            f"but must have shape {list(shape)} on {like.device}"
        )
    tensor = readable(tensor, name).contiguous()
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor
