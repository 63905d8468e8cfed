"""Runs a user's function on proxies, at every call, so that what it records is never stale."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from foveate._functions.record import composites, conversions, indexing, norms, reductions  # noqa: F401
from foveate._functions.record.proxies import Value, instruction_of, items_of
from foveate._functions.record.randomness import call_without_random_numbers
from foveate._functions.record.tape import Tape, TapeWithOtherDefault

_SCORE = 4


def record_mask(mask_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(mask_mod, "mask_mod", device, (0, 1, 2, 3), "(b, h, q, kv)")


def record_score(score_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(score_mod, "score_mod", device, (_SCORE, 0, 1, 2, 3), "(score, b, h, q, kv)")


def _record(
    function: Callable[..., Any], name: str, device: torch.device, inputs: Sequence[int], form: str
) -> Tape:
    usual = torch.get_default_dtype() is torch.float32
    tape = Tape(name, device) if usual else TapeWithOtherDefault(name, device)
    arguments = [Value(tape, index) for index in inputs]
    try:
        result = call_without_random_numbers(function, arguments)
    except TypeError as error:
        if len(list(traceback.walk_tb(error.__traceback__))) > 2:  # The function has begun.
            raise
        raise TypeError(f"{name} must be a function of {form}, but {error}") from None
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
