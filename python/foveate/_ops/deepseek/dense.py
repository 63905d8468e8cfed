"""`mla_decode`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, check_optional, real
from foveate._machinery.autocast import autocast
from foveate._machinery.buffers import is_writable, refuse_aliases
from foveate._machinery.dispatch import is_observed
from foveate._machinery.operator import Operator
from foveate._ops.deepseek.calls import ALIGNMENT, LATENT_SIZE, floats
from foveate._tune import launch

_Results = tuple[Tensor, Tensor]


class _Call(NamedTuple):
    q: Tensor
    cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    sinks: Tensor | None
    scale: float | None
    causal: bool


def mla_decode(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sm_scale: float | None = None,
    *,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense MLA on a paged cache, which is read in place. It has no derivative.

    Args:
        q: `[B, Sq, H, D]`, with D 576 or 512. Query `i` is at position `seq_lens[b] - Sq + i`.
        cache: `[pages, page_size, G, D]`, in `q`'s dtype. A value is a row's first 512 entries.
            Head `h` uses group `h // (H // G)`, and G is usually 1.
        block_table: int32 `[B, max_pages]`. Unused entries may hold anything.
        seq_lens: int32 `[B]`, the number of keys of each request.
        sm_scale: Defaults to `D ** -0.5`.
        causal: Whether a query sees only the keys up to its position.
        sinks: `[H]`. Adds `exp(sinks[h])` to each row's denominator.

    Returns:
        `out [B, Sq, H, 512]` and fp32 `lse [B, Sq, H]`. Under deterministic algorithms, no bit of a
        request's result depends on the rest of the batch.
    """
    return attend(q, cache, block_table, seq_lens, sm_scale, causal, sinks)


def attend(
    q: Tensor,
    cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    sm_scale: float | None,
    causal: bool,
    sinks: Tensor | None,
    out: Tensor | None = None,
) -> _Results:
    """Callers check the buffer."""
    check_axes(q, "q", "batch", "queries", "heads", "size")
    check_axes(cache, "cache", "pages", "page size", "groups", "size")
    check_axes(block_table, "block_table", "batch", "most pages")
    check_axes(seq_lens, "seq_lens", "batch")
    check_optional(sinks=sinks)
    if torch._C._is_any_autocast_enabled():
        q = autocast(q, "q", cache.dtype)
    scale = None if sm_scale is None else real(sm_scale, "sm_scale")
    call = _Call(q, cache, block_table, seq_lens, sinks, scale, bool(causal))
    if out is None:
        return _attend(call)
    if not is_observed(call, out):
        refuse_aliases(
            {k: t for k, t in call._asdict().items() if isinstance(t, Tensor)}, {"out": out}
        )
        if out.data_ptr() % ALIGNMENT == 0 and out.dtype == q.dtype and is_writable(out):
            torch.autograd.graph.increment_version(out)
            return _attend.run(call, out)
    found, lse = _attend(call)
    return out.copy_(found), lse


class _Attend(Operator[_Call, _Results]):
    schema = (
        "mla_decode(Tensor q, Tensor cache, Tensor block_table, Tensor seq_lens, Tensor? sinks, "
        "float? scale, bool causal) -> (Tensor, Tensor)"
    )
    differentiable = 2
    batched = "q", "block_table", "seq_lens"

    def run(self, call: _Call, out: Tensor | None = None) -> _Results:
        results = self.empty(call, out)
        addresses = [tensor.data_ptr() for tensor in results]
        launch(lambda context: _core.mla_decode(context, call, *addresses), call.q, results)
        return results

    def empty(self, call: _Call, out: Tensor | None = None) -> _Results:
        q, rows = call.q, call.q.shape[:3]
        return q.new_empty((*rows, LATENT_SIZE)) if out is None else out, floats(q, *rows)

    def flops(self, call: _Call) -> int:
        """As if every request filled its row of the table."""
        keys = call.block_table.shape[1] * call.cache.shape[1]
        return 2 * math.prod(call.q.shape[:3]) * keys * (call.q.shape[3] + LATENT_SIZE)

    def refusal(self, call: _Call) -> str:
        return "mla_decode has no derivative: use flex_attention"


_attend = _Attend(_Call)
