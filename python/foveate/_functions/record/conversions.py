"""Casts, copies, and new values made like another.

A function runs where the query is, on single values: no device or memory format changes one.
"""

from typing import Any

import torch
from torch import Tensor

from foveate._functions.record.arithmetic import check_fits
from foveate._functions.record.proxies import (
    Operation,
    Proxy,
    Selection,
    Value,
    broadcasting,
    cast,
    empty_items,
    items_of,
    operation,
    proxy_of,
    tape_among,
)

_cast_each = broadcasting(cast)
_PYTHON_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_TENSOR_TYPES = {
    f"{kind.__module__}.{kind.__name__}": kind.dtype
    for kind in torch._tensor_classes
    if kind.layout == torch.strided
}


def dtype_from(dtype: Any, otherwise: torch.dtype) -> torch.dtype:
    """What a `dtype` argument stands for."""
    if dtype is None:
        return otherwise
    found = _PYTHON_TYPES.get(dtype) if isinstance(dtype, type) else dtype
    if not isinstance(found, torch.dtype):
        raise TypeError(f"dtype is {dtype!r} but must be a real dtype, such as torch.float32")
    return found


def _convert(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype) if isinstance(x, Tensor) else _cast_each(x, dtype)


@operation("to")
def _to(
    x: Any,
    *targets: Any,
    dtype: Any = None,
    device: Any = None,
    tensor: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: Any = None,
) -> Any:
    for target in (*targets, device, tensor):
        if isinstance(target, (torch.dtype, type)):
            dtype = target
        elif target is None or isinstance(target, (torch.device, int)):
            continue
        elif isinstance(target, (Proxy, Tensor)):
            dtype = target.dtype
        else:
            torch.device(target)
    return x.clone() if dtype is None else _convert(x, dtype_from(dtype, torch.bool))


@operation("type")
def _type(x: Proxy, dtype: Any = None, non_blocking: bool = False) -> Any:
    if dtype is None:
        module = "torch" if x.device.type == "cpu" else "torch.cuda"
        return next(
            n for n, d in _TENSOR_TYPES.items() if (n.rpartition(".")[0], d) == (module, x.dtype)
        )
    name = f"{dtype.__module__}.{dtype.__name__}" if isinstance(dtype, type) else dtype
    found = torch.get_default_dtype() if name == "torch.Tensor" else _TENSOR_TYPES.get(name, dtype)
    return _convert(x, dtype_from(found, x.dtype))


operation("type_as")(lambda x, other: _convert(x, other.dtype))


def _cast_to(dtype: torch.dtype) -> Operation:
    return lambda x, *, memory_format=None: _cast_each(x, dtype)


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


_copy_each = broadcasting(lambda x: Value(x.tape, x.index))


@operation("clone")
def _clone(x: Proxy, *, memory_format: Any = None) -> Any:
    return Selection(x.tape, x.tensor, x.indices) if isinstance(x, Selection) else _copy_each(x)


operation("contiguous")(lambda x, memory_format=None: x)
operation("is_floating_point")(lambda x: x.dtype.is_floating_point)


@operation("new_full")
def _new_full(x: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    tape = tape_among((x, fill_value))
    dtype = x.dtype if dtype is None else dtype_from(dtype, torch.bool)
    if isinstance(fill_value, bool):  # As constants, the neutral elements of & and | cost nothing.
        value = Value(tape, tape.constant(fill_value))
    elif isinstance(fill_value, (Proxy, Tensor)):
        value = items_of(tape, fill_value).item().detach()
    else:
        check_fits(fill_value, dtype)
        value = Value(tape, tape.number(fill_value))
    if size == ():
        return cast(value, dtype)
    items = empty_items(size if isinstance(size, (tuple, list)) else (size,))
    items.fill(cast(value, dtype))
    return proxy_of(items)


@operation("full_like")
def _full_like(
    x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None, memory_format: Any = None
) -> Any:
    return _new_full(x, x.shape, fill_value, dtype=dtype)


@operation("new_tensor")
def _new_tensor(x: Any, data: Any, *, dtype: Any = None, device: Any = None) -> Any:
    if isinstance(data, (list, tuple)):
        return torch.stack([_new_tensor(x, item, dtype=dtype) for item in data])
    if isinstance(data, (Proxy, Tensor)):
        return _convert(data.detach(), dtype_from(dtype, x.dtype))
    return _new_full(x, (), data, dtype=dtype)


def _register_filled(word: str, fill_value: bool) -> None:
    @operation(f"new_{word}")
    def new(x: Proxy, *sizes: Any, size: Any = (), dtype: Any = None, device: Any = None) -> Any:
        return _new_full(x, sizes[0] if len(sizes) == 1 else sizes or size, fill_value, dtype=dtype)

    @operation(f"{word}_like")
    def like(x: Proxy, *, dtype: Any = None, device: Any = None, memory_format: Any = None) -> Any:
        return _new_full(x, x.shape, fill_value, dtype=dtype)


_register_filled("ones", True)
_register_filled("zeros", False)
