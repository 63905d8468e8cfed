"""A costly mask's values, which autograd saves so that both passes evaluate it once."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import context_of
from foveate._functions.record.tape import Tape
from foveate._machinery.dispatch import is_transformed
from foveate._machinery.operator import Operator
from foveate._ops.block_mask import required
from foveate._ops.flex.call import Call

_TILE, _BYTES_PER_TILE = 64, 528  # Its bits, and at most a word of the plan.


class _BitsCall(NamedTuple):
    query: Tensor
    key: Tensor
    mask: Tape
    block_lists: Sequence[Tensor]
    block_size: Sequence[int]
    enable_gqa: bool


class _WriteBits(Operator[_BitsCall, Tensor]):
    schema = (
        "mask_bits(Tensor query, Tensor key, str functions, Tensor[] captured, SymInt[] integers, "
        "Tensor[] block_lists, SymInt[] block_size, bool enable_gqa) -> Tensor"
    )
    differentiable = 0

    def empty(self, call: _BitsCall) -> Tensor:
        query = call.query
        tiles: Any = (query.shape[2] // _TILE + 1) * (call.key.shape[2] // _TILE + 1)
        for axis, used in enumerate(required(call.mask).uses_batch_and_head()):
            if used or any(tensor.shape[axis] > 1 for tensor in call.block_lists):
                tiles = tiles * query.shape[axis]
        size = torch.sym_min(tiles * _BYTES_PER_TILE, _core.MOST_MASK_BITS_BYTES)
        return query.new_empty(size, dtype=torch.uint8)

    def run(self, call: _BitsCall) -> Tensor:
        bits = self.empty(call)
        whole = Call(value=call.key, **call._replace(mask=_holding(call.mask, bits))._asdict())
        _core.write_mask_bits(context_of(call.query), whole)
        return bits


_write_bits = _WriteBits(_BitsCall)


def _holding(mask: Tape, bits: Tensor) -> Tape:
    mask = copy.copy(mask)
    mask.bits = bits
    return mask


def with_bits(call: Call) -> Tape | None:
    """The call's mask, with its bits if it is costly."""
    mask = call.mask
    if mask is None or is_transformed() or not mask.is_costly():  # Vmap could not fold them.
        return mask
    own = _BitsCall(call.query, call.key, mask, call.block_lists, call.block_size, call.enable_gqa)
    return _holding(mask, _write_bits(own))
