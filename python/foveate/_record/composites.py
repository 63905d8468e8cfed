"""Elementwise operations that are written with others."""

import math
from typing import Any

import torch

from foveate._record.arithmetic import cast, elementwise, emit, maximum, minimum, where
from foveate._record.proxies import Operation, Value, operation
from foveate._record.tape import Op


def rounded_once(function: Operation) -> Operation:
    """PyTorch computes these in fp32 or fp64, and rounds only the result."""

    def wrapper(x: Value, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if inplace:
            raise TypeError("inplace=True is not supported in a mask or score function: drop it")
        dtype = x.dtype if x.dtype.is_floating_point else torch.float32
        wide = cast(x, torch.promote_types(dtype, torch.float32))
        return cast(function(wide, *args, **kwargs), dtype)

    return wrapper


def _has_gradient(x: Any) -> bool:
    """At a tie, `maximum` halves the gradient, but `clamp` keeps it and `relu` drops it."""
    return isinstance(x, Value) and x.tape.name == "score_mod" and x.dtype.is_floating_point


def _at_least(x: Any, min: Any) -> Any:
    return where(x >= min, x, maximum(x, min)) if _has_gradient(x) else maximum(x, min)


def _at_most(x: Any, max: Any) -> Any:
    return where(x <= max, x, minimum(x, max)) if _has_gradient(x) else minimum(x, max)


def _relu(x: Any, inplace: bool = False) -> Any:
    return where(x <= 0, 0, x) if _has_gradient(x) else maximum(x, 0)


def _hardtanh(x: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@elementwise("clamp clip")
def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    if min is None and max is None:
        raise ValueError("clamp must be given min or max")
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
        return x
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


# The method takes its operands in another order than the function.
operation("where")(lambda x, condition, other: where(condition, x, other))
operation("torch_where")(where)

_EXACT: dict[str, Operation] = {
    "positive __pos__": lambda x: x,
    "rsub": lambda x, other: other - x,
    "square": lambda x: x**2,
    "sign sgn": lambda x: cast((x > 0).int() - (x < 0).int(), x.dtype),
    "frac": lambda x: x - x.trunc(),
    "clamp_min": _at_least,
    "clamp_max": _at_most,
    "fmin": lambda x, other: where((x < other) | other.isnan(), x, other),
    "fmax": lambda x, other: where((x > other) | other.isnan(), x, other),
    "relu": _relu,
    "relu6": lambda x, inplace=False: _hardtanh(x, 0, 6),
    "hardtanh": _hardtanh,
    "masked_fill": lambda x, mask, value: cast(where(mask, value, x), x.dtype),
    "logical_not": lambda x: ~x.bool(),
    "logical_and": lambda x, other: x.bool() & other.bool(),
    "logical_or": lambda x, other: x.bool() | other.bool(),
    "logical_xor": lambda x, other: x.bool() ^ other.bool(),
    "isnan": lambda x: emit(Op.NotEqual, x, x),
    "isinf": lambda x: x.abs() == math.inf,
    "isposinf": lambda x: x == math.inf,
    "isneginf": lambda x: x == -math.inf,
    "isfinite": lambda x: x.abs() < math.inf,
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "addcmul": lambda x, tensor1, tensor2, value=1: x + value * tensor1 * tensor2,
    "hypot": lambda x, other: (x * x + other * other).sqrt(),
    "logaddexp": _logaddexp,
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
    "softsign": lambda x: x / (1 + x.abs()),
}

for _names, _function in _EXACT.items():
    elementwise(_names)(_function)
for _names, _function in _ROUNDED_ONCE.items():
    elementwise(_names)(rounded_once(_function))
