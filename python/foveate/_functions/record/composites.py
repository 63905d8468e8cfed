"""Elementwise operations that are written with others."""

import functools
import math
from typing import Any

import torch

from foveate._functions.record import randomness
from foveate._functions.record.arithmetic import (
    as_dtype,
    check_fits,
    computed_in,
    elementwise,
    emit,
    maximum,
    minimum,
    subtract,
    where,
    widened,
)
from foveate._functions.record.proxies import Operation, Value, cast, operation
from foveate._functions.record.tape import Op


def rounded_once(function: Operation) -> Operation:
    """Computes on the promoted operands in fp32 or fp64, and rounds only the result."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        dtypes = [v.dtype for v in (*args, *kwargs.values()) if type(v) is Value]
        dtype = functools.reduce(torch.promote_types, dtypes)
        dtype = dtype if dtype.is_floating_point else torch.get_default_dtype()
        if dtypes.count(computed_in(dtype)) == len(dtypes):
            return function(*args, **kwargs)
        widen: Operation = lambda v: widened(v, dtype, v) if type(v) is Value else v
        named = {name: widen(value) for name, value in kwargs.items()}
        return cast(function(*map(widen, args), **named), dtype)

    return wrapper


def has_gradient(x: Any) -> bool:
    """At a tie, `maximum` halves the gradient, but `clamp` keeps it and `relu` drops it."""
    return isinstance(x, Value) and x.tape.name == "score_mod" and x.dtype.is_floating_point


def _within(x: Any, bound: Any) -> Any:
    """An integer bound that `x` cannot reach must not wrap."""
    if type(bound) is not int or 0 <= bound < 128 or type(x) is not Value:
        return bound
    if x.dtype.is_floating_point or x.dtype == torch.bool:
        return bound
    limits = torch.iinfo(x.dtype)
    return min(max(bound, limits.min), limits.max)


def _at_least(x: Any, min: Any) -> Any:
    if has_gradient(x):
        return where(x >= min, x, maximum(x, min))
    return maximum(x, _within(x, min))


def _at_most(x: Any, max: Any) -> Any:
    if has_gradient(x):
        return where(x <= max, x, minimum(x, max))
    return minimum(x, _within(x, max))


def _relu(x: Any) -> Any:
    return where(x <= 0, 0, x) if has_gradient(x) else maximum(x, 0)


def _hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0) -> Any:
    if not x.dtype.is_floating_point:
        return _clamp(x, int(min_val), int(max_val))
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@elementwise("clamp clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise ValueError("clamp must be given min or max")
    if min is not None and type(max) is Value:  # All three are promoted together.
        x = as_dtype(x, torch.promote_types(x.dtype, max.dtype), x)
    x = x if min is None else _at_least(x, min)
    return x if max is None else _at_most(x, max)


@elementwise("round")
def _round(x: Any, *, decimals: int = 0) -> Any:
    if decimals == 0:
        return emit(Op.Round, x)
    unit = 10.0 ** abs(decimals)
    if decimals > 0:
        return rounded_once(lambda y: emit(Op.Round, y * unit) / unit)(x)
    return rounded_once(lambda y: emit(Op.Round, y / unit) * unit)(x)


@elementwise("nan_to_num")
def _nan_to_num(x: Any, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    if not x.dtype.is_floating_point:
        return x.clone()
    largest = torch.finfo(x.dtype).max
    finite = where(x == math.inf, largest if posinf is None else posinf, x)
    finite = where(x == -math.inf, -largest if neginf is None else neginf, finite)
    return where(x.isnan(), 0.0 if nan is None else nan, finite)


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return 0.5 * x * (1 + (x * math.sqrt(0.5)).erf())
    if approximate != "tanh":
        raise ValueError(f'approximate is {approximate!r} but must be "none" or "tanh"')
    # The same as with (1 + tanh) / 2, but a fast tanh is too coarse near -1.
    return x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)).sigmoid()


def _softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    # The branch not taken must stay finite, or its gradient would be 0 times infinity.
    linear = x * beta > threshold
    return where(linear, x, where(linear, 0, x * beta).exp().log1p() / beta)


def _leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(x > 0, x, x * negative_slope)


def _elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * where(x > 0, 0, x).expm1())


def _logaddexp(x: Any, other: Any) -> Any:
    gap = where(x == other, 0.0, (x - other).abs())
    return maximum(x, other) + (-gap).exp().log1p()


def _lerp(x: Any, end: Any, weight: Any) -> Any:
    """From the nearer end, so that both ends are exact."""
    weight = as_dtype(weight, x.dtype, x)
    near = weight.abs() < 0.5
    return where(near, x, end) + where(near, weight, weight - 1) * (end - x)


def _hypot(x: Any, other: Any) -> Any:
    x, other = x.abs(), other.abs()  # Over a tile, their squares are then known to be positive.
    larger = torch.fmax(x, other).detach()
    if x.dtype == torch.float32 and not has_gradient(x):
        # Rounded as PyTorch's is, and simple enough to bound over a tile.
        length = (x.double().square() + other.double().square()).sqrt().float()
    else:
        # A power of two keeps the squares in range, and changes no digit.
        far = 2.0 ** (70 if x.dtype == torch.float32 else 600)
        huge, tiny = larger > far**0.75, larger < far**-0.75
        unit = where(huge, 1 / far, where(tiny, far, x.new_ones(())))
        length = ((x * unit).square() + (other * unit).square()).sqrt() / unit
    return where(larger == math.inf, math.inf, length)


def _add_product(x: Any, tensor1: Any, tensor2: Any, *, value: Any = 1) -> Any:
    dtype = torch.promote_types(x.dtype, torch.promote_types(tensor1.dtype, tensor2.dtype))
    x, first, second = (widened(operand, dtype, x) for operand in (x, tensor1, tensor2))
    return cast(x + as_dtype(value, x.dtype, x) * first * second, dtype)


def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    check_fits(value, x.dtype)
    return where(mask, as_dtype(value, x.dtype, x), x)


@operation("dropout")
def _dropout(x: Any, p: float = 0.5, training: bool = True) -> Any:
    if training and p != 0:
        raise randomness.refusal()
    return x


# The method takes its operands in another order than the function.
operation("where")(lambda x, condition, other: where(condition, x, other))
operation("torch_where")(where)

_EXACT: dict[str, Operation] = {
    "positive __pos__": lambda x: x,
    "rsub": lambda x, other, *, alpha=None: subtract(other, x, alpha=alpha),
    "square": lambda x: x**2,
    "sign sgn": lambda x: cast((x > 0).int() - (x < 0).int(), x.dtype),
    "frac": lambda x: x - x.trunc(),
    "clamp_min": _at_least,
    "clamp_max": _at_most,
    "fmin": lambda x, other: where((x < other) | other.isnan(), x, other),
    "fmax": lambda x, other: where((x > other) | other.isnan(), x, other),
    "relu": _relu,
    "relu6": lambda x: _hardtanh(x, 0, 6),
    "hardtanh": _hardtanh,
    "masked_fill": _masked_fill,
    "logical_not": lambda x: ~x.bool(),
    "logical_and": lambda x, other: x.bool() & other.bool(),
    "logical_or": lambda x, other: x.bool() | other.bool(),
    "logical_xor": lambda x, other: x.bool() ^ other.bool(),
    "isnan": lambda x: emit(Op.NotEqual, x, x),
    "isinf": lambda x: x.abs() == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "addcmul": _add_product,
    "softsign": lambda x: x / (x.abs() + 1),
}
_ROUNDED_ONCE: dict[str, Operation] = {
    "reciprocal": lambda x: emit(Op.Divide, 1, x),
    "rsqrt": lambda x: emit(Op.Divide, 1, x.sqrt()),
    "deg2rad": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "gelu": _gelu,
    "softplus": _softplus,
    "silu": lambda x: x * x.sigmoid(),
    "mish": lambda x: x * _softplus(x).tanh(),
    "log_sigmoid logsigmoid": lambda x: minimum(x, 0) - (-x.abs()).exp().log1p(),
    "leaky_relu": _leaky_relu,
    "elu": _elu,
    "lerp": _lerp,
    "hypot": _hypot,
    "logaddexp": _logaddexp,
}

for _names, _function in _EXACT.items():
    elementwise(_names)(_function)
for _names, _function in _ROUNDED_ONCE.items():
    elementwise(_names, real=True)(rounded_once(_function))
