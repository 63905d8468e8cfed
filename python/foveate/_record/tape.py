"""A recorded function: instructions for the core, and the numbers and tensors that they read."""

import functools
import numbers
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveate import _core
from foveate._tensors import DTYPES, Fields, check_tensor, describe, dtype_code

Op = SimpleNamespace(**{name: code for code, name in enumerate(_core.OPERATIONS)})

BOOL, INT64, FLOAT64 = (DTYPES.index(t) for t in (torch.bool, torch.int64, torch.float64))
FIELDS = 4  # An instruction is an operation and three integers.
_INPUTS = [
    field for op in (Op.Batch, Op.Head, Op.Query, Op.Key, Op.Score) for field in (op, 0, 0, 0)
]
# The core counts exactly. This only stops a runaway loop: an operation has up to three leaves.
_LONGEST_CODE = len(_INPUTS) + FIELDS * 4 * _core.MAX_OPERATIONS


class Tape:
    """It never reads a pointer or a value, so it can also record fake and symbolic ones."""

    __slots__ = ("_captured", "bits", "code", "device", "name", "numbers", "result", "tensors")

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.code = _INPUTS.copy()
        self.result = 0
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.bits: Tensor | None = None  # A costly mask's values, for the shapes of one call.
        self._captured: dict[int, int] = {}

    def emit(self, op: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        length = len(self.code)
        if length >= _LONGEST_CODE:
            raise ValueError(f"{self.name} must have at most {_core.MAX_OPERATIONS} operations")
        self.code += (op, a, b, c)
        return length // FIELDS

    def number(self, value: object) -> int:
        """A number that each call passes anew."""
        if type(value) is float:
            dtype = FLOAT64
        elif type(value) is int:
            value, dtype = self._int64(value), INT64
        elif isinstance(value, (bool, np.bool_)):
            value, dtype = bool(value), BOOL
        elif isinstance(value, numbers.Integral):
            value, dtype = self._int64(int(value)), INT64
        elif isinstance(value, torch.SymInt):
            dtype = INT64
        elif isinstance(value, torch.SymBool):
            value, dtype = bool(value), BOOL
        elif isinstance(value, (numbers.Real, torch.SymFloat)):
            value, dtype = float(value), FLOAT64
        else:
            raise TypeError(
                f"{self.name} uses or returns a {type(value).__name__} "
                "where it must have a number or a torch.Tensor"
            )
        return self._parameter(value, dtype)

    def constant(self, value: int, dtype: int = INT64) -> int:
        """A number that is compiled in."""
        return self.emit(Op.Constant, self._int64(value), dtype)

    def tensor(self, tensor: Tensor) -> int:
        if (known := self._captured.get(id(tensor))) is not None:
            return known
        name = f"a tensor that {self.name} reads"
        check_tensor(tensor, name)
        dtype, rank = dtype_code(tensor.dtype, name), tensor.dim()
        if rank > _core.MAX_RANK:
            raise ValueError(f"{name} has {rank} axes but must have at most {_core.MAX_RANK}")
        if rank == 0 and tensor.is_cpu and self.device.type != "cpu":
            # PyTorch lets these join operations on any device.
            if tensor.requires_grad:
                return self.tensor(tensor.to(self.device))
            index = self._parameter(tensor, FLOAT64 if tensor.is_floating_point() else INT64)
            index = self.emit(Op.Cast, index, dtype)
        else:
            self.tensors.append(tensor)
            index = self.emit(Op.Tensor, len(self.tensors) - 1, dtype, rank)
        self._captured[id(tensor)] = index
        return index

    def dtype_of(self, index: int) -> torch.dtype:
        return _last_dtype(tuple(self.code[: FIELDS * (index + 1)]))

    def uses_batch_and_head(self) -> tuple[bool, bool]:
        return _core.inputs_of(self._structure())

    def is_costly(self) -> bool:
        return _core.is_costly(self._structure())

    def describe(self, trainable: Sequence[int] = ()) -> Fields:
        tensors = [describe(tensor, "a captured tensor") for tensor in self.tensors]
        return self.code, self.result, self.numbers, tensors, trainable

    def _structure(self) -> Fields:
        return self.code, self.result, [0] * len(self.numbers), [], ()

    def _parameter(self, value: object, dtype: int) -> int:
        self.numbers.append(value)
        return self.emit(Op.Number, len(self.numbers) - 1, dtype)

    def _int64(self, value: int) -> int:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{self.name} uses the integer {value}, which must fit torch.int64")
        return value


@functools.lru_cache(maxsize=256)
def _last_dtype(code: tuple[int, ...]) -> torch.dtype:
    count = len(code) // FIELDS
    return DTYPES[_core.result_dtype((list(code), count - 1, [0] * count, [], ()))]
