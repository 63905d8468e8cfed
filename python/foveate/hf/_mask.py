"""The mask that a model gets: eager attention's to the model, and a function to Foveate."""

import copy
from collections.abc import Callable
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from foveate import masks
from foveate._functions import MaskMod
from foveate._functions.record import record_mask
from foveate._functions.record.keeping import Fixed
from foveate._functions.record.tape import Tape
from foveate._machinery.dispatch import is_traced, may_be_replayed
from foveate._ops.function_mask import counting_writes
from foveate.hf._packing import SharedStarts, check_compression, within_documents

# What the placeholder can answer. `__get__` and `__set__` stand for the properties.
_METADATA = frozenset(
    {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "ndimension", "numel"}
    | {"is_floating_point", "is_complex", "get_device", "is_inference", "is_conj", "is_neg"}
    | {"_is_view", "element_size", "stride", "storage_offset", "untyped_storage", "data_ptr"}
)


class Rule:
    """Which keys each query sees. A mask and its slices share one."""

    def __init__(
        self,
        function: MaskMod,
        shape: tuple[int, int, int],
        q_offset: int | Tensor,
        kv_offset: int,
        unpadded: Tensor | None,
        *,
        dtype: torch.dtype,
        use_vmap: bool,
        is_plain: bool,
        is_local: bool,
        is_chunked: bool,
        is_padded: bool,
    ) -> None:
        self.function = function
        self.shape = shape  # Batch, queries, keys.
        self.q_offset = q_offset
        self.kv_offset = kv_offset
        self.unpadded = unpadded
        self.dtype = dtype
        self.use_vmap = use_vmap
        self.is_plain = is_plain  # Causal, with at most a window or chunks.
        self.is_local = is_local  # With a window or chunks.
        self.is_chunked = is_chunked
        self.is_padded = is_padded  # False if `unpadded` is known to keep every key.
        self.dense: Tensor | None = None
        self.starts = SharedStarts()

    def keeps(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        kv = kv + self.kv_offset
        # Eager attention evaluates a model's own function for the first head alone.
        keep = self.function(b, h * 0 if self.use_vmap else h, q + self.q_offset, kv)
        if self.unpadded is None or not self.is_padded:
            return keep
        return keep & self.unpadded[b if self.unpadded.shape[0] > 1 else 0, kv]

    def causal_offset(self) -> int | None:
        """If the rule is causal and nothing more: the last key that the first query sees."""
        is_causal = cast(object, self.function) is masking_utils.causal_mask_function
        if not is_causal or self.is_padded:
            return None
        if not type(self.q_offset) is type(self.kv_offset) is type(self.shape[2]) is int:
            return None
        return self.q_offset - self.kv_offset

    def may_be_packed_by(self, positions: object) -> TypeGuard[Tensor]:
        """Transformers finds documents only without a cache, and models make one by default."""
        _, length, keys = self.shape
        if length == 1 or length != keys or self.unpadded is not None:
            return False
        return (
            isinstance(positions, Tensor) and positions.dim() == 2 and positions.shape[1] == length
        )

    def build(self, device: torch.device) -> Tensor:
        if self.dense is None:
            if torch.compiler.is_compiling():
                self.dense = self._eager_mask(device)
            else:
                with torch.inference_mode(False):  # So that it counts writes.
                    self.dense = self._eager_mask(device)
        return self.dense

    def _eager_mask(self, device: torch.device) -> Tensor:
        return masking_utils.eager_mask(
            *self.shape, cast(int, self.q_offset), self.kv_offset, self.function, self.unpadded,
            dtype=self.dtype, use_vmap=self.use_vmap, device=device,
        )  # fmt: skip

    def holds(self) -> bool:
        """False once the model may have written to the mask."""
        if self.dense is None:
            return True
        return not torch.compiler.is_compiling() and self.dense._version == 0

    def to(self, device: torch.device) -> "Rule":
        moved = copy.copy(self)
        moved.dense, moved.starts = None, SharedStarts()
        if isinstance(self.q_offset, Tensor):
            moved.q_offset = self.q_offset.to(device)
        if self.unpadded is not None:
            moved.unpadded = self.unpadded.to(device)
        return moved


class Window:
    """The rows and columns of a rule that a mask shows."""

    def __init__(self, rule: Rule, row: int, column: int, rows: int, columns: int) -> None:
        self.rule = rule
        self.row, self.column = row, column
        self.rows, self.columns = rows, columns
        self._snapshot: _Snapshot | None = None

    def function(self, starts: Tensor | None = None) -> MaskMod | None:
        """What it keeps, or None for everything. All layers get the same, and record it once.

        With `starts`, which nothing may write to, it keeps those documents apart.
        """
        if torch.compiler.is_compiling():
            return self._within(starts)
        if self._snapshot is None or self._snapshot.starts is not starts:
            if starts is None and (offset := self.rule.causal_offset()) is not None:
                offset += self.row - self.column
                if offset >= self.columns - 1:  # As in a step of decoding.
                    return None
                if offset == 0:
                    return masks.causal  # It is recorded already.
            self._snapshot = _Snapshot(self._within(starts), self.rule, starts)
        return self._snapshot

    def _within(self, starts: Tensor | None) -> MaskMod:
        rule = self.rule
        if starts is None:
            return _placed(rule.keeps, self)
        # Chunks count from a document's start. Other functions may index tensors by the token.
        restart = rule.is_chunked and rule.is_plain and rule.unpadded is None
        return _placed(within_documents(rule.keeps, starts, restart=restart), self)


def _placed(function: MaskMod, window: Window) -> MaskMod:
    """A function of the rule's positions, as one of the window's."""
    row, column = window.row, window.column
    if row == 0 and column == 0:
        return function
    return lambda b, h, q, kv: function(b, h, q + row, kv + column)


class _Snapshot(Fixed):
    """Eager attention evaluates a rule once, so later changes to what it reads would not count."""

    _owns_tensors = True

    def __init__(self, function: MaskMod, rule: Rule, starts: Tensor | None) -> None:
        self.function, self.rule, self.starts = function, rule, starts

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return self.function(b, h, q, kv)

    def _tensors(self, tape: Tape) -> list[Tensor] | None:
        """Copies what Transformers' own functions read. A model's own might read far more."""
        own = {id(self.rule.q_offset), id(self.rule.unpadded), id(self.starts)}
        if not own.issuperset(map(id, tape.tensors)):
            if self.rule.use_vmap or is_traced(tape.tensors) or may_be_replayed(tape.tensors[0]):
                return None
            with counting_writes():  # So that autograd may save them in a later pass.
                tape.tensors = [t if id(t) in own else t.detach().clone() for t in tape.tensors]
        return tape.tensors


class LazyMask(Tensor):
    """Eager attention's additive `[B, 1, L, S]` mask, built only if a model computes on it.

    It must be a tensor: models take a BlockMask for FlexAttention's, and some then leave it out.
    """

    window: Window

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__name__
        if name in _METADATA:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if args and isinstance(args[0], LazyMask) and args[0].window.rule.holds():
            lazy = _still_lazy(args[0], name, args[1:], kwargs)
            if lazy is not None:
                return lazy
        return func(*_built(args), **{key: _built(value) for key, value in kwargs.items()})

    # The properties that hold values.
    data = property(lambda self: build(self).data)
    real = property(lambda self: build(self).real)
    T = property(lambda self: build(self).T)
    mT = property(lambda self: build(self).mT)
    mH = property(lambda self: build(self).mH)


class _TracedMask(LazyMask):
    """For `torch.export`, whose fake tensors cannot change class. Dynamo cannot take this one."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_built(args), **(kwargs or {}))


def _lazy(window: Window, device: torch.device | str) -> LazyMask:
    # NaN, so that code which gets past `__torch_function__` cannot go unnoticed.
    placeholder = torch.full((), torch.nan, dtype=window.rule.dtype, device=device)
    shape = (window.rule.shape[0], 1, window.rows, window.columns)
    if type(placeholder) is Tensor or torch.compiler.is_dynamo_compiling():
        mask = placeholder.expand(shape).as_subclass(LazyMask)
    else:
        mask = Tensor._make_wrapper_subclass(
            _TracedMask, shape, dtype=placeholder.dtype, device=placeholder.device
        )
    mask.window = window
    return mask


def build(mask: LazyMask) -> Tensor:
    window = mask.window
    rows = slice(window.row, window.row + window.rows)
    columns = slice(window.column, window.column + window.columns)
    return window.rule.build(mask.device)[:, :, rows, columns]


def _built(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return build(value)
    if type(value) in (tuple, list):
        return type(value)([_built(item) for item in value])
    return value


def _still_lazy(
    mask: LazyMask, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> LazyMask | None:
    """The result of an operation that needs no values, such as `generate` and Accelerate apply."""
    if name in ("contiguous", "detach"):
        return mask
    if name == "__getitem__":
        return _sliced(mask, args[0])
    if name == "to":
        target = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
        moved = target.to(*_built(args), **kwargs)
        if moved.dtype == mask.dtype and not kwargs.get("copy"):
            return mask if moved.device == mask.device else _moved(mask, moved.device)
    return None


def _sliced(mask: LazyMask, index: Any) -> LazyMask | None:
    whole, window = slice(None), mask.window
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[0] is Ellipsis:
        parts = [whole] * (5 - len(parts)) + parts[1:]
    parts += [whole] * (4 - len(parts))
    if len(parts) != 4 or not all(isinstance(part, slice) and part.step is None for part in parts):
        return None
    if any(part.start is not None or part.stop is not None for part in parts[:2]):
        return None
    row, rows = _span(parts[2], window.rows)
    column, columns = _span(parts[3], window.columns)
    return _lazy(
        Window(window.rule, window.row + row, window.column + column, rows, columns), mask.device
    )


def _span(part: slice, size: int) -> tuple[int, int]:
    """A slice's start and length. `slice.indices` would fix the sizes of a compiled model."""

    def place(index: Any, default: int) -> int:
        if index is None:
            return default
        index = int(index) if isinstance(index, Tensor) else index
        placed: int = max(index + size, 0) if index < 0 else min(index, size)
        return placed

    start = place(part.start, 0)
    return start, max(place(part.stop, size) - start, 0)


def _moved(mask: LazyMask, device: torch.device) -> LazyMask | None:
    window = mask.window
    if torch.compiler.is_compiling() or record_mask(window.rule.function, mask.device).tensors:
        return None  # The tensors in a closure cannot be moved.
    moved = Window(window.rule.to(device), window.row, window.column, window.rows, window.columns)
    return _lazy(moved, device)


def _is_padded(unpadded: Tensor | None, is_decoding: bool) -> bool:
    """Decoding is bound by the host. One wait for the device spares each layer a plan."""
    if unpadded is None:
        return False
    return not is_decoding or is_tracing(unpadded) or is_traced([unpadded]) or not unpadded.all()


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskMod = masks.causal,
    attention_mask: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: Any = None,
    **_: Any,
) -> LazyMask | None:
    """Takes the arguments of Transformers' `eager_mask`, and stands for its result."""
    sees_all = local_size is None or kv_length < local_size
    if allow_is_bidirectional_skip and attention_mask is None and sees_all:
        return None
    if attention_mask is None and q_length == kv_length > 1 and not use_vmap:
        check_compression(config, mask_function, batch_size, q_length, device)
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # A static cache advances it in place, before the layers run.
    unpadded = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_padded = _is_padded(unpadded, allow_is_causal_skip and q_length == 1)
    rule = Rule(
        mask_function,
        (batch_size, q_length, kv_length),
        q_offset,
        kv_offset,
        None if unpadded is None else unpadded.to(torch.bool, copy=is_padded),
        dtype=dtype,
        use_vmap=use_vmap,
        is_plain=allow_is_causal_skip,
        is_local=local_size is not None,
        is_chunked=local_size is not None
        and local_size == getattr(config, "attention_chunk_size", None),
        is_padded=is_padded,
    )
    return _lazy(Window(rule, 0, 0, q_length, kv_length), device)
