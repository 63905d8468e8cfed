"""What a user's function is called with. Each operation on a proxy is written to its tape."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import dtype_code
from foveate._functions.record import randomness
from foveate._functions.record.keywords import in_usual_form, mismatch_of
from foveate._functions.record.tape import Op, Tape

Operation = Callable[..., Any]
Items = np.ndarray[Any, Any]

_OPERATIONS: dict[str, Operation] = {}
_LONGEST_ARRAY = 1024
_GET_ITEM = Tensor.__getitem__


def operation(names: str) -> Callable[[Operation], Operation]:
    """Offers a function as a method, and as `torch.*` functions, under each of these names."""

    def register(function: Operation) -> Operation:
        for name in names.split():
            _OPERATIONS[name] = function if name[:2] == "__" else _with_keywords(name, function)
            setattr(Proxy, name, _OPERATIONS[name])
        return function

    return register


def _with_keywords(name: str, function: Operation) -> Operation:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            kwargs = in_usual_form(kwargs)
            if kwargs.pop("inplace", False):
                return overwrite(args[0], call(*args, **kwargs))
        try:
            return function(*args, **kwargs)
        except TypeError:
            if mismatch := mismatch_of(function, args, kwargs):
                raise TypeError(
                    f"a mask or score function cannot call {name} with these arguments: {mismatch}"
                ) from None
            raise

    return call


class Proxy:
    __slots__ = ("tape",)
    __array_ufunc__ = None  # NumPy's scalars then leave their operators to ours.
    tape: Tape
    requires_grad = False

    @property
    def shape(self) -> torch.Size:
        return torch.Size()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.tape.device

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is _GET_ITEM:
            return _OPERATIONS["__getitem__"](*args)
        return _implementation_of(func)(*args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Any:
        if name in type(self).__slots__:
            raise TypeError(
                f"{self.tape.name} reads a value that it has changed in place under another name: "
                "write x = x + y for x += y"
            )
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a torch.Tensor has no attribute {name!r}")
        raise _unsupported(name)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self.tape.name} branches on a position or a score. Write torch.where(c, a, b) for "
            "`if`; &, | and ~ for `and`, `or` and `not`; (a < x) & (x < b) for a < x < b; and "
            "torch.minimum or torch.maximum for min or max"
        )

    def _as_number(self) -> NoReturn:
        raise TypeError(
            f"{self.tape.name} needs a position or a score as a Python number. Write x.long() or "
            "x.float() for int(x) or float(x), and torch.exp for math.exp. In place of a list, "
            "index a tensor"
        )

    __index__ = __int__ = __float__ = item = tolist = _as_number

    def __iter__(self) -> Iterator["Proxy"]:
        if not self.shape:
            raise TypeError(f"{self.tape.name} iterates over a single value")
        return (_OPERATIONS["__getitem__"](self, i) for i in range(self.shape[0]))


class Value(Proxy):
    """One number for each (b, h, q, kv)."""

    __slots__ = ("index",)

    def __init__(self, tape: Tape, index: int) -> None:
        self.tape = tape
        self.index = index  # Of its instruction.

    @property
    def dtype(self) -> torch.dtype:
        return self.tape.dtype_of(self.index)


class Array(Proxy):
    """Values along short trailing axes. Each is recorded on its own."""

    __slots__ = ("items",)

    def __init__(self, items: Items) -> None:
        if items.size == 0:
            raise ValueError("a mask or score function must not compute on an empty axis")
        self.tape = items.flat[0].tape
        self.items = items

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.items.shape)

    @property
    def dtype(self) -> torch.dtype:
        first: Value = self.items.flat[0]
        return first.dtype


class Selection(Proxy):
    """A captured tensor with some axes indexed. Nothing is read until it is used."""

    __slots__ = ("indices", "tensor")

    def __init__(self, tape: Tape, tensor: Tensor, indices: Sequence[int | None]) -> None:
        self.tape = tape
        self.tensor = tensor
        self.indices = indices  # For each axis, an instruction or None.

    @property
    def shape(self) -> torch.Size:
        sizes = zip(self.tensor.shape, self.indices, strict=True)
        return torch.Size(size for size, index in sizes if index is None)

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def read(self) -> Items:
        shape = [int(size) for size in self.shape]
        if math.prod(shape) > _LONGEST_ARRAY:
            raise ValueError(
                f"{self.tape.name} computes on axes of shape {shape}, which must hold at most "
                f"{_LONGEST_ARRAY} values: index every axis of the captured tensor"
            )
        items = np.empty(shape, object)
        for position in np.ndindex(*shape):
            free = iter(position)
            indices = [self.tape.constant(next(free)) if i is None else i for i in self.indices]
            items[position] = load(self.tape, self.tensor, indices)
        return items


_PLAIN = frozenset((Value, int, float))  # For these, asking whether they are tensors is slow.


def load(tape: Tape, tensor: Tensor, indices: Sequence[int]) -> Value:
    result = tape.tensor(tensor)
    for index in indices:
        result = tape.emit(Op.Subscript, result, index)
    return Value(tape, result)


def cast(value: Value, dtype: torch.dtype) -> Any:
    code = dtype_code(dtype, "the dtype of a cast")
    return Value(value.tape, value.tape.emit(Op.Cast, value.index, code))


def overwrite(target: Any, result: Any) -> Any:
    """`result`, as an in-place operation leaves it. Other names for `target` are then refused."""
    if result.dtype != target.dtype and torch.can_cast(result.dtype, target.dtype):
        result = result.to(target.dtype)
    result = result.clone()
    if isinstance(target, Selection):
        del target.indices
    else:
        for value in {id(item): item for item in items_of(target.tape, target).flat}.values():
            del value.index
    return result


def empty_items(shape: Sequence[int]) -> Items:
    if math.prod(shape) > _core.MAX_OPERATIONS:
        raise ValueError(
            f"a mask or score function computes on axes of shape {list(shape)}, but must have at "
            f"most {_core.MAX_OPERATIONS} operations"
        )
    return np.empty(shape, object)


def tape_among(operands: Sequence[Any]) -> Tape:
    for operand in operands:
        if isinstance(operand, Proxy):
            return operand.tape
    raise TypeError("a mask or score function passes a position or a score where none can go")


def instruction_of(tape: Tape, scalar: Any) -> int:
    if type(scalar) is not Value:
        is_tensor = type(scalar) not in _PLAIN and isinstance(scalar, Tensor)
        return tape.tensor(scalar) if is_tensor else tape.number(scalar)
    if scalar.tape is not tape:
        raise TypeError(f"{tape.name} uses a position or a score that it kept from another call")
    return scalar.index


def items_of(tape: Tape, operand: Any) -> Items:
    """Any operand as an array of values, or of itself if it is no tensor."""
    if isinstance(operand, Tensor):
        operand = Selection(tape, operand, [None] * operand.dim())
    if isinstance(operand, Selection):
        return operand.read()
    if isinstance(operand, Array):
        return operand.items
    items = np.empty((), object)
    items[()] = operand
    return items


def proxy_of(items: Items | Value) -> Proxy:
    if isinstance(items, Value):
        return items
    proxy: Proxy = Array(items) if items.ndim else items.item()
    return proxy


def broadcasting(function: Operation, *, real: bool = False, promotes: bool = True) -> Operation:
    """Extends a function of values and numbers to tensors and arrays.

    A `real` one makes floats of integers before it promotes them.
    """

    @functools.wraps(function)
    def on_anything(*args: Any, **kwargs: Any) -> Any:
        operands = (*args, *kwargs.values()) if kwargs else args
        for operand in operands:
            if type(operand) not in _PLAIN and isinstance(operand, (Proxy, Tensor)):
                break
        else:
            return function(*args, **kwargs)
        tape = tape_among(operands)
        arrays = [items_of(tape, operand) for operand in operands]
        if promotes:
            arrays = _adapted_to_vectors(arrays, real)
        each = np.broadcast(*arrays)
        results = empty_items(each.shape)
        flat = results.reshape(-1)
        for at, scalars in enumerate(each):
            named = dict(zip(kwargs, scalars[len(args) :], strict=True)) if kwargs else kwargs
            flat[at] = function(*scalars[: len(args)], **named)
        return proxy_of(results)

    return on_anything


def _adapted_to_vectors(arrays: list[Items], real: bool) -> list[Items]:
    """As in PyTorch, a single value takes the dtype of vectors of its own category.

    A tensor of one element alone stands for a number, and narrows nothing.
    """
    singles = {
        at: a.item() for at, a in enumerate(arrays) if not a.ndim and type(a.item()) is Value
    }
    if not singles or all(array.size == 1 for array in arrays):
        return arrays
    dtype = functools.reduce(torch.promote_types, [a.flat[0].dtype for a in arrays if a.ndim])
    if real and not dtype.is_floating_point:
        return arrays
    if all(torch.can_cast(single.dtype, dtype) for single in singles.values()):
        for at, single in singles.items():
            if single.dtype not in (dtype, torch.bool):
                arrays[at] = items_of(single.tape, cast(single, dtype))
    return arrays


def _unsupported(name: str) -> TypeError:
    if randomness.is_random(name):
        return randomness.refusal()
    in_place = name.removesuffix("_") in _OPERATIONS
    advice = (
        f"write x = x.{name[:-1]}(...)"
        if in_place
        else "write it with arithmetic, comparisons and torch.where, or compute a tensor "
        "beforehand and index that"
    )
    return TypeError(f"{name} is not supported in a mask or score function: {advice}")


def _implementation_of(func: Any) -> Operation:
    qualified = getattr(getattr(func, "overloadpacket", func), "_qualified_op_name", "aten::")
    # attn-gym's operator for the hardware's tanh, which scores get here anyway.
    if not qualified.startswith("aten::") and qualified != "approx::tanh":
        # A user's custom operator is recorded through its Python body.
        definition = torch._library.custom_ops.OPDEFS.get(qualified)
        if definition is None:
            raise _unsupported(qualified)
        body: Operation = definition._init_fn
        return body
    return _named_like(func)


@functools.lru_cache(maxsize=1024)
def _named_like(func: Any) -> Operation:
    name = func.__name__.partition(".")[0].removeprefix("special_")
    if name == "where" and func is not Tensor.where:
        name = "torch_where"
    if name not in _OPERATIONS:
        raise _unsupported(name)
    return _OPERATIONS[name]
