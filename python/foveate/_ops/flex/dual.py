"""Forward mode: a call of `flex_attention` and its tangents, which run as one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import readable
from foveate._machinery.calls import replaced, tensors_in
from foveate._machinery.tangents import has_tangents, primal_of, refuse_tangents, tangent_of
from foveate._ops.flex.call import Call, empty_output, empty_statistic
from foveate._tune import launch


class DualCall(NamedTuple):
    call: Call
    query_tangent: Tensor
    key_tangent: Tensor
    value_tangent: Tensor
    sinks_tangent: Tensor | None
    varied: Sequence[int]  # Slots of the score's tensors.
    captured_tangents: Tensor | None  # Theirs, flat and in fp32.


# The output and lse, their tangents, and max_scores.
DualResults = tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]


def unpacked(call: Call) -> DualCall:
    """From a call on dual tensors."""
    score = call.score
    if score is not None and has_tangents(tensors_in(score.numbers)):
        refuse_tangents("a CPU tensor that score_mod was recorded to read as a number")
    captured = [] if score is None else score.tensors
    varied = [at for at, t in enumerate(captured) if t.numel() and tangent_of(t) is not None]
    flat = [_tangent(captured[slot], torch.float32).flatten() for slot in varied]
    query, key, value = (_tangent(tensor, tensor.dtype) for tensor in call[:3])
    sinks = None if call.sinks is None else _tangent(call.sinks, torch.float32)
    primal = replaced(call, primal_of)
    return DualCall(primal, query, key, value, sinks, varied, torch.cat(flat) if flat else None)


def _tangent(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tangent = tangent_of(tensor)
    if tangent is None:  # All rows share these.
        return tensor.new_zeros(tensor.shape[-1:], dtype=dtype).expand(tensor.shape)
    return tangent.to(dtype)


def empty_results(dual: DualCall) -> DualResults:
    query, _, value = dual.call[:3]
    out, lse = empty_output(query, value), empty_statistic(query)
    max_scores = torch.empty_like(lse) if dual.call.max_scores else None
    return out, lse, torch.empty_like(out), torch.empty_like(lse), max_scores


def attend_dual(dual: DualCall) -> DualResults:
    results, given = empty_results(dual), (*dual[1:5], _checked_captured(dual))
    launch(
        lambda context: _core.attend_dual(context, dual.call, dual.varied, given, results),
        dual.call.query,
        results,
    )
    return results


def _checked_captured(dual: DualCall) -> Tensor | None:
    """The core takes only its address."""
    flat, score = dual.captured_tangents, dual.call.score
    if flat is None or score is None:
        return None
    entries = sum(score.tensors[slot].numel() for slot in dual.varied)
    if (flat.shape, flat.dtype, flat.device) != ((entries,), torch.float32, dual.call.query.device):
        raise ValueError(f"captured_tangents must be {entries} torch.float32, on query's device")
    return readable(flat, "captured_tangents").contiguous()
