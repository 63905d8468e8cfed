"""The operators of `selected_attention`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_heads
from foveate._machinery.calls import tensors_in
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._machinery.vmap import Samples
from foveate._ops.deepseek.calls import address_of, check_saved, floats
from foveate._tune import launch


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor | None  # Without it the keys are the values, and so are the local ones.
    local_key: Tensor | None
    local_value: Tensor | None
    indices: Tensor
    offsets: Tensor | None
    sinks: Tensor | None
    block_size: int
    causal: bool
    offset: int | None
    window: int
    tokens_per_key: int
    scale: float | None


KEY_FIELDS = "key", "value", "local_key", "local_value"
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor? value, Tensor? local_key, Tensor? local_value, "
    "Tensor indices, Tensor? offsets, Tensor? sinks, SymInt block_size, bool causal, "
    "SymInt? offset, SymInt window, SymInt tokens_per_key, float? scale"
)
# Of the query, the keys' fields, and each row's share of the sinks'.
_Gradients = tuple[Tensor | None, ...]


def _value_size(call: Call) -> int:
    return (call.key if call.value is None else call.value).shape[3]


def _rows_like(query: Tensor, size: int) -> Tensor:
    """A query's heads lie together, as the kernels write them and a model's projection reads."""
    shape = (*query.shape[:3], size)
    return torch.empty_permuted(shape, (0, 2, 1, 3), dtype=query.dtype, device=query.device)


def _flops(call: Call, key_products: int, value_products: int) -> int:
    """Every entry of the lists and the window counts."""
    sizes = key_products * call.query.shape[3] + value_products * _value_size(call)
    keys = call.indices.shape[3] * call.block_size + call.window
    return 2 * math.prod(call.query.shape[:3]) * keys * sizes


class _Attend(Operator[Call, tuple[Tensor, Tensor]]):
    schema = f"selected_attention({_ARGUMENTS}) -> (Tensor, Tensor)"
    differentiable = saved_results = 2

    def run(self, call: Call) -> tuple[Tensor, Tensor]:
        out, lse = self.empty(call)
        addresses = out.data_ptr(), lse.data_ptr()
        launch(lambda at: _core.selected_attention(at, call, *addresses), call.query, (out, lse))
        return out, lse

    def empty(self, call: Call) -> tuple[Tensor, Tensor]:
        return _rows_like(call.query, _value_size(call)), floats(call.query, *call.query.shape[:3])

    def flops(self, call: Call) -> int:
        return _flops(call, 1, 1)

    def gradients(
        self, call: Call, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        (out, lse), (d_out, d_lse) = results, d_results
        *d_inputs, d_sinks = _differentiate(_BackwardCall(call, out, lse, d_out, d_lse))
        found = dict(zip(("query", *KEY_FIELDS), d_inputs, strict=True))
        if call.sinks is not None and d_sinks is not None:
            found["sinks"] = d_sinks.sum((0, 2)).to(call.sinks.dtype)
        return {name: found[name] for name in found if getattr(call, name) is not None}

    def folded(self, call: Call, samples: Samples) -> Any:
        # The keys and values must keep one batch size.
        apart = any(map(samples.is_mapped, tensors_in(call[1:5])))
        batched = "query", "offsets", *(KEY_FIELDS if apart else ())
        return samples.unfold(self.traced(samples.fold(call, batched, ("indices", *KEY_FIELDS))))


class _BackwardCall(NamedTuple):
    call: Call
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class _Differentiate(BackwardOperator[_BackwardCall, _Gradients]):
    schema = (
        "selected_attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, "
        f"{_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    batched = "query", *KEY_FIELDS, "offsets", "out", "lse", "d_out", "d_lse"
    shared = ("indices",)

    def run(self, call: _BackwardCall) -> _Gradients:
        forward, out, lse, d_out, d_lse = call
        query, rows = forward.query, forward.query.shape[:3]
        check_heads(out=out)
        by_query = rows[0], rows[2], rows[1], _value_size(forward)
        out = check_saved(out.transpose(1, 2), "out, transposed,", by_query, query, query.dtype)
        lse = check_saved(lse, "lse", rows, query, torch.float32)
        if d_lse is not None:
            d_lse = check_saved(d_lse, "lse's gradient", rows, query, torch.float32)
        gradients = self.empty(call)
        given = forward, out.data_ptr(), lse.data_ptr(), d_out, address_of(d_lse)
        addresses = [address_of(tensor) for tensor in gradients]
        launch(
            lambda at: _core.selected_attention_backward(at, *given, addresses), query, gradients
        )
        return gradients

    def empty(self, call: _BackwardCall) -> _Gradients:
        query, sinks = call.call.query, call.call.sinks
        d_keys = [None if t is None else query.new_empty(t.shape) for t in call.call[1:5]]
        d_sinks = None if sinks is None else floats(query, *query.shape[:3])
        return _rows_like(query, query.shape[3]), *d_keys, d_sinks

    def flops(self, call: _BackwardCall) -> int:
        return _flops(call.call, 3, 2)


attend, _differentiate = _Attend(Call), _Differentiate(_BackwardCall)
