"""The BlockMask that `create_block_mask` returns, which knows whether its lists were edited.

Their values decide that, against a copy. A call skips the comparison while the lists were never
handed out: version counters alone would miss a write through `.data`, or by a user's kernel.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from foveate._machinery.dispatch import is_transformed, may_be_replayed

_version_of = operator.attrgetter("_version")


class _Origin:
    """Masks that share their lists share this too."""

    def __init__(self, lists: list[Tensor], entries: Tensor, untouched: bool) -> None:
        self.lists, self.entries = lists, entries
        # Compiled code takes the lists unseen, but its writes are counted.
        counted = untouched and not lists[0].is_inference()
        self.versions = [tensor._version for tensor in lists] if counted else None
        self.fitted: tuple[Any, ...] = ()  # The form of the last call that passed the checks.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Origin, (self.lists, self.entries, self.is_untouched())

    def hand_out(self) -> None:
        if not torch.compiler.is_compiling():
            self.versions = None

    def is_untouched(self) -> bool:
        return self.versions == [*map(_version_of, self.lists)] if self.versions else False


def _part(name: str, is_list: bool = True) -> Any:
    """An attribute whose replacement makes the lists rule."""

    def read(mask: "FunctionMask") -> Any:
        if is_list and mask._origin is not None:
            mask._origin.hand_out()
        return getattr(mask, name)

    def write(mask: "FunctionMask", value: Any) -> None:
        if mask._origin is not None:
            mask._origin.hand_out()  # From here on, nobody watches this way to the lists.
            mask._origin = None
        setattr(mask, name, value)

    return property(read, write)


def _keeping_lists(method: Callable[..., Any]) -> Any:
    """For one of PyTorch's methods that reads the lists, but does not hand them out."""

    def call(mask: "FunctionMask") -> Any:
        origin = None if torch.compiler.is_compiling() else mask._origin
        versions = None if origin is None else origin.versions
        result = method(mask)
        if origin is not None:
            origin.versions = versions
        return result

    return call


class FunctionMask(BlockMask):
    """Its lists only sum up its function as that once was, so until they are edited, it rules."""

    _origin: _Origin | None = None  # None in a slice, and once a part was replaced.

    kv_num_blocks = _part("_kv_num_blocks")
    kv_indices = _part("_kv_indices")
    full_kv_num_blocks = _part("_full_kv_num_blocks")
    full_kv_indices = _part("_full_kv_indices")
    mask_mod = _part("_mask_mod", is_list=False)
    BLOCK_SIZE = _part("_block_size", is_list=False)

    shape = property(_keeping_lists(vars(BlockMask)["shape"].fget))
    sparsity = _keeping_lists(BlockMask.sparsity)
    to_dense = _keeping_lists(BlockMask.to_dense)
    __repr__ = _keeping_lists(BlockMask.__repr__)

    def to(self, device: torch.device | str) -> BlockMask:
        origin = self._origin
        if origin is None:
            return super().to(device)
        by_key = self.q_num_blocks, self.q_indices, self.full_q_num_blocks, self.full_q_indices
        with counting_writes():
            lists = [tensor.to(device) for tensor in origin.lists]
        every: list[Any] = [*lists, None, None][:4]
        every += [None if tensor is None else tensor.to(device) for tensor in by_key]
        every += [self.BLOCK_SIZE, self.mask_mod]
        moved = FunctionMask(self.seq_lengths, *every)
        if lists[0].device != origin.entries.device:
            untouched = not torch.compiler.is_compiling() and origin.is_untouched()
            origin = _Origin(lists, origin.entries.to(device), untouched)
        moved._origin = origin
        return moved


def following_its_function(mask: FunctionMask) -> FunctionMask:
    lists = key_lists(mask)
    mask._origin = _Origin(lists, _entries_of(lists), not torch.compiler.is_compiling())
    return mask


def key_lists(mask: BlockMask) -> list[Tensor]:
    """Counts and indices of the partial blocks, then perhaps of the full ones. Only to be read."""
    if isinstance(mask, FunctionMask) and mask._origin is not None:
        return mask._origin.lists
    lists = [mask.kv_num_blocks, mask.kv_indices]
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        lists += [mask.full_kv_num_blocks, mask.full_kv_indices]
    return lists


def _form_of(mask: BlockMask, query: Tensor, key: Tensor) -> tuple[Any, ...]:
    return query.shape, key.shape, query.device, *mask.seq_lengths


def note_fit(mask: FunctionMask, query: Tensor, key: Tensor) -> None:
    if mask._origin is not None and not may_be_replayed(query):
        mask._origin.fitted = _form_of(mask, query, key)


def is_known_to_rule(mask: object, query: Tensor, key: Tensor) -> bool:
    """Whether the function alone does, in a call like the last, which needs no checks again."""
    if not isinstance(mask, FunctionMask) or may_be_replayed(query):
        return False
    origin = mask._origin
    return (
        origin is not None and origin.is_untouched() and origin.fitted == _form_of(mask, query, key)
    )


def lists_in_force(mask: BlockMask) -> list[Tensor]:
    """There are none if the function alone is known to rule. It never waits for the device."""
    origin = mask._origin if isinstance(mask, FunctionMask) else None
    if origin is None:
        return key_lists(mask)
    lists, replayed = list(origin.lists), may_be_replayed(origin.entries)
    if not replayed and origin.is_untouched():
        return []
    entries = _entries_of(lists)
    if entries.shape != origin.entries.shape:
        return lists
    if not replayed and entries.is_cpu and not is_transformed():
        return [] if torch.equal(entries, origin.entries) else lists
    # As made, a row of indices names every block. So these counts list them all as partial.
    edited = (entries != origin.entries).any()
    lists[0] = torch.where(edited, lists[0], lists[1].shape[3])
    if len(lists) > 2:
        lists[2] = lists[2] * edited
    return lists


def counting_writes() -> contextlib.AbstractContextManager[Any]:
    """Tensors that are made inside have version counters, even in inference mode."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)


def _entries_of(lists: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in lists])
