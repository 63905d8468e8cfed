"""Casts, copies, and new values made like another."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveate._record.arithmetic import cast
from foveate._record.proxies import (
    Operation,
    Proxy,
    Value,
    broadcasting,
    instruction_of,
    operation,
    proxy_of,
)

_cast_each = broadcasting(cast)


@operation("to type type_as")
def _to(x: Any, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """Devices are ignored: a function runs where the query is."""
    for target in targets:
        if isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, (Proxy, Tensor)):
            dtype = target.dtype
    if dtype is None:
        return x
    return x.to(dtype) if isinstance(x, Tensor) else _cast_each(x, dtype)


def _cast_to(dtype: torch.dtype) -> Operation:
    return lambda x: _cast_each(x, dtype)


for _name, _dtype in {
    "bool": torch.bool,
    "byte": torch.uint8,
    "char": torch.int8,
    "short": torch.int16,
    "int": torch.int32,
    "long": torch.int64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "float": torch.float32,
    "double": torch.float64,
}.items():
    operation(_name)(_cast_to(_dtype))


@operation("clone contiguous")
def _same(x: Proxy, **_: Any) -> Proxy:
    return x


@operation("is_floating_point")
def _is_floating_point(x: Proxy) -> bool:
    return bool(x.dtype.is_floating_point)


@operation("new_full")
def _new_full(x: Proxy, size: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Proxy:
    tape = x.tape
    # As constants, the neutral elements of & and | cost nothing.
    fixed = isinstance(fill_value, bool)
    index = tape.constant(fill_value) if fixed else instruction_of(tape, fill_value)
    items = np.empty(size, object)
    items.fill(cast(Value(tape, index), dtype or x.dtype))
    return proxy_of(items)


@operation("full_like")
def _full_like(x: Proxy, fill_value: Any, **options: Any) -> Any:
    return _new_full(x, x.shape, fill_value, **options)


@operation("new_tensor")
def _new_tensor(x: Proxy, data: Any, *, dtype: Any = None, **_: Any) -> Any:
    if isinstance(data, (list, tuple)):
        return torch.stack([_new_tensor(x, item, dtype=dtype) for item in data])
    return _new_full(x, (), data, dtype=dtype)


operation("new_ones")(lambda x, size, **options: _new_full(x, size, True, **options))
operation("new_zeros")(lambda x, size, **options: _new_full(x, size, False, **options))
operation("ones_like")(lambda x, **options: _full_like(x, True, **options))
operation("zeros_like")(lambda x, **options: _full_like(x, False, **options))
