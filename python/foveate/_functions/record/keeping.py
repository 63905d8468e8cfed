"""The one exception to recording at every call: functions that cannot have changed."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._functions.record.tape import Tape

NUMBERS = frozenset((bool, int, float))
_TENSORS = (Tensor, torch.nn.Parameter)
_snapshots = itertools.count(1)

# Classes whose code is the library's. A user's subclass could read anything.
FIXED_TYPES: set[type] = set()


class Fixed:
    """A function that depends on numbers that never change, and on the tensors that it names."""

    __slots__ = ("_kept",)
    _owns_tensors = False  # Then nothing can write to them, and its calls share a plan.

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("foveate."):
            FIXED_TYPES.add(cls)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # A copy records anew.

    def _tensors(self, tape: Tape) -> list[Tensor] | None:
        """None if it depends on something else after all. It may put copies in its `tape`."""
        raise NotImplementedError


def _forms(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a recording knows of them. Each call takes their addresses and strides anew."""
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]


def kept_tape(function: Fixed, name: str, device: torch.device) -> Tape | None:
    tape: Tape | None
    tape, tensors, forms = getattr(function, "_kept", None) or (None, (), ())
    if tape is None or tape.name != name or tape.device != device:
        return None
    return None if tensors and _forms(tensors) != forms else tape


def keep(function: Fixed, tape: Tape) -> None:
    """Unless the tape holds what was computed from a tensor's values, or anything symbolic."""
    tensors = function._tensors(tape) if NUMBERS.issuperset(map(type, tape.numbers)) else None
    if tensors is None:
        return
    named = {id(tensor) for tensor in tensors if type(tensor) in _TENSORS}
    if named.issuperset(map(id, (*tensors, *tape.tensors))):
        if function._owns_tensors and tape.tensors:
            tape.snapshot = next(_snapshots)
        object.__setattr__(function, "_kept", (tape, tensors, _forms(tensors)))
