"""Operations that are one instruction or nearly, under all of PyTorch's names for them."""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from foveate._record.proxies import (
    Operation,
    Value,
    broadcasting,
    instruction_of,
    operation,
    tape_among,
)
from foveate._record.tape import FLOAT64, Op
from foveate._tensors import dtype_code


def elementwise(names: str, operator: str = "") -> Callable[[Operation], Operation]:
    """With `operator`, such as "add", it is also `__add__` and `__radd__`."""

    def register(function: Operation) -> Operation:
        operation(names)(broadcasting(function))
        if operator:
            operation(f"__{operator}__")(broadcasting(function))
            operation(f"__r{operator}__")(broadcasting(lambda a, b: function(b, a)))
        return function

    return register


def emit(op: int, *operands: Any) -> Any:
    tape = tape_among(operands)
    return Value(tape, tape.emit(op, *[instruction_of(tape, operand) for operand in operands]))


def cast(value: Value, dtype: torch.dtype) -> Any:
    code = dtype_code(dtype, "the dtype of a cast")
    return Value(value.tape, value.tape.emit(Op.Cast, value.index, code))


def _unary(op: int) -> Operation:
    return lambda x: emit(op, x)


def _binary(op: int) -> Operation:
    return lambda x, other: emit(op, x, other)


def _swapped(op: int) -> Operation:
    return lambda x, other: emit(op, other, x)


def _with_fixed_operand(op: int) -> Operation:
    """Dividing or shifting by a constant takes a few instructions, by a variable dozens."""

    def function(x: Any, other: Any) -> Any:
        if isinstance(other, (numbers.Integral, torch.SymInt)) and not isinstance(other, bool):
            shifts = op in (Op.ShiftLeft, Op.ShiftRight)
            if other == 0 and not shifts and not x.dtype.is_floating_point:
                raise ValueError(f"{x.tape.name} divides an integer by zero")
            other = Value(x.tape, x.tape.constant(int(other)))
        return emit(op, x, other)

    return function


for _name in "floor ceil exp exp2 expm1 log log2 log10 log1p sqrt erf erfc".split():
    elementwise(_name)(_unary(getattr(Op, _name.capitalize())))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    elementwise(_name)(_unary(getattr(Op, _name.capitalize())))
    elementwise(f"a{_name} arc{_name}")(_unary(getattr(Op, f"A{_name}")))
elementwise("neg negative __neg__")(_unary(Op.Negate))
elementwise("abs absolute __abs__")(_unary(Op.Abs))
elementwise("bitwise_not __invert__")(_unary(Op.Not))
elementwise("detach")(_unary(Op.Detach))
elementwise("trunc fix")(_unary(Op.Trunc))
elementwise("sigmoid expit")(_unary(Op.Sigmoid))

elementwise("mul multiply", "mul")(_binary(Op.Multiply))
elementwise("true_divide", "truediv")(_binary(Op.Divide))
elementwise("atan2 arctan2")(_binary(Op.Atan2))
elementwise("bitwise_and", "and")(_binary(Op.And))
elementwise("bitwise_or", "or")(_binary(Op.Or))
elementwise("bitwise_xor", "xor")(_binary(Op.Xor))
elementwise("lt less __lt__")(_binary(Op.Less))
elementwise("le less_equal __le__")(_binary(Op.LessEqual))
elementwise("gt greater __gt__")(_swapped(Op.Less))
elementwise("ge greater_equal __ge__")(_swapped(Op.LessEqual))
elementwise("eq __eq__")(_binary(Op.Equal))
elementwise("ne not_equal __ne__")(_binary(Op.NotEqual))
minimum = elementwise("minimum")(_binary(Op.Minimum))
maximum = elementwise("maximum")(_binary(Op.Maximum))
elementwise("remainder", "mod")(_with_fixed_operand(Op.Modulo))
elementwise("fmod")(_with_fixed_operand(Op.TruncModulo))
elementwise("bitwise_left_shift", "lshift")(_with_fixed_operand(Op.ShiftLeft))
elementwise("bitwise_right_shift", "rshift")(_with_fixed_operand(Op.ShiftRight))

_DIVISIONS = {
    None: _binary(Op.Divide),
    "trunc": _with_fixed_operand(Op.TruncDivide),
    "floor": elementwise("floor_divide", "floordiv")(_with_fixed_operand(Op.FloorDivide)),
}


@elementwise("add", "add")
def _add(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return emit(Op.Add, x, other if alpha is None else other * alpha)


@elementwise("sub subtract", "sub")
def _subtract(x: Any, other: Any, *, alpha: Any = None) -> Any:
    return emit(Op.Subtract, x, other if alpha is None else other * alpha)


@elementwise("div divide")
def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f'rounding_mode is {rounding_mode!r} but must be None, "trunc" or "floor"')
    return _DIVISIONS[rounding_mode](x, other)


@elementwise("pow", "pow")
def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, (numbers.Integral, torch.SymInt)):
        exponent = Value(x.tape, x.tape.constant(int(exponent)))
    elif isinstance(exponent, float) and abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    elif isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 2**24:
        exponent = Value(x.tape, x.tape.constant(int(exponent), FLOAT64))
    return emit(Op.Power, x, exponent)


@broadcasting
def where(condition: Any, input: Any, other: Any) -> Any:
    return emit(Op.Select, condition, input, other)


# PyTorch's own form, which rounds twice.
elementwise("__rtruediv__ __rdiv__")(lambda x, other: x.reciprocal() * other)
