"""Tapes as arguments of a `torch.ops.foveate` operator.

The text is JSON, with operations and dtypes by name, so an exported program outlives a release.
"""

import functools
import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._functions.record.tape import FIELDS, WITH_DTYPE, Tape

_VERSION = 1
_NO_FUNCTIONS = f'{{"version":{_VERSION}}}'


class Written(NamedTuple):
    """A tape, with the text of all of its call's. Dynamo can pack this, but cannot write text."""

    text: str
    numbers: Sequence[Any]
    tensors: Sequence[Tensor]
    bits: Tensor | None


def pack(tapes: Sequence[Any]) -> tuple[str, list[Tensor], list[int]]:
    """The text, and the tensors and integers that it refers to by their places."""
    given = [tape for tape in tapes if tape is not None]
    values = [value for tape in given for value in (*tape.numbers, *tape.tensors, tape.bits)]
    if not given:
        text = _NO_FUNCTIONS
    else:
        text = given[0].text if isinstance(given[0], Written) else text_of(given)
    tensors = [value for value in values if isinstance(value, Tensor)]
    return text, tensors, [value for value in values if _is_integer(value)]


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def text_of(tapes: Sequence[Tape]) -> str:
    places = {"tensor": itertools.count(), "integer": itertools.count()}

    def refer(value: Any) -> Any:
        if isinstance(value, (float, bool)):
            return value
        kind = "integer" if _is_integer(value) else "tensor"
        return [kind, next(places[kind])]

    def spell(op: int, a: int, b: int, c: int) -> list[Any]:
        return [_core.OPERATIONS[op], a, _core.DTYPES[b] if op in WITH_DTYPE else b, c]

    functions = {
        tape.name: {
            "code": [
                spell(*tape.code[at : at + FIELDS]) for at in range(0, len(tape.code), FIELDS)
            ],
            "result": tape.result,
            "numbers": [refer(number) for number in tape.numbers],
            "tensors": [refer(tensor) for tensor in tape.tensors],
            **({} if tape.bits is None else {"bits": refer(tape.bits)}),
        }
        for tape in tapes
    }
    return json.dumps({"version": _VERSION, **functions}, separators=(",", ":"))


def unpack(
    name: str, text: str, tensors: Sequence[Tensor], integers: Sequence[int], device: torch.device
) -> Tape | None:
    function = _parse(text).get(name)
    if function is None:
        return None
    values: dict[str, Sequence[Any]] = {"tensor": tensors, "integer": integers}
    tape = Tape(name, device)
    tape.code, tape.result = function["code"], function["result"]
    tape.numbers = [values[n[0]][n[1]] if type(n) is list else n for n in function["numbers"]]
    tape.tensors = [tensors[place] for _, place in function["tensors"]]
    tape.bits = tensors[function["bits"][1]] if "bits" in function else None
    return tape


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> dict[str, Any]:
    functions: dict[str, Any] = json.loads(text)
    if (version := functions.pop("version")) != _VERSION:
        raise ValueError(f"the functions have format {version}, which needs a newer Foveate")
    for function in functions.values():
        function["code"] = [
            field
            for op, a, b, c in function["code"]
            for field in (
                _core.OPERATIONS.index(op),
                a,
                _core.DTYPES.index(b) if type(b) is str else b,
                c,
            )
        ]
    return functions
