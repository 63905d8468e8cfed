"""`create_block_mask`, and reading a BlockMask."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

from foveate import _core
from foveate._binding.arguments import block_size_of, size_of
from foveate._binding.tensors import check_tensor, context_of
from foveate._functions import MaskMod
from foveate._functions.record.tape import Tape
from foveate._machinery.calls import record_functions
from foveate._machinery.operator import Operator
from foveate._ops.function_mask import (
    FunctionMask,
    counting_writes,
    following_its_function,
    is_known_to_rule,
    key_lists,
    lists_in_force,
    note_fit,
)

COVERS_ANY_LENGTH = (2**30, 2**30)  # The block size that PyTorch gives a mask without lists.


class ListCall(NamedTuple):
    like: Tensor  # On the lists' device.
    mask: Tape
    shape: Sequence[int]
    block_size: Sequence[int]
    separate_full: bool


def required(mask: Tape | None) -> Tape:
    if mask is None:
        raise ValueError("functions must hold a mask_mod")
    return mask


class _MakeLists(Operator[ListCall, list[Tensor]]):
    """Counts and indices by rows of blocks, then by columns; each partial, then perhaps full."""

    schema = (
        "block_lists(str functions, Tensor[] captured, SymInt[] integers, SymInt[] shape, "
        "SymInt[] block_size, bool separate_full, Tensor like) -> Tensor[]"
    )
    differentiable = 0

    def empty(self, call: ListCall) -> list[Tensor]:
        rows, columns = (-(-call.shape[2 + axis] // call.block_size[axis]) for axis in (0, 1))
        return [
            call.like.new_empty((*call.shape[:2], *sizes), dtype=torch.int32)
            for lines, width in ((rows, columns), (columns, rows))
            for _ in range(2 if call.separate_full else 1)
            for sizes in ((lines,), (lines, width))
        ]

    def run(self, call: ListCall) -> list[Tensor]:
        mask, lists = required(call.mask), self.empty(call)
        half = len(lists) // 2
        sizes = tuple(call.shape), call.block_size
        _core.fill_lists(context_of(call.like), mask, *sizes, lists[:half], lists[half:])
        return lists


make_lists = _MakeLists(ListCall)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """PyTorch's `create_block_mask`, with the same lists, but without the L x S mask.

    Until its lists are edited, Foveate follows `mask_mod` itself: in every batch and head, though
    `B` or `H` be None or 1, and with the current values of what it captures. `_compile` and the two
    `dq` arguments serve PyTorch's own kernels, and have no effect.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    like = torch.empty(0, device=device)
    shape = (
        1 if B is None else size_of(B, "B", 0),
        1 if H is None else size_of(H, "H", 0),
        size_of(Q_LEN, "Q_LEN", 0),
        size_of(KV_LEN, "KV_LEN", 0),
    )
    block_size = block_size_of(BLOCK_SIZE)
    if mask_mod is None:
        raise TypeError("mask_mod must be a function of (b, h, q, kv), but is None")
    _, recorded = record_functions(None, mask_mod, like.device)
    with counting_writes():
        lists: list[Any] = make_lists(
            ListCall(like, recorded, shape, block_size, bool(separate_full_blocks))
        )
    if not separate_full_blocks:
        lists = [*lists[:2], None, None, *lists[2:], None, None]
    mask = FunctionMask(shape[2:], *lists, BLOCK_SIZE=block_size, mask_mod=mask_mod)  # type: ignore[misc]
    return following_its_function(mask)


def read_block_mask(
    block_mask: BlockMask, query: Tensor, key: Tensor
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The lists that bear on this call beside its `mask_mod`, and its block size."""
    if is_known_to_rule(block_mask, query, key):
        return [], ()
    if not isinstance(block_mask, BlockMask):
        raise TypeError(
            f"block_mask is {type(block_mask).__name__} but must be a BlockMask. "
            "A mask function goes in mask_mod="
        )
    if block_mask.mask_mod is pytorch._sliced_mask_mod_error:
        raise ValueError("block_mask is a slice, so its mask_mod must be set again before use")
    block_size = block_size_of(block_mask.BLOCK_SIZE)
    lengths, made_for = (query.shape[2], key.shape[2]), block_mask.seq_lengths
    differs = made_for[0] != lengths[0] or made_for[1] != lengths[1]
    if differs and block_size != COVERS_ANY_LENGTH:
        raise ValueError(
            f"block_mask is for lengths {tuple(made_for)} "
            f"but must be for those of query and key, {lengths}"
        )
    lists = key_lists(block_mask)
    for tensor in lists:
        check_tensor(tensor, "a list of block_mask")
    if isinstance(block_mask, FunctionMask) and _fits(lists[1], block_size, query, key):
        note_fit(block_mask, query, key)
        lists = lists_in_force(block_mask)
    return lists, block_size


def _fits(indices: Tensor, block_size: Sequence[int], query: Tensor, key: Tensor) -> bool:
    """Lists that do not are left to the core, which refuses them or obeys them."""
    if indices.dim() != 4 or indices.device != query.device:
        return False
    (batches, heads, rows, columns), sizes = indices.shape, query.shape
    return (
        (batches == 1 or batches == sizes[0])
        and (heads == 1 or heads == sizes[1])
        and rows * block_size[0] >= sizes[2]
        and columns == (key.shape[2] + block_size[1] - 1) // block_size[1]
    )
