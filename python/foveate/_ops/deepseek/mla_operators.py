"""The operators of sparse MLA."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import context_of, readable
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._machinery.vmap import Samples
from foveate._ops.deepseek import calls
from foveate._ops.deepseek.calls import LATENT_SIZE, GatherCall, address_of, floats
from foveate._tune import launch

Results = tuple[Tensor, Tensor, Tensor | None]  # The output, lse and max_scores.
_Gradients = tuple[Tensor, Tensor, Tensor | None]  # The last is each row's share of the sinks'.

_TENSORS = (
    "Tensor q, Tensor kv, Tensor indices, Tensor? offsets, Tensor? topk_length, Tensor? sinks"
)
_BY_QUERY = "q", "indices", "offsets", "topk_length"


def _flops(call: GatherCall, key_products: int, value_products: int) -> int:
    """Every slot counts."""
    sizes = key_products * call.q.shape[3] + value_products * LATENT_SIZE
    slots = sum(t.shape[-1] for t in (call.indices, call.extra_indices) if t is not None)
    return 2 * math.prod(call.q.shape[:3]) * slots * sizes


class _Attend(Operator[GatherCall, Results]):
    schema = (
        f"sparse_mla({_TENSORS}, bool causal, SymInt offset, float? scale, bool paged, "
        "bool max_scores) -> (Tensor, Tensor, Tensor)"
    )
    differentiable = saved_results = 2

    def run(self, call: GatherCall, *buffers: Tensor | None) -> Results:
        """Any buffers are for the output and lse."""
        results = self.empty(call, *buffers)
        addresses = [address_of(tensor) for tensor in results]
        launch(lambda context: _core.sparse_mla(context, call, *addresses), call.q, results)
        return results

    def empty(
        self, call: GatherCall, out: Tensor | None = None, lse: Tensor | None = None
    ) -> Results:
        q, rows = call.q, call.q.shape[:3]
        return (
            q.new_empty((*rows, LATENT_SIZE)) if out is None else out,
            floats(q, *rows) if lse is None else lse,
            floats(q, *rows) if call.max_scores else None,
        )

    def flops(self, call: GatherCall) -> int:
        return _flops(call, 1, 1)

    def refusal(self, call: GatherCall) -> str | None:
        return "sparse_mla_decode has no derivative: use sparse_mla" if call.paged else None

    def gradients(
        self, call: GatherCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        (out, lse), (d_out, d_lse) = results, d_results
        d_q, d_kv, d_sinks = _differentiate(_BackwardCall(call, out, lse, d_out, d_lse))
        if call.sinks is None or d_sinks is None:
            return {"q": d_q, "kv": d_kv}
        return {"q": d_q, "kv": d_kv, "sinks": d_sinks.sum((0, 1)).to(call.sinks.dtype)}

    def folded(self, call: GatherCall, samples: Samples) -> Any:
        batched = _BY_QUERY if call.paged else (*_BY_QUERY, "kv")
        return samples.unfold(self.traced(samples.fold(call, batched)))


class _AttendTwoCaches(_Attend):
    schema = (
        f"sparse_mla_two_caches({_TENSORS}, Tensor extra_cache, Tensor extra_indices, "
        "Tensor? extra_topk_length, bool causal, SymInt offset, float? scale, bool paged, "
        "bool max_scores) -> (Tensor, Tensor, Tensor)"
    )
    batched = *_BY_QUERY, "extra_indices", "extra_topk_length"

    def folded(self, call: GatherCall, samples: Samples) -> Any:
        return Operator.folded(self, call, samples)


class _BackwardCall(NamedTuple):
    call: GatherCall
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class _Differentiate(BackwardOperator[_BackwardCall, _Gradients]):
    schema = (
        f"sparse_mla_backward({_TENSORS}, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
        "bool causal, SymInt offset, float? scale) -> (Tensor, Tensor, Tensor)"
    )
    batched = *_BY_QUERY, "kv", "out", "lse", "d_out", "d_lse"

    def run(self, call: _BackwardCall) -> _Gradients:
        forward, out, lse, d_out, d_lse = call
        q, rows = forward.q, forward.q.shape[:3]
        out = calls.check_saved(out, "out", (*rows, LATENT_SIZE), q, q.dtype)
        lse = calls.check_saved(lse, "lse", rows, q, torch.float32)
        if d_lse is not None:
            d_lse = calls.check_saved(d_lse, "lse's gradient", rows, q, torch.float32)
        gradients = self.empty(call)
        given = forward, out.data_ptr(), lse.data_ptr(), d_out
        rest = [address_of(tensor) for tensor in (d_lse, *gradients)]
        launch(lambda context: _core.sparse_mla_backward(context, *given, *rest), q, gradients)
        return gradients

    def empty(self, call: _BackwardCall) -> _Gradients:
        q, kv, sinks = call.call.q, call.call.kv, call.call.sinks
        d_sinks = None if sinks is None else floats(q, *q.shape[:3])
        return q.new_empty(q.shape), q.new_empty(kv.shape), d_sinks

    def flops(self, call: _BackwardCall) -> int:
        return _flops(call.call, 3, 2)


class QuantizeCall(NamedTuple):
    kv: Tensor


class _Quantize(Operator[QuantizeCall, Tensor]):
    schema = "quantize_mla_cache(Tensor kv) -> Tensor"
    differentiable = 0
    any_leading_axes = True

    def run(self, call: QuantizeCall) -> Tensor:
        kv, cache = readable(call.kv, "kv"), self.empty(call)
        rows = kv.reshape(kv.shape[:-1].numel(), kv.shape[-1])
        _core.quantize_mla_cache(context_of(kv), rows, cache.data_ptr())
        return cache

    def empty(self, call: QuantizeCall) -> Tensor:
        return call.kv.new_empty((*call.kv.shape[:-1], calls.QUANTIZED_BYTES), dtype=torch.uint8)


attend, _differentiate = _Attend(GatherCall), _Differentiate(_BackwardCall)
attend_two_caches = _AttendTwoCaches(GatherCall)
quantize = _Quantize(QuantizeCall)
