"""Subscripts, and changes of shape."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from foveate._record.proxies import (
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
    keys = key if isinstance(key, (tuple, list)) else (key,)
    if isinstance(base, Tensor):
        tape = tape_among(keys)
        if len(keys) == base.dim() and all(type(k) is Value for k in keys):
            return load(tape, base, [instruction_of(tape, k) for k in keys])
        base = Selection(tape, base, [None] * base.dim())
    if isinstance(key, list) and not any(isinstance(k, (Proxy, Tensor)) for k in key):
        keys = (key,)
    elif isinstance(base, Selection):
        return _select(base, keys)
    if any(isinstance(k, (Proxy, Tensor)) for k in keys):
        raise TypeError(
            f"{base.tape.name} indexes a computed value by a position, which only a captured "
            "tensor allows: index first, and then compute"
        )
    return proxy_of(items_of(base.tape, base)[tuple(keys)])


def _select(base: Selection, keys: Sequence[Any]) -> Any:
    tape, tensor, indices = base.tape, base.tensor, list(base.indices)
    if any(isinstance(k, (Proxy, Tensor)) and k.ndim > 0 for k in keys):
        return broadcasting(lambda *scalars: _single(_select(base, scalars)))(*keys)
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


def _sizes(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(sizes) == 1 else sizes


@operation("unsqueeze")
def _unsqueeze(x: Proxy, dim: int) -> Proxy:
    return proxy_of(np.expand_dims(items_of(x.tape, x), dim))


@operation("squeeze")
def _squeeze(x: Proxy, dim: int | None = None) -> Proxy:
    if x.ndim == 0 or (dim is not None and x.shape[dim] != 1):
        return x
    return proxy_of(items_of(x.tape, x).squeeze(dim))


@operation("view reshape")
def _reshape(x: Proxy, *shape: Any) -> Proxy:
    return proxy_of(items_of(x.tape, x).reshape(_sizes(shape)))


@operation("stack")
def _stack(tensors: Sequence[Any], dim: int = 0) -> Proxy:
    tape = tape_among(tensors)
    return proxy_of(np.stack([items_of(tape, x) for x in tensors], dim))


@operation("unbind")
def _unbind(x: Proxy, dim: int = 0) -> tuple[Proxy, ...]:
    return tuple(map(proxy_of, np.moveaxis(items_of(x.tape, x), dim, 0)))


operation("flatten")(lambda x: _reshape(x, -1))
operation("size")(lambda x, dim=None: x.shape if dim is None else x.shape[dim])
operation("dim")(lambda x: x.ndim)
operation("numel")(lambda x: x.shape.numel())
