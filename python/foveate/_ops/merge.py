"""Joins attention's results over separate keys."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import check_tensor, context_of, describe, readable
from foveate._machinery.operator import Operator


class _Call(NamedTuple):
    outs: Tensor
    lses: Tensor


class _Merge(Operator[_Call, tuple[Tensor, Tensor]]):
    schema = "merge_states(Tensor outs, Tensor lses) -> (Tensor, Tensor)"
    differentiable, saved_results = 2, 1

    def run(self, call: _Call) -> tuple[Tensor, Tensor]:
        out, lse = self.empty(call)
        sizes = len(call.lses), lse.numel()
        outs = readable(call.outs, "outs").contiguous().view(*sizes, out.shape[-1])
        lses = readable(call.lses, "lses").contiguous().view(sizes)
        parts = describe(outs, "outs"), describe(lses, "lses")
        _core.merge_states(context_of(out), *parts, out.data_ptr(), lse.data_ptr())
        return out, lse

    def empty(self, call: _Call) -> tuple[Tensor, Tensor]:
        return call.outs.new_empty(call.outs.shape[1:]), call.lses.new_empty(call.lses.shape[1:])

    def gradients(
        self, call: _Call, results: Sequence[Tensor], d_results: Any, trainable: Sequence[int]
    ) -> dict[str, Any]:
        """From the parts alone, since the results are rounded."""
        (outs, lses), (d_out, d_lse) = call, d_results
        counts = lses != -torch.inf
        shares = lses.where(counts.any(0), 0).softmax(0) * counts
        pulls = (outs.where(counts[..., None], 0).float() * d_out).sum(-1)
        pulls = pulls - (shares * pulls).sum(0)
        return {
            "outs": (shares[..., None] * d_out).to(outs.dtype),
            "lses": shares * (pulls if d_lse is None else pulls + d_lse),
        }


_merge = _Merge(_Call)


def merge_states(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The output and lse over all keys, from `outs [n, ..., Ev]` and fp32 `lses [n, ...]`.

    A part whose lse is -inf counts for nothing, whatever its output holds.
    """
    check_tensor(outs, "outs")
    check_tensor(lses, "lses")
    if outs.dim() < 2:
        raise ValueError(f"outs has shape {list(outs.shape)} but must be [parts, ..., size]")
    if lses.shape != outs.shape[:-1]:
        raise ValueError(
            f"lses has shape {list(lses.shape)} but must have shape {list(outs.shape[:-1])}"
        )
    return _merge(_Call(outs, lses))
