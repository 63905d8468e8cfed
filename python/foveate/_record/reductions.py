"""Reductions over short trailing axes."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
import torch

from foveate._record.proxies import Operation, Proxy, items_of, operation, proxy_of


def _fold(combine: Operation, x: Proxy, dim: Any, keepdim: bool) -> Any:
    items = items_of(x.tape, x)
    if items.ndim == 0:
        return x
    axes = range(items.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    for axis in axes:
        parts = [proxy_of(part) for part in np.split(items, items.shape[axis], axis)]
        items = items_of(x.tape, functools.reduce(combine, parts))
    return proxy_of(items if keepdim else items.squeeze(tuple(axes)))


def _accumulating(combine: Operation) -> Operation:
    def reduce(x: Proxy, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
        dtype = dtype or (x.dtype if x.dtype.is_floating_point else torch.int64)
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        return _fold(combine, x.to(dtype).to(wide), dim, keepdim).to(dtype)

    return reduce


def _plain(combine: Operation) -> Operation:
    return lambda x, dim=None, keepdim=False: _fold(combine, x, dim, keepdim)


def _logical(combine: Operation) -> Operation:
    return lambda x, dim=None, keepdim=False: _fold(combine, x.bool(), dim, keepdim)


class _Extremes(NamedTuple):
    values: Any
    indices: Any


def _extreme(combine: Operation) -> Operation:
    """torch.max and torch.min: of two tensors, of one, or along an axis."""

    def reduce(x: Any, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or isinstance(dim, (Proxy, torch.Tensor)):
            return combine(x, dim if other is None else other)
        values = _fold(combine, x, dim, keepdim)
        if dim is None:
            return values
        indices = torch.zeros_like(values, dtype=torch.int64)
        for at, part in reversed(list(enumerate(x.unbind(dim)))):
            item = part.unsqueeze(dim) if keepdim else part
            indices = torch.where((item == values) | item.isnan(), at, indices)
        return _Extremes(values, indices)

    return reduce


_sum = operation("sum")(_accumulating(operator.add))
operation("prod")(_accumulating(operator.mul))
operation("amax")(_plain(torch.maximum))
operation("amin")(_plain(torch.minimum))
operation("max")(_extreme(torch.maximum))
operation("min")(_extreme(torch.minimum))
operation("any")(_logical(operator.or_))
operation("all")(_logical(operator.and_))


@operation("mean")
def _mean(x: Proxy, dim: Any = None, keepdim: bool = False) -> Any:
    total = _sum(x, dim, keepdim, dtype=torch.promote_types(x.dtype, torch.float32))
    return (total / (x.numel() // total.numel())).to(x.dtype)


@operation("dot vdot inner matmul __matmul__ __rmatmul__")
def _dot(x: Any, other: Any) -> Any:
    if x.ndim != 1 or x.shape != other.shape:
        raise ValueError(
            "a product in a mask or score function must be of two vectors of one length, "
            f"but the shapes are {list(x.shape)} and {list(other.shape)}"
        )
    dtype = torch.promote_types(x.dtype, other.dtype)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    return (x.to(wide) * other.to(wide)).sum().to(dtype)


@operation("vector_norm")
def _vector_norm(x: Proxy, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    size = x.abs().to(torch.promote_types(x.dtype, torch.float32))
    if math.isinf(ord):
        norm = size.amax(dim, keepdim) if ord > 0 else size.amin(dim, keepdim)
    elif ord == 0:
        norm = (size != 0).sum(dim, keepdim)
    else:
        total = (size**ord).sum(dim, keepdim)
        # As in PyTorch, the gradient at zero is zero.
        norm = torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / ord))
    return norm.to(x.dtype)


@operation("norm")
def _norm(x: Proxy, p: Any = None, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    x = x.to(options.get("dtype") or x.dtype)
    order = options.get("ord", p)
    return _vector_norm(x, 2 if order in (None, "fro") else order, dim, keepdim)
