"""Dense causal attention that also pools its weights, in the same kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import masks
from foveate._binding.arguments import check_heads, real, size_of
from foveate._machinery.autocast import autocast
from foveate._machinery.calls import record_functions
from foveate._machinery.operator import Operator
from foveate._ops.flex.call import BackwardCall, Call, attend, empty_output, empty_statistic
from foveate._ops.flex.operators import differentiate, flops_of, gradients_by

_Results = tuple[Tensor, Tensor | None, Tensor]  # The output, lse and the targets.


class _TargetsCall(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    block_size: int
    scale: float | None

    def causal(self) -> Call:
        shifted = masks.shifted(masks.causal, self.key.shape[2] - self.query.shape[2])
        score, mask = record_functions(None, shifted, self.query.device)
        return Call(
            self.query, self.key, self.value, score, mask, scale=self.scale, enable_gqa=True
        )

    def empty_maxima(self) -> Tensor:
        blocks = [(tensor.shape[2] + self.block_size - 1) // self.block_size for tensor in self[:2]]
        return self.query.new_empty((*self.query.shape[:2], *blocks), dtype=torch.float32)


class _Attend(Operator[_TargetsCall, _Results]):
    schema = (
        "attention_with_targets(Tensor query, Tensor key, Tensor value, SymInt block_size, "
        "float? scale) -> (Tensor, Tensor, Tensor)"
    )
    saved_results = 2
    batched, shared = ("query",), ("key", "value")

    def run(self, call: _TargetsCall) -> _Results:
        maxima = call.empty_maxima()
        out, lse, _ = attend(call.causal(), maxima, call.block_size)
        # A row of blocks whose queries see no key stays 0.
        sums = maxima.sum(-1, keepdim=True).clamp_(min=torch.finfo(torch.float32).tiny)
        return out, lse, maxima.div_(sums)

    def empty(self, call: _TargetsCall) -> _Results:
        out = empty_output(call.query, call.value)
        return out, empty_statistic(call.query), call.empty_maxima()

    def flops(self, call: _TargetsCall) -> int:
        return flops_of(*call[:3])

    def gradients(
        self,
        call: _TargetsCall,
        results: Sequence[Tensor],
        d_results: Any,
        trainable: Sequence[int],
    ) -> dict[str, Any]:
        (out, lse), (d_out,) = results, d_results
        return gradients_by(differentiate, BackwardCall(call.causal(), out, lse, d_out, None, []))


_attend = _Attend(_TargetsCall)


def attention_with_targets(
    query: Tensor, key: Tensor, value: Tensor, *, block_size: int = 64, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Dense causal attention, and what a gate should learn from it.

    Args:
        query: `[B, Hq, L, E]`, after the rotary embedding. Its last token is the key's last.
        key: `[B or 1, Hkv, S, E]`, where `Hkv` divides `Hq`.
        value: `[B or 1, Hkv, S, Ev]`.
        block_size: A multiple of 16.
        scale: Defaults to `E ** -0.5`.

    Returns:
        The output, which is differentiable, and fp32 targets `[B, Hq, query blocks, key blocks]`:
        each block's largest weight, with each row then scaled to sum to 1.
    """
    check_heads(query=query, key=key, value=value)
    block_size = size_of(block_size, "block_size", 1)
    scale = None if scale is None else real(scale, "scale")
    inputs = autocast(query, "query"), autocast(key, "key"), autocast(value, "value")
    out, _, targets = _attend(_TargetsCall(*inputs, block_size, scale))
    return out, targets
