"""Reductions over short trailing axes."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from foveate._functions.record.arithmetic import (
    as_dtype,
    computed_in,
    maximum,
    minimum,
    where,
    widened,
)
from foveate._functions.record.composites import has_gradient
from foveate._functions.record.conversions import dtype_from
from foveate._functions.record.indexing import axes_of
from foveate._functions.record.proxies import (
    Operation,
    Proxy,
    broadcasting,
    items_of,
    operation,
    proxy_of,
)

Reducer = Callable[[list[Any]], Any]


def _reduce(reducer: Reducer, x: Proxy, dim: Any, keepdim: bool) -> Any:
    """No axes stand for all of them."""
    items = items_of(x.tape, x)
    axes = sorted((dim is not None and axes_of(x, dim)) or range(items.ndim))
    kept = [axis for axis in range(items.ndim) if axis not in axes]
    rows = items.transpose(*kept, *axes).reshape(-1, math.prod(items.shape[a] for a in axes))
    results = np.empty(len(rows), object)
    for at, row in enumerate(rows):
        results[at] = reducer(list(row)).clone()
    shape = [1 if axis in axes else size for axis, size in enumerate(items.shape)]
    return proxy_of(results.reshape(shape if keepdim else [shape[axis] for axis in kept]))


def _accumulating(combine: Operation) -> Operation:
    def reduce(x: Proxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        dtype = dtype_from(dtype, x.dtype if x.dtype.is_floating_point else torch.int64)

        def reducer(row: list[Any]) -> Any:
            terms = [widened(item, dtype, x) for item in row]
            return as_dtype(functools.reduce(combine, terms), dtype, x)

        return _reduce(reducer, x, dim, keepdim)

    return reduce


def _logical(combine: Operation) -> Operation:
    def reduce(x: Proxy, dim: Any = None, keepdim: bool = False) -> Any:
        truths = x.bool()
        if dim not in ((), []):  # Here alone, no axes stand for none.
            truths = _reduce(lambda row: functools.reduce(combine, row), truths, dim, keepdim)
        return truths.byte() if x.dtype == torch.uint8 else truths

    return reduce


def _shared_extreme(combine: Operation) -> Operation:
    """`amax` and `amin`, whose gradient is shared evenly among equal entries."""

    def reducer(row: list[Any]) -> Any:
        if len(row) < 3 or not has_gradient(row[0]):
            return functools.reduce(combine, row)
        best = functools.reduce(combine, row).detach()
        # Each term is zero, but has a slope. An infinite one would be NaN.
        ties = [(item - best) == 0 for item in row]
        terms = [where(tie, item - best, 0) for tie, item in zip(ties, row, strict=True)]
        count = functools.reduce(operator.add, ties[1:], ties[0].int()).clamp(min=1)
        return best + functools.reduce(operator.add, terms) / count

    return lambda x, dim=None, keepdim=False: _reduce(reducer, x, dim, keepdim)


class _Extremes(NamedTuple):
    values: Any
    indices: Any


def _extreme(combine: Operation, beats: Operation) -> Operation:
    """torch.max and torch.min: of two tensors, of one, or along an axis."""
    shared, on_vectors = _shared_extreme(combine), broadcasting(combine)

    def first_best(row: list[Any]) -> _Extremes:
        best, index = row[0], row[0].new_zeros((), dtype=torch.int64)
        for at, item in enumerate(row[1:], 1):
            wins = beats(item, best)
            if item.dtype.is_floating_point:
                wins = wins | (item.isnan() & (best == best))
            best = where(wins, item, best) if has_gradient(item) else combine(best, item)
            index = where(wins, at, index)
        return _Extremes(best, index)

    def reduce(x: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, (Proxy, torch.Tensor)):
            return on_vectors(x, dim if other is None else other)
        if dim is None:
            return shared(x, None, keepdim)
        indices = []

        def reducer(row: list[Any]) -> Any:
            best, index = first_best(row)
            indices.append(index)
            return best

        values = _reduce(reducer, x, operator.index(dim), keepdim)
        return _Extremes(values, torch.stack(indices).view(values.shape))

    return reduce


_sum = operation("sum")(_accumulating(operator.add))
operation("prod")(_accumulating(operator.mul))
operation("amax")(_shared_extreme(maximum))
operation("amin")(_shared_extreme(minimum))
operation("max")(_extreme(maximum, operator.gt))
operation("min")(_extreme(minimum, operator.lt))
operation("any")(_logical(operator.or_))
operation("all")(_logical(operator.and_))


def real_dtype(x: Proxy, dtype: Any, name: str) -> torch.dtype:
    found = dtype_from(dtype, x.dtype)
    if not found.is_floating_point:
        raise TypeError(f"{x.tape.name} takes the {name} of {found}: write x.float() first")
    return found


@operation("mean")
def _mean(x: Proxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = real_dtype(x, dtype, "mean")
    total = _sum(x, dim, keepdim, dtype=computed_in(dtype))
    return (total / (x.numel() // total.numel())).to(dtype)


@operation("dot vdot inner matmul linalg_matmul __matmul__ __rmatmul__")
def _dot(x: Any, other: Any) -> Any:
    if x.ndim != 1 or x.shape != other.shape:
        raise ValueError(
            "a product in a mask or score function must be of two vectors of one length, "
            f"but the shapes are {list(x.shape)} and {list(other.shape)}"
        )
    dtype = torch.promote_types(x.dtype, other.dtype)
    return (x.to(computed_in(dtype)) * other.to(computed_in(dtype))).sum().to(dtype)
