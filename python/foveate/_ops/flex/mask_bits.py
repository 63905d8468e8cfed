"""A costly mask's values, which autograd saves so that both passes evaluate it once."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import context_of
from foveate._functions.record.tape import Tape
from foveate._functions.serialize import pack, unpack
from foveate._ops.flex.call import Call, Options

_TILE, _BYTES_PER_TILE = 64, 528  # Its bits, and at most a word of the plan.


def _empty(query: Tensor, key: Tensor, mask: Tape, block_lists: Sequence[Tensor]) -> Tensor:
    tiles: Any = (query.shape[2] // _TILE + 1) * (key.shape[2] // _TILE + 1)
    for axis, used in enumerate(mask.uses_batch_and_head()):
        if used or any(tensor.shape[axis] > 1 for tensor in block_lists):
            tiles = tiles * query.shape[axis]
    size = torch.sym_min(tiles * _BYTES_PER_TILE, _core.MOST_MASK_BITS_BYTES)
    return query.new_empty(size, dtype=torch.uint8)


def _unpacked(query: Tensor, *packed: Any) -> Tape:
    mask = unpack("mask_mod", *packed, query.device)  # type: ignore[call-arg]
    if mask is None:
        raise ValueError("functions must hold a mask_mod")
    return mask


@torch.library.custom_op("foveate::mask_bits", mutates_args=())
def _mask_bits(
    query: Tensor,
    key: Tensor,
    functions: str,
    captured: Sequence[Tensor],
    integers: Sequence[int],
    block_lists: Sequence[Tensor],
    block_size: Sequence[int],
    enable_gqa: bool,
) -> Tensor:
    mask = _unpacked(query, functions, captured, integers)
    mask.bits = _empty(query, key, mask, block_lists)
    options = Options(None, block_lists, block_size, None, enable_gqa, "", 0.0, False, False)
    _core.write_mask_bits(context_of(query), Call(query, key, key, None, mask, options).describe())
    return mask.bits


@_mask_bits.register_fake
def _(query: Tensor, key: Tensor, *rest: Any) -> Tensor:
    return _empty(query, key, _unpacked(query, *rest[:3]), rest[3])


def with_bits(call: Call) -> Tape | None:
    """The call's mask, with its bits if it is costly."""
    mask, options = call.mask, call.options
    if mask is None or not mask.is_costly():
        return mask
    with torch.no_grad():
        bits = _mask_bits(
            call.query, call.key, *pack([mask]), options.block_lists, options.block_size,
            options.enable_gqa,
        )  # fmt: skip
    mask = copy.copy(mask)
    mask.bits = bits
    return mask
