"""Attention layers that call an indexer: how its mask gets in, and its selection out."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from foveate.hf import _latents, _sight
from foveate.hf._accelerate.own_code import Arguments
from foveate.hf._mask import LazyMask
from foveate.hf._packing import check_other_layers, marks_documents
from foveate.hf._refusal import refusal
from foveate.hf._selection import Selection
from foveate.hf._sight import Sight


class SightAsMask(Sight):
    """Bears what the layers of Transformers 5.17 do to their masks."""

    def __getitem__(self, index: Any) -> Any:  # They drop the axis of the heads.
        return self if isinstance(index, tuple) else super().__getitem__(index)

    def is_floating_point(self) -> bool:
        return False

    def __and__(self, selection: Selection) -> Selection:
        return selection


def attention(layer: Module, given: Arguments) -> Any:
    """Under a mask that is no `Sight`, the indexer runs its own code."""
    mask = given.get("attention_mask")
    if isinstance(mask, LazyMask):
        if (sight := _sight.of_mask(layer, mask, given)) is not None:
            check_other_layers(layer, given, sight.first)
            given = given | {"attention_mask": SightAsMask(*sight)}
    elif isinstance(mask, Tensor) and mask.dim() == 2:  # It has no room for documents.
        check_unpacked(layer, given)
    return type(layer).forward(layer, **given)


def check_unpacked(layer: Module, given: Arguments) -> None:
    if marks_documents(given):
        cause = "the model does not tell its indexer of these packed documents"
        raise refusal(type(layer), cause, "pad them instead")


def expand_kv(layer: Module, given: Arguments) -> tuple[Tensor, Tensor]:
    return _latents.unexpanded(*given.values())


def selection_as_mask(layer: Module, given: Arguments) -> Any:
    return given["topk_indices"]
