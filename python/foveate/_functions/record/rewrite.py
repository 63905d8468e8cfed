"""A recorded function, moved to other positions, to lower scores or to many samples."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._functions.record import record_score
from foveate._functions.record.proxies import Value, cast, instruction_of, load
from foveate._functions.record.tape import FIELDS, LEAVES, Op, Tape

_POSITIONS, _INPUTS = 4, 5


def moved(tape: Tape | None, move: Callable[..., Sequence[Any]]) -> Tape | None:
    """It gets `move(b, h, q, kv)` in the place of those four. Its tensors keep their slots."""
    if tape is None:
        return None
    new, positions = _begun(tape)
    return _continued(new, tape, move(*positions), {})


def by_sample(tape: Tape, batch: int, slots: Sequence[int]) -> Tape:
    """For batches of that size end to end. The tensors in `slots` have a first axis for them."""
    new, (b, *others) = _begun(tape)
    if any(tape.tensors[slot].dim() > _core.MAX_RANK for slot in slots):
        raise ValueError(f"a tensor must have at most {_core.MAX_RANK} axes")
    sample = instruction_of(new, b // batch)
    return _continued(new, tape, (b % batch, *others), dict.fromkeys(slots, sample))


def _begun(tape: Tape) -> tuple[Tape, list[Any]]:
    new = Tape(tape.name, tape.device)
    new.numbers, new.tensors = tape.numbers.copy(), tape.tensors.copy()
    return new, [Value(new, index) for index in range(_POSITIONS)]


def _continued(new: Tape, tape: Tape, positions: Sequence[Any], firsts: dict[int, int]) -> Tape:
    """With the instructions of `tape`. `firsts` gives some slots' tensors one more subscript."""
    places = [*[instruction_of(new, position) for position in positions], _POSITIONS]
    for at in range(_INPUTS * FIELDS, len(tape.code), FIELDS):
        op, *fields = tape.code[at : at + FIELDS]
        if op == Op.Tensor and fields[0] in firsts:
            slot, dtype, rank = fields
            places.append(new.emit(Op.Subscript, new.emit(op, slot, dtype, rank + 1), firsts[slot]))
            continue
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
