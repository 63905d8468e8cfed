"""`create_block_mask`, and reading a BlockMask."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import BlockMask

from foveate import _operators
from foveate._record import record_mask
from foveate._record.tape import Tape
from foveate._tensors import check_tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_LONGEST = 2**31 - 1
COVERS_ANY_LENGTH = (2**30, 2**30)  # The block size that PyTorch gives a mask without lists.


class _ListedForFirst:
    """A mask function whose blocks were listed for the first batch or head alone.

    The mark is on the function because a BlockMask keeps nothing else when it is moved or traced.
    """

    def __init__(self, mask_mod: MaskMod, batch: bool, head: bool) -> None:
        self.mask_mod = mask_mod
        self.axes = (batch, head)

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.mask_mod(b, h, q, kv)


def size_of(value: Any, name: str, least: int) -> int:
    if not isinstance(value, (int, torch.SymInt)):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} is {type(value).__name__} but must be an integer")
        value = operator.index(value)
    if not least <= value <= _LONGEST:
        raise ValueError(f"{name} is {value} but must be from {least} to 2^31 - 1")
    size: int = value
    return size


def block_size_of(size: Any, name: str = "BLOCK_SIZE") -> tuple[int, int]:
    sizes = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sizes) != 2:
        raise ValueError(f"{name} is {size} but must be one integer or two")
    return size_of(sizes[0], name, 1), size_of(sizes[1], name, 1)


def record_and_list(
    _: object,
    mask_mod: MaskMod,
    device: torch.device,
    shape: Sequence[int],
    block_size: Sequence[int],
    separate_full: bool,
) -> list[Tensor]:
    return _operators.make_lists(record_mask(mask_mod, device), shape, block_size, separate_full)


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

    `B` or `H` may be None if the mask is the same for every batch or head. `_compile` and the two
    `dq` arguments serve PyTorch's own kernels, and have no effect.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.empty(0, device=device).device  # With its index.
    shape = (
        1 if B is None else size_of(B, "B", 0),
        1 if H is None else size_of(H, "H", 0),
        size_of(Q_LEN, "Q_LEN", 0),
        size_of(KV_LEN, "KV_LEN", 0),
    )
    block_size = block_size_of(BLOCK_SIZE)
    if torch.compiler.is_dynamo_compiling():
        from foveate._dynamo import trace

        lists = trace(
            "list", device, None, mask_mod, device, shape, block_size, separate_full_blocks
        )
        uses_batch = uses_head = True  # Known only later, when `check_listed_axes` looks again.
    else:
        mask = record_mask(mask_mod, device)
        lists = _operators.make_lists(mask, shape, block_size, separate_full_blocks)
        uses_batch, uses_head = mask.uses_batch_and_head()
    if (B is None and uses_batch) or (H is None and uses_head):
        mask_mod = _ListedForFirst(mask_mod, B is None, H is None)
    if not separate_full_blocks:
        lists = [*lists[:2], None, None, *lists[2:], None, None]
    return BlockMask(shape[2:], *lists, BLOCK_SIZE=block_size, mask_mod=mask_mod)  # type: ignore[misc]


def read_block_mask(
    block_mask: BlockMask, query: Tensor, key: Tensor
) -> tuple[list[Tensor], tuple[int, ...], tuple[bool, bool]]:
    """Its lists, its block size, and whether B and H were None."""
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
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    for tensor in lists:
        check_tensor(tensor, "a list of block_mask")
    mask_mod = block_mask.mask_mod
    return (
        lists,
        block_size,
        mask_mod.axes if isinstance(mask_mod, _ListedForFirst) else (False, False),
    )


def check_listed_axes(mask: Tape, were_none: Sequence[bool], query: Tensor) -> None:
    for axis, uses in enumerate(mask.uses_batch_and_head()):
        if uses and were_none[axis] and query.shape[axis] > 1:
            size, index = ("B", "b") if axis == 0 else ("H", "h")
            raise ValueError(
                f"block_mask was made with {size}=None, but its mask_mod depends on {index}: "
                f"it must be made with {size}={query.shape[axis]} for this query"
            )
