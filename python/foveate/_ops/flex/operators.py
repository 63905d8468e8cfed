"""The operators of `flex_attention`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from foveate._core import in_forward_mode
from foveate._machinery.autograd import SECOND_DERIVATIVE
from foveate._machinery.calls import replaced
from foveate._machinery.operator import BackwardOperator, Operator
from foveate._machinery.tangents import dual_of
from foveate._machinery.vmap import CannotFold, Samples
from foveate._ops.flex import call as passes
from foveate._ops.flex.call import BackwardCall, Call, Gradients, Results
from foveate._ops.flex.dual import DualCall, DualResults, attend_dual, empty_results, unpacked
from foveate._ops.flex.mask_bits import with_bits

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, str functions, Tensor[] captured, SymInt[] integers, "
    "Tensor? sinks, Tensor[] block_lists, SymInt[] block_size, float? scale, bool enable_gqa, "
    "str config, float dropout_p, Tensor? seed"
)
_PRECISION = "str? precision=None"


def flops_of(query: Tensor, key: Tensor, value: Tensor, products: tuple[int, int] = (1, 1)) -> int:
    """Of so many products along each head size. Masked pairs count, as in PyTorch's attention."""
    sizes = products[0] * query.shape[3] + products[1] * value.shape[3]
    return 2 * math.prod(query.shape[:3]) * key.shape[2] * sizes


def gradients_by(
    differentiate: Callable[[BackwardCall], Gradients], backward: BackwardCall
) -> dict[str, Any]:
    """By field, from a backward operator's results."""
    call = backward.call
    if call.key.shape[0] != call.value.shape[0]:  # Autograd sums over what was expanded.
        batches = call.value.shape[0] if call.key.shape[0] == 1 else call.key.shape[0]
        key, value = (tensor.expand(batches, -1, -1, -1) for tensor in call[1:3])
        backward = backward._replace(call=call._replace(key=key, value=value))
    d_query, d_key, d_value, d_sinks, flat = differentiate(backward)
    d_captured, start = [], 0
    for tensor in _trained(backward):
        assert flat is not None
        d_captured.append(flat.narrow(0, start, tensor.numel()).view(tensor.shape).to(tensor.dtype))
        start += tensor.numel()
    return {
        "query": d_query,
        "key": d_key,
        "value": d_value,
        "sinks": None
        if call.sinks is None or d_sinks is None
        else d_sinks.sum((0, 2)).to(call.sinks.dtype),
        "score": d_captured,
    }


def _trained(backward: BackwardCall) -> list[Tensor]:
    score = backward.call.score
    return [] if score is None else [score.tensors[slot] for slot in backward.trainable]


class _Attend(Operator[Call, Results]):
    schema = (
        f"flex_attention({_ARGUMENTS}, bool max_scores, {_PRECISION}) -> (Tensor, Tensor, Tensor)"
    )
    differentiable = saved_results = 2
    batched, shared = ("query",), ("key", "value", "block_lists")

    run = staticmethod(passes.attend)

    def empty(self, call: Call) -> Results:
        lse = passes.empty_statistic(call.query)
        max_scores = torch.empty_like(lse) if call.max_scores else None
        return passes.empty_output(call.query, call.value), lse, max_scores

    def flops(self, call: Call) -> int:
        return flops_of(*call[:3])

    def for_training(self, call: Call) -> Call:
        return call._replace(mask=with_bits(call), with_lse=True)

    def gradients(
        self, call: Call, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        (out, lse), (d_out, d_lse) = results, d_results
        return gradients_by(differentiate, BackwardCall(call, out, lse, d_out, d_lse, trainable))

    def with_tangents(self, call: Call) -> Results:
        out, lse, out_tangent, lse_tangent, max_scores = _attend_dual.traced(unpacked(call))
        return dual_of(out, out_tangent), dual_of(lse, lse_tangent), max_scores

    def folded(self, call: Call, samples: Samples) -> Any:
        if call.seed is not None:  # What is dropped depends on the place in the batch.
            raise CannotFold
        return super().folded(call, samples)

    def traced(self, call: Call) -> Results:
        if not hasattr(call.query, "placements"):
            return super().traced(call)
        from foveate._ops.flex.dtensor import attend_sharded  # PyTorch takes long to import it.

        return attend_sharded(call, self)


class _Differentiate(BackwardOperator[BackwardCall, Gradients]):
    schema = (
        "flex_attention_backward(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, "
        f"int[] trainable, {_ARGUMENTS}, {_PRECISION}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    batched, shared = ("query", "key", "value", "out", "lse", "d_out", "d_lse"), ("block_lists",)

    def run(self, call: BackwardCall) -> Gradients:
        return passes.differentiate(call)

    def empty(self, call: BackwardCall) -> Gradients:
        return passes.empty_gradients(call)

    def flops(self, call: BackwardCall) -> int:
        """The scores once more, and four products for the gradients."""
        return flops_of(*call.call[:3], (3, 2))

    def folded(self, call: BackwardCall, samples: Samples) -> Any:
        if call.call.seed is not None:
            raise CannotFold
        # Each sample gets its own gradient, also of a tensor that they share.
        common = {id(tensor) for tensor in _trained(call) if not samples.is_mapped(tensor)}
        score = replaced(
            call.call.score, lambda t: samples.mapped(t, None) if id(t) in common else t
        )
        call = samples.fold(
            call._replace(call=call.call._replace(score=score)), self.batched, self.shared
        )
        *by_batch, flat = self.traced(call)
        sizes = [math.prod(tensor.shape[1:]) for tensor in _trained(call)]
        assert flat is not None  # An operator's results are tensors.
        parts = flat.split([samples.count * size for size in sizes] or [0])
        rows = [part.view(samples.count, n) for part, n in zip(parts, sizes or [0], strict=True)]
        return *samples.unfold(by_batch), torch.cat(rows, 1)


class _AttendDual(Operator[DualCall, DualResults]):
    schema = (
        "flex_attention_jvp(Tensor query_tangent, Tensor key_tangent, Tensor value_tangent, "
        "Tensor? sinks_tangent, int[] varied, Tensor? captured_tangents, "
        f"{_ARGUMENTS}, bool max_scores) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    differentiable, saved_results = 4, 2  # A gradient that reaches a tangent must raise.
    batched = ("query", "key", "value", "query_tangent", "key_tangent", "value_tangent")
    shared = ("block_lists",)

    def run(self, call: DualCall) -> DualResults:
        return attend_dual(call)

    def empty(self, call: DualCall) -> DualResults:
        return empty_results(call)

    def flops(self, call: DualCall) -> int:
        return flops_of(*call.call[:3], (3, 3))

    def gradients(
        self, call: DualCall, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        if any(gradient is not None for gradient in d_results[2:]):
            raise NotImplementedError(f"{SECOND_DERIVATIVE}: detach the tangent")
        if in_forward_mode():  # The gradients would need tangents too.
            raise NotImplementedError(
                f"{SECOND_DERIVATIVE}: leave forward mode before the backward pass"
            )
        return attend.gradients(call.call, results, d_results[:2], trainable)

    def folded(self, call: DualCall, samples: Samples) -> Any:
        if call.call.seed is not None or call.varied:
            raise CannotFold
        return super().folded(call, samples)


attend, differentiate = _Attend(Call), _Differentiate(BackwardCall)
_attend_dual = _AttendDual(DualCall)
