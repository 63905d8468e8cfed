"""Operations that are one instruction or nearly, under all of PyTorch's names for them."""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from foveate._functions.record.proxies import (
    Operation,
    Proxy,
    Value,
    broadcasting,
    cast,
    instruction_of,
    operation,
    overwrite,
    tape_among,
)
from foveate._functions.record.tape import BOOL, FLOAT64, INT64, Op

_INTEGER = (int, numbers.Integral, torch.SymInt)


def elementwise(
    names: str, operator: str = "", *, real: bool = False
) -> Callable[[Operation], Operation]:
    """With `operator`, such as "add", it is also `__add__`, `__radd__` and `__iadd__`."""

    def register(function: Operation) -> Operation:
        each = operation(names)(broadcasting(function, real=real))
        if operator:
            operation(f"__{operator}__")(each)
            operation(f"__r{operator}__")(lambda x, other: each(other, x))
            setattr(Proxy, f"__i{operator}__", lambda x, other: overwrite(x, each(x, other)))
        return function

    return register


def emit(op: int, *operands: Any) -> Any:
    tape = tape_among(operands)
    return Value(tape, tape.emit(op, *[instruction_of(tape, operand) for operand in operands]))


def as_dtype(scalar: Any, dtype: torch.dtype, beside: Any) -> Any:
    """A number or a value, as a value of this dtype."""
    if type(scalar) is not Value:
        scalar = Value(beside.tape, beside.tape.number(scalar))
    elif scalar.dtype == dtype:
        return scalar
    return cast(scalar, dtype)


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """PyTorch computes on 16-bit floats in fp32, and rounds only the result."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(scalar: Any, dtype: torch.dtype, beside: Any) -> Any:
    """An operand of an operation in `dtype`, as that computes on it."""
    return as_dtype(as_dtype(scalar, dtype, beside), computed_in(dtype), beside)


def check_fits(number: Any, dtype: torch.dtype) -> None:
    """For a number that is to be stored as it is. Like -1 in uint8, some wrap in PyTorch too."""
    if isinstance(number, (int, float)) and not dtype.is_floating_point and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        if not min(limits.min, -limits.max) <= number <= limits.max:
            raise ValueError(f"a mask or score function uses {number}, which must fit {dtype}")


def _unary(op: int) -> Operation:
    return lambda x: Value(x.tape, x.tape.emit(op, x.index))


def _binary(op: int) -> Operation:
    def function(x: Any, other: Any) -> Any:
        tape = x.tape if type(x) is Value else other.tape
        return Value(tape, tape.emit(op, instruction_of(tape, x), instruction_of(tape, other)))

    return function


def _swapped(op: int) -> Operation:
    unswapped = _binary(op)
    return lambda x, other: unswapped(other, x)


def _with_alpha(op: int) -> Operation:
    plain = _binary(op)

    def function(x: Any, other: Any, *, alpha: Any = None) -> Any:
        result = plain(x, other)
        if alpha is None or (type(alpha) is int and alpha == 1):
            return result
        dtype = result.dtype
        if isinstance(alpha, float) and not dtype.is_floating_point:
            raise TypeError(f"alpha is {alpha} but must be an integer, as the operands are {dtype}")
        x, other = widened(x, dtype, result), widened(other, dtype, result)
        return cast(plain(x, other * as_dtype(alpha, x.dtype, x)), dtype)

    return function


def _with_fixed_operand(op: int) -> Operation:
    """Dividing or shifting by a constant takes a few instructions, by a variable dozens."""

    plain, shifts = _binary(op), op in (Op.ShiftLeft, Op.ShiftRight)

    def function(x: Any, other: Any) -> Any:
        if isinstance(other, _INTEGER) and not isinstance(other, bool):
            if other == 0 and not shifts and not x.dtype.is_floating_point:
                raise ValueError(f"{x.tape.name} divides an integer by zero")
            other = Value(x.tape, x.tape.constant(int(other)))
        return plain(x, other)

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
elementwise("add", "add")(_with_alpha(Op.Add))
subtract = elementwise("sub subtract", "sub")(_with_alpha(Op.Subtract))
elementwise("true_divide", "truediv", real=True)(_binary(Op.Divide))
elementwise("atan2 arctan2", real=True)(_binary(Op.Atan2))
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
    None: broadcasting(_binary(Op.Divide), real=True),
    "trunc": broadcasting(_with_fixed_operand(Op.TruncDivide)),
    "floor": broadcasting(
        elementwise("floor_divide", "floordiv")(_with_fixed_operand(Op.FloorDivide))
    ),
}


@operation("div divide")
def _divide(x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f'rounding_mode is {rounding_mode!r} but must be None, "trunc" or "floor"')
    return _DIVISIONS[rounding_mode](x, other)


@elementwise("pow", "pow")
def _power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, _INTEGER):
        dtype = BOOL if isinstance(exponent, bool) else INT64
        exponent = Value(x.tape, x.tape.constant(int(exponent), dtype))
    elif isinstance(exponent, float) and abs(exponent) == 0.5:
        return x.sqrt() if exponent > 0 else x.rsqrt()
    elif isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 2**24:
        exponent = Value(x.tape, x.tape.constant(int(exponent), FLOAT64))
    return emit(Op.Power, x, exponent)


def _select(condition: Any, x: Any, other: Any) -> Any:
    result = emit(Op.Select, condition, x, other)
    for number in (x, other):
        if type(number) is int and not -128 <= number < 128:
            check_fits(number, result.dtype)
    return result


where = broadcasting(_select)

# PyTorch's own form, which rounds twice.
operation("__rtruediv__ __rdiv__")(lambda x, other: x.reciprocal() * other)


def _shortcut(name: str, op: int, swapped: bool = False) -> None:
    """Most of a function is operators on single values and numbers, which need no broadcasting."""
    general = getattr(Proxy, name)

    def method(x: Value, other: Any) -> Any:
        tape, kind = x.tape, type(other)
        if kind is Value and other.tape is tape:
            index = other.index
        elif kind is int or kind is float:
            index = tape.number(other)
        else:
            return general(x, other)
        return Value(
            tape, tape.emit(op, index, x.index) if swapped else tape.emit(op, x.index, index)
        )

    setattr(Value, name, method)


for _name, _op in (("add", Op.Add), ("sub", Op.Subtract), ("mul", Op.Multiply)):
    _shortcut(f"__{_name}__", _op)
    _shortcut(f"__r{_name}__", _op, swapped=True)
for _name, _op in (("and", Op.And), ("or", Op.Or), ("eq", Op.Equal), ("truediv", Op.Divide)):
    _shortcut(f"__{_name}__", _op)
for _name, _mirrored, _op in (("lt", "gt", Op.Less), ("le", "ge", Op.LessEqual)):
    _shortcut(f"__{_name}__", _op)
    _shortcut(f"__{_mirrored}__", _op, swapped=True)
