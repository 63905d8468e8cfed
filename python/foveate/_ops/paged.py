"""`paged_attention`."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foveate import _core
from foveate._binding.arguments import (
    check_axes,
    check_optional,
    integer,
    number_or_tensor,
    precision_of,
    real,
)
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.record.tape import Tape
from foveate._machinery.autocast import autocast
from foveate._machinery.buffers import check_buffer, is_writable, refuse_aliases
from foveate._machinery.calls import record_functions
from foveate._machinery.dispatch import is_observed
from foveate._machinery.operator import Operator
from foveate._machinery.vmap import CannotFold, Samples
from foveate._ops.flex.call import empty_output
from foveate._tune import launch

_Results = tuple[Tensor, Tensor | None]


class PagedCall(NamedTuple):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    sinks: Tensor | None
    scale: float | None
    cu_seqlens_q: Tensor | None
    max_query_len: int | None
    score: Tape | None
    mask: Tape | None
    with_lse: bool = True
    key_scale: float | None = None
    key_scales: Tensor | None = None
    value_scale: float | None = None
    value_scales: Tensor | None = None
    precision: str | None = None

    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in self._asdict().items() if isinstance(t, Tensor)}


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    *,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    cu_seqlens_q: Tensor | None = None,
    max_query_len: int | None = None,
    out: Tensor | None = None,
    key_scale: float | Tensor | None = None,
    value_scale: float | Tensor | None = None,
    precision: str | None = None,
) -> Any:
    """Attention for serving, on a paged cache that is read in place. It has no derivative.

    Args:
        query: `[B, Hq, L, E]`, or with `cu_seqlens_q`, `[tokens, Hq, E]`. Query `i` of a request's
            `L` is at position `seq_lens[b] - L + i`.
        key_cache: `[pages, page_size, Hkv, E]`, in `query`'s dtype or e4m3. `Hkv` divides `Hq`.
        value_cache: `[pages, page_size, Hkv, Ev]`.
        block_table: int32 `[B, max_pages]`. Unused entries may hold anything.
        seq_lens: int32 `[B]`, the number of keys of each request.
        score_mod: As in `flex_attention`. It sees the request as `b`, and positions.
        mask_mod: The same. Without it, a query sees all of its request's keys.
        scale: Defaults to `E ** -0.5`.
        sinks: `[Hq]`. Adds `exp(sinks[h])` to each row's denominator.
        return_lse: Also return each row's log-sum-exp, shaped like `query` without its last axis.
        cu_seqlens_q: int32 `[B + 1]`: 0, and then where each request's queries end.
        max_query_len: A bound on `L`. A small one saves the launch for long requests.
        out: A contiguous tensor to fill and return.
        key_scale: For an e4m3 cache, what its keys are multiplied by. A number, or an fp32 tensor
            with one entry, or one for each key head.
        value_scale: The same for its values.
        precision: As in `flex_attention`, for the requests in prefill.

    Returns:
        The output, shaped like `query` with `Ev` last, or that and `lse`.
    """
    is_ragged = cu_seqlens_q is not None
    if is_ragged or is_dynamo_compiling() or not _core.are_heads(query, key_cache, value_cache):
        rows = ("tokens", "heads") if is_ragged else ("batch", "heads", "length")
        check_axes(query, "query", *rows, "head size")
        for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
            check_axes(cache, name, "pages", "page size", "heads", "head size")
    check_axes(block_table, "block_table", "batch", "most pages")
    check_axes(seq_lens, "seq_lens", "batch")
    if is_ragged or sinks is not None:
        check_optional(sinks=sinks, cu_seqlens_q=cu_seqlens_q)
    if torch._C._is_any_autocast_enabled():
        query = autocast(query, "query", key_cache.dtype)
    if out is not None:
        check_buffer(out, "out", (*query.shape[:-1], value_cache.shape[3]), query.dtype, query)
    call = PagedCall(
        query, key_cache, value_cache, block_table, seq_lens, sinks,
        None if scale is None else real(scale, "scale"), cu_seqlens_q,
        None if max_query_len is None else integer(max_query_len, "max_query_len"),
        *record_functions(score_mod, mask_mod, query.device), bool(return_lse),
        *number_or_tensor(key_scale, "key_scale"), *number_or_tensor(value_scale, "value_scale"),
        precision_of(precision),
    )  # fmt: skip
    if out is None:
        out, lse = _attend(call)
    elif is_observed(call, out) or not is_writable(out):
        found, lse = _attend(call)
        out.copy_(found)
    else:
        refuse_aliases(call.tensors(), {"out": out})
        torch.autograd.graph.increment_version(out)
        _, lse = _attend.run(call, out)
    return (out, lse) if return_lse else out


def _empty_output(query: Tensor, value_cache: Tensor) -> Tensor:
    if query.dim() == 4:
        return empty_output(query, value_cache)
    return query.new_empty((*query.shape[:2], value_cache.shape[3]))


def _empty_lse(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:-1], dtype=torch.float32)


class _Attend(Operator[PagedCall, _Results]):
    schema = (
        "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
        "Tensor seq_lens, Tensor? sinks, float? scale, Tensor? cu_seqlens_q, "
        "SymInt? max_query_len, str functions, Tensor[] captured, SymInt[] integers, "
        "float? key_scale=None, Tensor? key_scales=None, float? value_scale=None, "
        "Tensor? value_scales=None, str? precision=None) -> (Tensor, Tensor)"
    )
    batched = "query", "block_table", "seq_lens"

    def run(
        self, call: PagedCall, out: Tensor | None = None, step: _core.StepPlans | None = None
    ) -> _Results:
        out = _empty_output(call.query, call.value_cache) if out is None else out
        lse = _empty_lse(call.query) if call.with_lse else None
        rest = call, (out, lse), torch.are_deterministic_algorithms_enabled(), step
        launch(lambda context: _core.attend_paged(context, *rest), out, (out, lse))
        return out, lse

    def empty(self, call: PagedCall) -> _Results:
        return _empty_output(call.query, call.value_cache), _empty_lse(call.query)

    def flops(self, call: PagedCall) -> int:
        """As if every request filled its row of the table."""
        query, values = call.query.shape, call.value_cache.shape
        keys = call.block_table.shape[1] * values[1]
        return 2 * math.prod(query[:-1]) * keys * (query[-1] + values[3])

    def refusal(self, call: PagedCall) -> str:
        return "paged_attention has no derivative: use flex_attention"

    def folded(self, call: PagedCall, samples: Samples) -> Any:
        if call.cu_seqlens_q is not None:  # The query has no batch axis.
            raise CannotFold
        return super().folded(call, samples)


_attend = _Attend(PagedCall)
