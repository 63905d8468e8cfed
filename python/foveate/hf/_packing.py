"""Documents that are packed into one row, as `cu_seq_lens_q` or `position_ids` mark them."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from foveate._binding.tensors import check_tensor
from foveate._functions import MaskMod
from foveate._machinery.dispatch import may_be_replayed
from foveate.hf._refusal import refusal

# Every layer gets the same tensors, and only the first should wait for the device to read them.
_checked_for: Any = WeakIdKeyDictionary()

# Kinds of layer that mix neighbouring tokens where no mask reaches.
_RECURRENT = {"linear_attention", "mamba", "recurrent", "conv", "hybrid", "hybrid_sliding"}
_COMPRESSING = {"compressed_sparse_attention", "heavily_compressed_attention"}


class SharedStarts:
    """The documents under one mask. One layer finds them in every pass, for the others too.

    A mask may serve several passes, and no version counter sees every write between them. So a pass
    goes on only while the layers are one model's, and their numbers rise.
    """

    def __init__(self) -> None:
        self._layer: int | None = None
        self._config: object = None
        self._marks: tuple[Tensor, ...] = ()  # Held, so that no other tensor takes their ids.
        self._versions: list[tuple[int, int]] = []
        self._starts: Tensor | None = None

    def get(
        self, layer: Module, marks: tuple[Tensor, ...], find: Callable[[], Tensor | None]
    ) -> Tensor | None:
        """What `find` makes of the tensors `marks`."""
        if may_be_replayed(marks[0]):  # A graph must read them itself.
            return find()
        versions = _versions(marks)
        config, number = getattr(layer, "config", None), getattr(layer, "layer_idx", None)
        follows = number is not None and self._layer is not None and number > self._layer
        if not follows or config is not self._config or versions != self._versions:
            self._starts, self._marks, self._versions = find(), marks, versions
        self._layer, self._config = number, config
        return self._starts


def _versions(marks: tuple[Tensor, ...]) -> list[tuple[int, int]]:
    return [(id(mark), 0 if mark.is_inference() else mark._version) for mark in marks]


def has_lengths(options: dict[str, Any]) -> bool:
    return options.get("cu_seq_lens_q") is not None or options.get("cu_seq_lens_k") is not None


def _has_layers(config: Any, kinds: set[str]) -> bool:
    listed = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    return any(kind in kinds for kind in listed or ())


def check_other_layers(
    module: Module, options: dict[str, Any], starts: Tensor | None = None
) -> None:
    """Recurrent layers learn of documents only through `seq_idx`. `starts` are a mask's."""
    if options.get("seq_idx") is not None:
        return
    if not _has_layers(getattr(module, "config", None), _RECURRENT):
        return
    if marks_documents(options) or has_documents(starts):
        raise refusal(
            type(module),
            "the model's recurrent layers would mix the packed documents",
            "pad them instead, or pass `seq_idx` if those layers' kernels take it",
        )


def has_documents(starts: Tensor | None) -> bool:
    return starts is not None and not is_tracing(starts) and bool(starts.any())


def marks_documents(options: dict[str, Any]) -> bool:
    return has_lengths(options) or _count_twice(options.get("position_ids"))


def _count_twice(positions: Any) -> bool:
    """Whether a row counts 0, 1 twice. Padding may repeat either number, but does not count."""
    if not isinstance(positions, Tensor) or is_tracing(positions):
        return False
    if _checked_for.get(positions) == _versions((positions,)):
        return False
    counts = (positions[..., :-1] == 0) & (positions[..., 1:] == 1)
    if positions.dim() == 2 and (counts.sum(-1) > 1).any():
        return True
    _checked_for[positions] = _versions((positions,))
    return False


def check_compression(config: Any, function: MaskMod, batch: int, length: int, device: Any) -> None:
    """These models tell only the mask of their documents: a token does not see the one before."""
    if not _has_layers(config, _COMPRESSING) or is_tracing():
        return
    rows, tokens = torch.arange(batch, device=device), torch.arange(length, device=device)
    if not function(rows[:, None], tokens[0], tokens[1:], tokens[:-1]).all():
        cause = "the model compresses keys across the ends of packed documents"
        raise refusal(type(config), cause, "pad them instead")


def lengths_in(options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    ends, key_ends = options.get("cu_seq_lens_q"), options.get("cu_seq_lens_k")
    if ends is None or key_ends is None:
        raise ValueError("only one of cu_seq_lens_q and cu_seq_lens_k is given, but both must be")
    check_tensor(ends, "cu_seq_lens_q")
    check_tensor(key_ends, "cu_seq_lens_k")
    return ends, key_ends


def starts_from_lengths(
    owner: type, lengths: tuple[Tensor, Tensor], shape: tuple[int, int, int], device: torch.device
) -> Tensor:
    """`[B, L]`: where each token's document starts in its row. Lengths count across rows."""
    (ends, key_ends), (batch, length, keys) = lengths, shape
    if length != keys:
        raise refusal(
            owner,
            f"it got `cu_seq_lens_q` for {length} queries and {keys} keys",
            "pack documents only for self-attention, with no cached keys",
        )
    if not is_tracing(ends) and _checked_for.get(key_ends) != (_versions(lengths), shape):
        _check_lengths(owner, ends, key_ends, batch, length)
        _checked_for[key_ends] = (_versions(lengths), shape)
    ends = ends.to(device).flatten()
    tokens = torch.arange(batch * length, dtype=ends.dtype, device=device).view(batch, length)
    starts: Tensor = ends[torch.searchsorted(ends, tokens, right=True) - 1]
    return starts if batch == 1 else starts - tokens[:, :1]


def _check_lengths(owner: type, ends: Tensor, key_ends: Tensor, batch: int, length: int) -> None:
    listed = ends.flatten().tolist()
    rises = all(a <= b for a, b in itertools.pairwise(listed))
    if listed[:1] != [0] or not rises:
        raise ValueError(f"cu_seq_lens_q is {ends} but must rise from 0")
    if listed[-1] != batch * length:  # Some models hand the text's lengths to their vision tower.
        raise refusal(
            owner,
            f"it got {batch * length} tokens and a `cu_seq_lens_q` that ends at {listed[-1]}",
            'count every token, or name only the part that is meant: {"text_config": "foveate"}',
        )
    if key_ends.flatten().tolist() != listed:
        raise refusal(owner, "`cu_seq_lens_k` differs from `cu_seq_lens_q`", "make them equal")
    if length and not set(range(0, batch * length, length)) <= set(listed):
        raise refusal(
            owner, "a document of `cu_seq_lens_q` spans two rows", "flatten the batch into one"
        )


def starts_from_positions(positions: Tensor) -> Tensor | None:
    """The same, for documents that start at position 0. None if each row is known to be one."""
    if not (is_tracing(positions) or may_be_replayed(positions)) and positions[:, 1:].all():
        return None
    tokens = torch.arange(positions.shape[1], device=positions.device)
    return (tokens * (positions == 0)).cummax(1).values


def within_documents(mask_mod: MaskMod | None, starts: Tensor, *, restart: bool) -> MaskMod:
    """With `restart`, `mask_mod` sees positions that count from each document's start."""

    def packed(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        row = b if starts.shape[0] > 1 else 0
        q_start, kv_start = starts[row, q], starts[row, kv]
        same = q_start == kv_start
        if mask_mod is None:
            return same
        if restart:
            q, kv = q - q_start, kv - kv_start
        return same & mask_mod(b, h, q, kv)

    return packed
