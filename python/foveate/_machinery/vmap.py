"""`torch.func.vmap`: one call whose batch holds all samples, or else a call for each."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from foveate._functions.record.rewrite import by_sample
from foveate._functions.record.tape import Tape
from foveate._machinery.calls import call_from, fields_of, replaced, tensors_in

Call = TypeVar("Call")


class CannotFold(Exception):
    """The samples get a call each, which also reports any bad input in its own shapes."""


class Samples:
    """One level of vmap. A mapped tensor has the samples as an extra, first axis."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._batch = 0
        self._mapped: dict[int, Tensor] = {}

    def mapped(self, tensor: Tensor, axis: int | None) -> Tensor:
        """From a tensor with the samples on `axis`. With None, all samples share it."""
        tensor = (
            tensor.expand(self.count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        )
        self._mapped[id(tensor)] = tensor
        return tensor

    def is_mapped(self, tensor: Tensor) -> bool:
        return id(tensor) in self._mapped

    def fold(self, call: Call, batched: Sequence[str], shared: Sequence[str] = ()) -> Call:
        """The named fields start with the batch axis, which in `shared` may have size 1."""
        fields = fields_of(call)
        first = fields[batched[0]]
        self._batch = first.shape[1 if self.is_mapped(first) else 0]
        for name, value in fields.items():
            if isinstance(value, Tape):
                fields[name] = self._fold_function(value)
            elif name in batched or (name in shared and not self._is_shared(value)):
                fields[name] = replaced(value, self._joined)
            elif any(map(self.is_mapped, tensors_in([value]))):
                raise CannotFold
        folded: Call = call_from(type(call), fields)
        return folded

    def unfold(self, results: Any) -> Any:
        """Of a folded call. One that was not asked for has shape [0]."""
        return tree_map(
            lambda t: t.unflatten(0, (self.count, 0 if t.shape == (0,) else self._batch)), results
        )

    def loop(self, call: Call, run: Callable[[Call], Any], empty: Callable[[Call], Any]) -> Any:
        if self.count == 0:
            one = replaced(call, lambda t: t.new_empty(t.shape[1:]) if self.is_mapped(t) else t)
            return tree_map(lambda t: t[None][:0], empty(one))
        parts = {key: tensor.unbind() for key, tensor in self._mapped.items()}

        def sample(at: int) -> Call:
            return replaced(call, lambda t: parts[id(t)][at] if self.is_mapped(t) else t)

        return tree_map(lambda *all: torch.stack(all), *map(run, map(sample, range(self.count))))

    def _joined(self, tensor: Tensor) -> Tensor:
        if not self.is_mapped(tensor):
            tensor = self.mapped(tensor, None)
        if tensor.shape[1:2] != (self._batch,):
            raise CannotFold
        return tensor.flatten(0, 1)

    def _is_shared(self, value: Any) -> bool:
        return all(not self.is_mapped(t) and t.shape[:1] == (1,) for t in tensors_in([value]))

    def _fold_function(self, tape: Tape) -> Tape:
        if any(map(self.is_mapped, tensors_in(tape.numbers))):
            raise CannotFold
        slots = [slot for slot, tensor in enumerate(tape.tensors) if self.is_mapped(tensor)]
        try:
            return by_sample(tape, self._batch, slots)
        except ValueError:  # The batch is empty, or the function is at a limit.
            raise CannotFold from None
