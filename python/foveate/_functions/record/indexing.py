"""Subscripts, and changes of shape."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from foveate._functions.record.proxies import (
    Items,
    Proxy,
    Selection,
    Value,
    broadcasting,
    instruction_of,
    items_of,
    load,
    operation,
    proxy_of,
    tape_among,
)


@operation("__getitem__")
def _subscript(base: Any, key: Any) -> Any:
    if type(key) is Value and type(base) is Tensor and base.ndim == 1:  # The usual case.
        return load(key.tape, base, (key.index,))
    keys = key if isinstance(key, (tuple, list)) else (key,)
    if isinstance(base, Tensor):
        tape = tape_among(keys)
        if len(keys) == base.dim() and all(type(k) is Value for k in keys):
            return load(tape, base, [instruction_of(tape, k) for k in keys])
        base = Selection(tape, base, [None] * base.dim())
    by_position = any(isinstance(k, (Proxy, Tensor)) for k in keys)
    if isinstance(key, list) and not by_position:
        keys = (key,)
    if isinstance(base, Selection) and (by_position or not any(type(k) is list for k in keys)):
        return _select(base, keys)
    if by_position:
        raise TypeError(
            f"{base.tape.name} indexes a computed value by a position, which only a captured "
            "tensor allows: index first, and then compute"
        )
    return proxy_of(_pick(items_of(base.tape, base), keys))


def _pick(items: Items, keys: Sequence[Any]) -> Any:
    """Unlike NumPy, PyTorch applies the integers first, so they do not move the lists' axis."""
    if any(isinstance(key, (bool, np.ndarray)) for key in keys):
        raise TypeError("a mask or score function must index by integers, slices or lists")
    if not any(isinstance(key, (list, tuple)) for key in keys):
        return items[tuple(keys)]
    first = [slice(None) if isinstance(key, (list, tuple, slice)) else key for key in keys]
    rest = [slice(None) if k is None else k for k in keys if not isinstance(k, (int, np.integer))]
    return items[tuple(first)][tuple(rest)]


def _select(base: Selection, keys: Sequence[Any]) -> Any:
    tape, tensor, indices = base.tape, base.tensor, list(base.indices)
    if any(isinstance(k, (Proxy, Tensor)) and k.ndim > 0 for k in keys):
        read = lambda *scalars: _single(_select(base, scalars))
        return broadcasting(read, promotes=False)(*keys)
    spare = indices.count(None) - sum(k is not None and k is not ... for k in keys)
    if spare < 0:
        raise IndexError(
            f"{tape.name} gives too many indices for a tensor of shape {list(base.shape)}"
        )
    axis = 0
    for key in (k for one in keys for k in ([slice(None)] * spare if one is ... else [one])):
        if key is None:
            tensor = tensor.unsqueeze(axis)
            indices.insert(axis, None)
        else:
            axis = indices.index(None, axis)
            if isinstance(key, slice):
                tensor = tensor[(slice(None),) * axis + (key,)]
            else:
                indices[axis] = instruction_of(tape, key)
        axis += 1
    if None in indices:
        return Selection(tape, tensor, indices)
    return load(tape, tensor, cast(list[int], indices))


def _single(result: Proxy) -> Proxy:
    if result.ndim > 0:
        raise TypeError(f"{result.tape.name} indexes by a vector, and so must index every axis")
    return result


def axes_of(x: Proxy, dim: Any) -> tuple[int, ...]:
    """One or several axes, counted from 0. A single value may be given an axis, but has none."""
    dims, rank = dim if isinstance(dim, (tuple, list)) else (dim,), max(x.ndim, 1)
    axes = tuple(operator.index(each) % rank for each in dims)
    if not all(-rank <= each < rank for each in dims):
        raise IndexError(f"dim is {dim} but must be from {-rank} to {rank - 1}")
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim is {dim} but must name each axis once")
    return axes if x.ndim else ()


@operation("unsqueeze")
def _unsqueeze(x: Proxy, dim: int) -> Proxy:
    return proxy_of(np.expand_dims(items_of(x.tape, x), dim))


@operation("squeeze")
def _squeeze(x: Proxy, dim: Any = None) -> Proxy:
    axes = None if dim is None else tuple(a for a in axes_of(x, dim) if x.shape[a] == 1)
    return x if axes == () else proxy_of(items_of(x.tape, x).squeeze(axes))


@operation("view reshape")
def _reshape(x: Proxy, *sizes: Any, shape: Any = None) -> Proxy:
    shape = shape if not sizes else sizes[0] if len(sizes) == 1 else sizes
    if shape is None or isinstance(shape, (torch.dtype, type)):
        raise TypeError(f"{x.tape.name} can view a value in another shape, but not another dtype")
    return proxy_of(items_of(x.tape, x).reshape(shape))


@operation("flatten")
def _flatten(x: Proxy, start_dim: int = 0, end_dim: int = -1) -> Proxy:
    (start,), (end,) = (axes_of(x, dim) or (0,) for dim in (start_dim, end_dim))
    if start > end:
        raise ValueError(f"start_dim is {start_dim} but must not come after end_dim, {end_dim}")
    return proxy_of(items_of(x.tape, x).reshape(*x.shape[:start], -1, *x.shape[end + 1 :]))


@operation("stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Proxy:
    tape = tape_among(tensors)
    if not all(isinstance(x, (Proxy, Tensor)) for x in tensors):
        raise TypeError(f"{tape.name} stacks a number: write q.new_full((), number) for it")
    parts = [proxy_of(items_of(tape, x)) for x in tensors]
    dtype = functools.reduce(torch.promote_types, [part.dtype for part in parts])
    parts = [part.clone() if part.dtype == dtype else part.to(dtype) for part in parts]
    return proxy_of(np.stack([items_of(tape, part) for part in parts], dim))


@operation("unbind")
def _unbind(x: Proxy, dim: int = 0) -> tuple[Proxy, ...]:
    return tuple(map(proxy_of, np.moveaxis(items_of(x.tape, x), dim, 0)))


operation("size")(lambda x, dim=None: x.shape if dim is None else x.shape[dim])
operation("dim")(lambda x: x.ndim)
operation("numel")(lambda x: x.shape.numel())
