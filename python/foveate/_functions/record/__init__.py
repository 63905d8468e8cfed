"""Runs a user's function on proxies, at every call, so that what it records is never stale.

A tape may be shared by many calls: copy it to change it.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foveate._functions.record import composites, conversions, indexing, norms, reductions  # noqa: F401
from foveate._functions.record.keeping import FIXED_TYPES, keep, kept_tape
from foveate._functions.record.proxies import Value, instruction_of, items_of
from foveate._functions.record.randomness import call_without_random_numbers
from foveate._functions.record.tape import Tape, TapeWithOtherDefault

_SCORE = 4
_new = object.__new__


def record_mask(mask_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(mask_mod, "mask_mod", device, (0, 1, 2, 3), "(b, h, q, kv)")


def record_score(score_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(score_mod, "score_mod", device, (_SCORE, 0, 1, 2, 3), "(score, b, h, q, kv)")


def _record(
    function: Any, name: str, device: torch.device, inputs: Sequence[int], form: str
) -> Tape:
    if torch.get_default_dtype() is not torch.float32:
        return _run(function, TapeWithOtherDefault(name, device), inputs, form)
    if type(function) not in FIXED_TYPES:
        return _run(function, Tape(name, device), inputs, form)
    tape = kept_tape(function, name, device)
    if tape is None:
        tape = _run(function, Tape(name, device), inputs, form)
        keep(function, tape)
    return tape


def _run(function: Callable[..., Any], tape: Tape, inputs: Sequence[int], form: str) -> Tape:
    arguments = []
    for index in inputs:  # Twice as quick as the constructor.
        value = _new(Value)
        value.tape, value.index = tape, index
        arguments.append(value)
    try:
        result = call_without_random_numbers(function, arguments)
    except TypeError as error:
        if len(list(traceback.walk_tb(error.__traceback__))) > 2:  # The function has begun.
            raise
        raise TypeError(f"{tape.name} must be a function of {form}, but {error}") from None
    if type(result) is not Value:
        items = items_of(tape, result)
        if items.size != 1:
            raise ValueError(
                f"{tape.name} returns shape {list(items.shape)} but must return one value: "
                "index or reduce the axes that are left"
            )
        result = items.flat[0]
    tape.result = instruction_of(tape, result)
    return tape
