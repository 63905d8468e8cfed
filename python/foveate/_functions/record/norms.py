"""Norms of short vectors and small matrices."""

import math
from typing import Any

import torch

from foveate._functions.record.arithmetic import computed_in
from foveate._functions.record.indexing import axes_of
from foveate._functions.record.proxies import Proxy, operation
from foveate._functions.record.reductions import real_dtype


@operation("linalg_vector_norm")
def _vector_norm(
    x: Proxy, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dtype = real_dtype(x, dtype, "norm")
    size = x.to(computed_in(dtype)).abs()
    if math.isinf(ord):
        norm = size.amax(dim, keepdim) if ord > 0 else size.amin(dim, keepdim)
    elif ord == 0:
        norm = (size != 0).sum(dim, keepdim)
    elif ord == 1:
        norm = size.sum(dim, keepdim)
    else:
        total = (size**ord).sum(dim, keepdim)
        # As in PyTorch, the gradient at zero is zero.
        at_zero = 0 if ord > 0 else math.inf
        norm = torch.where(total == 0, at_zero, torch.where(total == 0, 1, total) ** (1 / ord))
    return norm.to(dtype)


@operation("linalg_matrix_norm")
def _matrix_norm(
    x: Proxy, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, *, dtype: Any = None
) -> Any:
    axes = axes_of(x, dim)
    if len(axes) != 2:
        raise ValueError(f"dim is {dim} but must name two axes of the shape {list(x.shape)}")
    if ord == "fro":
        return _vector_norm(x, 2, axes, keepdim, dtype=dtype)
    if ord not in (1, -1, math.inf, -math.inf):
        raise TypeError(
            f"the matrix norm of order {ord!r} is not supported in a mask or score function: "
            'write "fro", 1, -1, inf or -inf, or call torch.linalg.vector_norm'
        )
    sums = _vector_norm(x, 1, axes[math.isinf(ord)], True, dtype=dtype)
    return sums.amax(axes, keepdim) if ord > 0 else sums.amin(axes, keepdim)


@operation("linalg_norm")
def _linalg_norm(
    x: Proxy, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    rank = x.ndim if dim is None else len(axes_of(x, dim))
    if ord is not None and (rank > 1 or isinstance(ord, str)):
        return _matrix_norm(x, ord, [*range(rank)] if dim is None else dim, keepdim, dtype=dtype)
    return _vector_norm(x, 2 if ord is None else ord, dim, keepdim, dtype=dtype)


@operation("norm")
def _norm(
    x: Proxy, p: Any = None, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if isinstance(p, str) and p != "fro":
        return _matrix_norm(x, p)
    return _vector_norm(x, 2 if p in (None, "fro") else p, dim, keepdim, dtype=dtype)
