"""`paged_attention`."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, check_optional, integer, real
from foveate._binding.tensors import Fields, describe, describe_optional, describe_own
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.record import record_mask, record_score
from foveate._functions.record.tape import Tape
from foveate._functions.serialize import pack, unpack
from foveate._machinery.autocast import autocast
from foveate._machinery.autograd import refuse_derivative, save_forms
from foveate._machinery.buffers import check_buffer, is_writable, refuse_aliases
from foveate._machinery.dispatch import check_devices, count_flops, is_observed, refuse_tangents
from foveate._ops.flex.call import empty_output
from foveate._tune import launch


class Inputs(NamedTuple):
    query: Tensor
    key_cache: Tensor
    value_cache: Tensor
    block_table: Tensor
    seq_lens: Tensor
    sinks: Tensor | None
    scale: float | None
    cu_seqlens_q: Tensor | None
    max_query_len: int | None

    def tensors(self) -> dict[str, Tensor]:
        return {name: t for name, t in self._asdict().items() if isinstance(t, Tensor)}

    def describe(self, score: Tape | None, mask: Tape | None) -> Fields:
        return (
            *map(describe, self[:5], self._fields),
            score and score.describe(),
            mask and mask.describe(),
            describe_optional(self.sinks, "sinks"),
            self.scale,
            describe_optional(self.cu_seqlens_q, "cu_seqlens_q"),
            self.max_query_len,
            torch.are_deterministic_algorithms_enabled(),
        )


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
) -> Any:
    """Attention for serving, on a paged cache that is read in place. It has no derivative.

    Args:
        query: `[B, Hq, L, E]`, or with `cu_seqlens_q`, `[tokens, Hq, E]`. Query `i` of a request's
            `L` is at position `seq_lens[b] - L + i`.
        key_cache: `[pages, page_size, Hkv, E]`, where `Hkv` divides `Hq`.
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

    Returns:
        The output, shaped like `query` with `Ev` last, or that and `lse`.
    """
    rows = ("batch", "heads", "length") if cu_seqlens_q is None else ("tokens", "heads")
    check_axes(query, "query", *rows, "head size")
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        check_axes(cache, name, "pages", "page size", "heads", "head size")
    check_axes(block_table, "block_table", "batch", "most pages")
    check_axes(seq_lens, "seq_lens", "batch")
    check_optional(sinks=sinks, cu_seqlens_q=cu_seqlens_q)
    if torch._C._is_any_autocast_enabled():
        query = autocast(query, "query", key_cache.dtype)
    check_buffer(out, "out", (*query.shape[:-1], value_cache.shape[3]), query.dtype, query)
    inputs = (
        query, key_cache, value_cache, block_table, seq_lens, sinks,
        None if scale is None else real(scale, "scale"), cu_seqlens_q,
        None if max_query_len is None else integer(max_query_len, "max_query_len"),
    )  # fmt: skip
    if torch.compiler.is_dynamo_compiling():
        from foveate._machinery.dynamo import trace

        found, lse = trace("paged", query.device, score_mod, mask_mod, inputs)
    else:
        found, lse = record_and_attend_paged(score_mod, mask_mod, inputs, out, bool(return_lse))
    out = found if out is None or out is found else out.copy_(found)
    return (out, lse) if return_lse else out


def record_and_attend_paged(
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
    arguments: Sequence[Any],
    out: Tensor | None = None,
    with_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """It fills `out` only if nobody watches the call."""
    inputs = Inputs(*arguments)
    score = None if score_mod is None else record_score(score_mod, inputs.query.device)
    mask = None if mask_mod is None else record_mask(mask_mod, inputs.query.device)
    captured = [v for tape in (score, mask) if tape for v in (*tape.tensors, *tape.numbers)]
    if is_observed([*inputs, out, *captured]) or not is_writable(out):
        results: tuple[Tensor, Tensor] = _operator(*inputs, *pack([score, mask]))
        return results
    if out is not None:
        refuse_aliases(inputs.tensors(), {"out": out})
        torch.autograd.graph.increment_version(out)
    return _attend(inputs, score, mask, out, with_lse)


def _empty_output(query: Tensor, value_cache: Tensor) -> Tensor:
    if query.dim() == 4:
        return empty_output(query, value_cache)
    return query.new_empty((*query.shape[:2], value_cache.shape[3]))


def _empty_lse(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:-1], dtype=torch.float32)


def _attend(
    inputs: Inputs, score: Tape | None, mask: Tape | None, out: Tensor | None, with_lse: bool
) -> tuple[Tensor, Tensor | None]:
    arguments = inputs.describe(score, mask)
    out = _empty_output(inputs.query, inputs.value_cache) if out is None else out
    lse = _empty_lse(inputs.query) if with_lse else None
    results = describe_own(out, "out"), 0 if lse is None else lse.data_ptr()
    launch(lambda context: _core.attend_paged(context, arguments, *results), out, (out, lse))
    return out, lse


@torch.library.custom_op(
    "foveate::paged_attention",
    mutates_args=(),
    schema="(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_table, "
    "Tensor seq_lens, Tensor? sinks, float? scale, Tensor? cu_seqlens_q, SymInt? max_query_len, "
    "str functions, Tensor[] captured, SymInt[] integers) -> (Tensor, Tensor)",
)
def _operator(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    *inputs, functions, captured, integers = arguments
    score, mask = (
        unpack(name, functions, captured, integers, inputs[0].device)
        for name in ("score_mod", "mask_mod")
    )
    return _attend(Inputs(*inputs), score, mask, None, True)


@_operator.register_fake
def _(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    check_devices(query, key_cache, value_cache, *rest)
    return _empty_output(query, value_cache), _empty_lse(query)


def _flops(query: torch.Size, _: Any, values: torch.Size, table: torch.Size, *_rest: Any) -> int:
    """As if every request filled its row of the table."""
    return 2 * math.prod(query[:-1]) * table[1] * values[1] * (query[-1] + values[3])


_operator.register_autograd(
    partial(refuse_derivative, "paged_attention has no derivative: use flex_attention"),
    setup_context=save_forms,
)
refuse_tangents(_operator)
count_flops(_operator, _flops)
