"""`varlen_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from foveate import masks
from foveate._binding.arguments import check_axes, check_device, size_of
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.ready import check_function
from foveate._machinery.autocast import copyable
from foveate._machinery.dispatch import is_observed, is_transformed
from foveate._machinery.requirements import unless_faulty
from foveate._ops.flex.attention import flex_attention
from foveate._ops.varlen.packing import Packing, tokens_of
from foveate._ops.varlen.padding import cleared, cleared_input, with_cleared_gradient


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    *,
    causal: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
) -> Any:
    """Attention within each of some sequences that lie end to end. The host never reads their ends.

    Args:
        query: `[tokens, Hq, E]`.
        key: `[keys, Hkv, E]`, where `Hkv` divides `Hq`.
        value: `[keys, Hkv, Ev]`.
        cu_seqlens_q: int32 `[B + 1]`: 0, and then where each sequence's queries end. Later rows are
            padding, which may hold anything.
        cu_seqlens_k: The same for the keys. Defaults to `cu_seqlens_q`.
        causal: Hide later keys. A sequence's last query is aligned with its last key.
        score_mod: As in `flex_attention`. It sees the sequence as `b`, and positions in it, so
            query `i` of `L`, with `S` keys, is at `S - L + i`.
        mask_mod: The same. It narrows `causal` further.
        scale: Defaults to `E ** -0.5`.
        sinks: `[Hq]`. Adds `exp(sinks[h])` to each row's denominator.
        dropout_p: The probability of dropping a weight, seeded from PyTorch's generator.
        return_lse: Also return each row's log-sum-exp, `[tokens, Hq]`.

    Returns:
        `[tokens, Hq, Ev]`, or that and `lse`. Padding and rows without a key give 0 and `lse` -inf.
    """
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None:
            check_function(function, name)

    def attend(packing: Packing) -> Any:
        return attend_packed(
            query, key, value, packing, masks.causal if causal else None,
            None if score_mod is None else packing.score(score_mod), mask_mod,
            scale=scale, sinks=sinks, dropout_p=dropout_p, return_lse=return_lse,
        )  # fmt: skip

    return with_packing(attend, query, key, value, cu_seqlens_q, cu_seqlens_k)


def check_starts(starts: Tensor, name: str, like: Tensor) -> None:
    check_axes(starts, name, "batch + 1")
    if starts.dtype != torch.int32:
        raise TypeError(f"{name} is {starts.dtype} but must be torch.int32")
    check_device(starts, name, like)
    if starts.shape[0] == 0:
        raise ValueError(f"{name} is empty but must start with 0")
    copyable(starts, name)


def check_rows(query: Tensor, key: Tensor, value: Tensor) -> None:
    """What must hold before they are copied. `flex_attention` checks the rest."""
    for name, rows in (("query", query), ("key", key), ("value", value)):
        check_axes(rows, name, "tokens", "heads", "head size")
        check_device(rows, name, query)
        if not rows.is_floating_point():
            raise TypeError(f"{name} is {rows.dtype} but must be a float, such as torch.bfloat16")
        size_of(rows.shape[0], f"{name}'s length", 0)
        copyable(rows, name)
    if value.shape[0] != key.shape[0]:
        raise ValueError(
            f"value has shape {list(value.shape)} but must have key's {key.shape[0]} tokens"
        )


def with_packing(
    attend: Callable[[Packing], Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
) -> Any:
    """Checks the tensors, and gives `attend` their packing."""
    check_rows(query, key, value)
    check_starts(cu_seqlens_q, "cu_seqlens_q", query)
    is_shared = cu_seqlens_k is None or cu_seqlens_k is cu_seqlens_q
    sides, names = [(cu_seqlens_q, query.shape[0])], "cu_seqlens_q"
    if cu_seqlens_k is not None and not is_shared:
        check_starts(cu_seqlens_k, "cu_seqlens_k", query)
        if cu_seqlens_k.shape[0] != cu_seqlens_q.shape[0]:
            raise ValueError(
                f"cu_seqlens_k has shape {list(cu_seqlens_k.shape)} "
                f"but must have that of cu_seqlens_q, {list(cu_seqlens_q.shape)}"
            )
        sides.append((cu_seqlens_k, key.shape[0]))
        names = "cu_seqlens_q and cu_seqlens_k"
    elif key.shape[0] != query.shape[0]:
        sides.append((cu_seqlens_q, key.shape[0]))
    longest = max(query.shape[0], key.shape[0])
    positions = torch.arange(longest + 1, dtype=torch.int32, device=query.device)
    zero = positions[:1]
    falls = []
    for starts, tokens in sides:
        edges = torch.cat((zero, starts[:1], zero, starts[1:], positions[tokens : tokens + 1]))
        falls.append(edges[:-1] > edges[1:])

    def packed(starts: Tensor) -> Any:
        queries = tokens_of(starts, positions[: query.shape[0]])
        keys = queries if len(sides) == 1 else tokens_of(sides[1][0], positions[: key.shape[0]])
        return attend(Packing(queries, keys))

    message = f"{names} must start at 0, never fall, and not pass the number of tokens"
    faults = falls[0] if len(falls) == 1 else falls[0] | falls[1]
    return unless_faulty(packed, cu_seqlens_q, faults, message)


def attend_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    packing: Packing,
    band: MaskMod | None,
    score: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    *,
    attend: Callable[..., Any] = flex_attention,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`score` comes from `packing`, and the two masks are as `Packing.mask` takes them."""
    if packing.queries.starts.shape[0] == 1:  # There is no sequence for a function to see.
        band = score = mask_mod = None
    # Under vmap, each sample may have ends of its own, and the kernels know only one.
    copies = packing.has_gaps() or is_transformed()
    may_capture = score is not None or options.get("sinks") is not None
    copies_all = (
        copies
        and (torch.is_grad_enabled() or torch.compiler.is_exporting())
        and (may_capture or is_observed(query, key, value))
    )
    if copies_all:
        real_queries, real_keys = packing.queries.real(), packing.keys.real()
        query = cleared_input(query, real_queries)
        key, value = cleared_input(key, real_keys), cleared_input(value, real_keys)
    elif copies:  # Queries and keys then reach only masked scores.
        value = cleared(value, packing.keys.real())
    results = attend(
        *[rows.transpose(0, 1).unsqueeze(0) for rows in (query, key, value)], score,
        enable_gqa=True, return_lse=return_lse, mask_mod=packing.mask(band, mask_mod), **options,
    )  # fmt: skip
    out = (results[0] if return_lse else results).squeeze(0).transpose(0, 1)
    if copies_all:
        out = with_cleared_gradient(out, real_queries)
    return (out, results[1].squeeze(0).transpose(0, 1)) if return_lse else out
