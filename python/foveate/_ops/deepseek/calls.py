"""What the operators of this package share."""

from typing import NamedTuple

import torch
from torch import Tensor

from foveate._binding.arguments import integer
from foveate._binding.tensors import check_tensor, readable
from foveate._machinery.autocast import copyable

LATENT_SIZE, KEY_SIZE, QUANTIZED_BYTES = 512, 576, 656
ALIGNMENT = 16  # Of rows, in bytes.


class Causality(NamedTuple):
    causal: bool
    offset: int
    offsets: Tensor | None


def causality_of(causal: bool, q_offset: int | Tensor) -> Causality:
    if isinstance(q_offset, Tensor):
        check_tensor(q_offset, "q_offset")
        return Causality(bool(causal), 0, q_offset)
    return Causality(bool(causal), integer(q_offset, "q_offset"), None)


class ExtraCache(NamedTuple):
    """More keys under the same softmax."""

    cache: Tensor | None = None
    indices: Tensor | None = None
    topk_length: Tensor | None = None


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
    extra_cache: Tensor | None = None
    extra_indices: Tensor | None = None
    extra_topk_length: Tensor | None = None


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
