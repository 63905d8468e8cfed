"""Runs a user's function on proxies, at every call, so that what it records is never stale."""

from collections.abc import Callable
from typing import Any

import torch

from foveate._record import composites, conversions, indexing, reductions  # noqa: F401
from foveate._record.proxies import Value, instruction_of, items_of
from foveate._record.tape import Tape

_SCORE = 4


def record_mask(mask_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(mask_mod, Tape("mask_mod", device), (0, 1, 2, 3), "(b, h, q, kv)")


def record_score(score_mod: Callable[..., Any], device: torch.device) -> Tape:
    return _record(
        score_mod, Tape("score_mod", device), (_SCORE, 0, 1, 2, 3), "(score, b, h, q, kv)"
    )


def _record(function: Callable[..., Any], tape: Tape, inputs: tuple[int, ...], form: str) -> Tape:
    try:
        result = function(*[Value(tape, index) for index in inputs])
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is not None:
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
