"""A recorded function, moved to other positions or to lower scores."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._functions.record import record_score
from foveate._functions.record.proxies import Value, cast, instruction_of, load
from foveate._functions.record.tape import FIELDS, LEAVES, Op, Tape

_POSITIONS, _INPUTS = 4, 5


def moved(tape: Tape | None, move: Callable[..., Sequence[Any]]) -> Tape | None:
    """It gets `move(b, h, q, kv)` in the place of those four. Its tensors keep their slots."""
    if tape is None:
        return None
    new = Tape(tape.name, tape.device)
    new.numbers, new.tensors = tape.numbers.copy(), tape.tensors.copy()
    positions = move(*[Value(new, index) for index in range(_POSITIONS)])
    places = [*[instruction_of(new, position) for position in positions], _POSITIONS]
    for at in range(_INPUTS * FIELDS, len(tape.code), FIELDS):
        op, *fields = tape.code[at : at + FIELDS]
        operands = 0 if op in LEAVES else 1 if op == Op.Cast else 3  # An unused one is ignored.
        places.append(new.emit(op, *[places[f] for f in fields[:operands]], *fields[operands:]))
    new.result = places[tape.result]
    return new


def lowered(score: Tape | None, base: Tensor) -> Tape:
    """A score function less `base[b, h, q]`, which is exact for the scores that are near it."""
    new = moved(score, lambda *same: same) or record_score(lambda s, *_: s, base.device)
    rounded = cast(Value(new, new.result), torch.float32)
    new.result = instruction_of(new, rounded - load(new, base, (0, 1, 2)))
    return new
