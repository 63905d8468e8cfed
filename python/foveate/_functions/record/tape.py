"""A recorded function: instructions for the core, and the numbers and tensors that they read."""

import functools
import numbers
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import DTYPES, check_tensor, dtype_code

Op = SimpleNamespace(**{name: code for code, name in enumerate(_core.OPERATIONS)})

BOOL, INT64, FLOAT64 = (DTYPES.index(t) for t in (torch.bool, torch.int64, torch.float64))
FIELDS = 4  # An instruction is an operation and three integers.
_INPUTS = [
    field for op in (Op.Batch, Op.Head, Op.Query, Op.Key, Op.Score) for field in (op, 0, 0, 0)
]
LEAVES = (Op.Number, Op.Constant, Op.Tensor)
WITH_DTYPE = (*LEAVES, Op.Cast)  # In their second field.
_LAST_LEAF, _SUBSCRIPT = max(LEAVES), Op.Subscript

# All that promotion needs to know of an instruction: its dtype, and whether it is a number.
Kind = tuple[int, bool]
_INPUT_KINDS = [(INT64, False)] * 4 + [(DTYPES.index(torch.float32), False)]


class Tape:
    """It never reads a pointer or a value, so it can also record fake and symbolic ones."""

    __slots__ = (
        "_captured", "_kinds", "_room",
        "bits", "code", "device", "name", "numbers", "result", "snapshot", "tensors",
    )  # fmt: skip

    def __init__(self, name: str, device: torch.device) -> None:
        self.name = name
        self.device = device
        self.code = _INPUTS.copy()
        self.result = 0
        self.numbers: list[Any] = []
        self.tensors: list[Tensor] = []
        self.bits: Tensor | None = None  # A costly mask's values, for the shapes of one call.
        self.snapshot = 0  # If not 0, its tensors never change, and no other mask has this number.
        self._captured: dict[int, int] = {}
        self._kinds = _INPUT_KINDS.copy()  # As far as a dtype has been asked for.
        self._room = _core.MAX_OPERATIONS

    def emit(self, op: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        if op > _LAST_LEAF:
            self._room -= 1
            if self._room < 0:
                raise ValueError(f"{self.name} must have at most {_core.MAX_OPERATIONS} operations")
        self.code += (op, a, b, c)
        return len(self.code) // FIELDS - 1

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
            # Under torch.func, a tensor may hide that it needs a gradient. A number has no tangent.
            transformed = torch._C._are_functorch_transforms_active()
            if tensor.requires_grad or transformed or _core.in_forward_mode():
                return self.tensor(tensor.to(self.device))
            index = self._parameter(tensor, FLOAT64 if tensor.is_floating_point() else INT64)
            index = self.emit(Op.Cast, index, dtype)
        else:
            self.tensors.append(tensor)
            index = self.emit(Op.Tensor, len(self.tensors) - 1, dtype, rank)
        self._captured[id(tensor)] = index
        return index

    def dtype_of(self, index: int) -> torch.dtype:
        return DTYPES[self._kind_of(index)[0]]

    def uses_batch_and_head(self) -> tuple[bool, bool]:
        return _core.inputs_of(self)

    def is_costly(self) -> bool:
        return _core.is_costly(self)

    def _kind_of(self, index: int) -> Kind:
        kinds = self._kinds
        while (at := len(kinds)) <= index:
            op, a, b, c = self.code[FIELDS * at : FIELDS * (at + 1)]
            if op in WITH_DTYPE:
                kinds.append(_stated_kind(op, b))
            elif op == _SUBSCRIPT:
                kinds.append(kinds[a])
            else:
                kinds.append(_result_kind(op, kinds[a], kinds[b], kinds[c]))
        return kinds[index]

    def _parameter(self, value: object, dtype: int) -> int:
        self.numbers.append(value)
        return self.emit(Op.Number, len(self.numbers) - 1, dtype)

    def _int64(self, value: int) -> int:
        if not -(2**63) <= value < 2**63:
            raise ValueError(f"{self.name} uses the integer {value}, which must fit torch.int64")
        return value


_core.set_tape_type(Tape)


class TapeWithOtherDefault(Tape):
    """Where integers turn into floats, the core takes fp32, and PyTorch its default dtype."""

    __slots__ = ()

    def emit(self, op: int, a: int = 0, b: int = 0, c: int = 0) -> int:
        if op < Op.Select:
            return super().emit(op, a, b, c)
        fields = [a, b, c]
        kinds = [self._kind_of(field) for field in fields]
        if any(DTYPES[dtype].is_floating_point and not number for dtype, number in kinds):
            return super().emit(op, *fields)
        if any(DTYPES[dtype].is_floating_point for dtype, _ in (*kinds, _result_kind(op, *kinds))):
            default = DTYPES.index(torch.get_default_dtype())
            for at in (1, 2) if op == Op.Select else (0, 1):
                if op == Op.Select or not kinds[at][1]:
                    fields[at] = super().emit(Op.Cast, fields[at], default)
        return super().emit(op, *fields)


@functools.cache
def _stated_kind(op: int, dtype: int) -> Kind:
    if op in (Op.Number, Op.Constant):
        return dtype, True
    return _core.result_dtype([Op.Tensor, 0, dtype, 0], 0), False


@functools.cache
def _result_kind(op: int, *operands: Kind) -> Kind:
    """The core alone knows the rules. It is asked once about each case."""
    code = [
        f for dtype, number in operands for f in (Op.Number if number else Op.Tensor, 0, dtype, 0)
    ]
    return _core.result_dtype([*code, op, 0, 1, 2], 3), False
