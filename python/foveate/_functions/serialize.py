"""Tapes as arguments of a `torch.ops.foveate` operator.

The text is JSON, with operations and dtypes by name, so an exported program outlives a release.
"""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._functions.record.tape import FIELDS, WITH_DTYPE, Tape

_VERSION = 1


def pack(tapes: Sequence[Tape | None]) -> tuple[str, list[Tensor], list[int]]:
    """The text, and the tensors and integers that it refers to by their places."""
    tensors: list[Tensor] = []
    integers: list[int] = []

    def refer(value: Any) -> Any:
        if isinstance(value, (float, bool)):
            return value
        kind, values = ("tensor", tensors) if isinstance(value, Tensor) else ("integer", integers)
        values.append(value)
        return [kind, len(values) - 1]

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
        if tape is not None
    }
    return json.dumps({"version": _VERSION, **functions}, separators=(",", ":")), tensors, integers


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
