"""A call of `flex_attention`. Both passes allocate their results and enter the C++ core."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import context_of, readable
from foveate._functions.record.tape import Tape
from foveate._tune import launch, steered_context


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score: Tape | None = None
    mask: Tape | None = None
    sinks: Tensor | None = None
    block_lists: Sequence[Tensor] = ()  # Counts and indices: the partial ones, or the full too.
    block_size: Sequence[int] = ()
    scale: float | None = None
    enable_gqa: bool = False
    config: str = ""
    dropout_p: float = 0.0
    seed: Tensor | None = None  # With dropout, two random int32.
    with_lse: bool = True
    max_scores: bool = False
    precision: str | None = None


class BackwardCall(NamedTuple):
    call: Call
    out: Tensor
    lse: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    trainable: Sequence[int]  # Slots of the score's tensors.


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    if _core.are_packed_alike(query, value) or (
        query.is_contiguous() and query.shape[3] == value.shape[3]
    ):
        return torch.empty_like(query)  # The quickest to call.
    shape = (*query.shape[:3], value.shape[3])
    strides = query.stride()
    order = sorted(range(3), key=lambda axis: -strides[axis])
    return torch.empty_permuted(shape, (*order, 3), dtype=query.dtype, device=query.device)


def empty_statistic(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.float32)


Results = tuple[Tensor, Tensor | None, Tensor | None]  # The output, lse and max_scores.


def attend(call: Call, block_maxima: Tensor | None = None, pooled_block: int = 0) -> Results:
    """It also fills `block_maxima`."""
    query = call.query
    try:
        out = empty_output(query, call.value)
    except RuntimeError:
        # A size past the limits explains more than lack of memory.
        _core.check(context_of(query), call)
        raise
    lse = empty_statistic(query) if call.with_lse else None
    max_scores = empty_statistic(query) if call.max_scores else None
    outputs = out, lse, max_scores, block_maxima
    launch(lambda context: _core.attend(context, call, outputs, pooled_block), query, outputs)
    return out, lse, max_scores


Gradients = tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]


def empty_gradients(backward: BackwardCall) -> Gradients:
    """Of query, key and value; each row's share of the sinks'; and those of `trainable`, flat."""
    call = backward.call
    query, key, value = call[:3]
    d_sinks, d_captured = None if call.sinks is None else empty_statistic(query), None
    if call.score is not None and backward.trainable:
        entries = sum(call.score.tensors[slot].numel() for slot in backward.trainable)
        d_captured = query.new_empty(entries, dtype=torch.float32)
    d_inputs = empty_output(query, query), empty_output(key, key), empty_output(value, value)
    return *d_inputs, d_sinks, d_captured


def _checked_statistic(tensor: Tensor, out: Tensor) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (out.shape[:3], torch.float32, out.device):
        raise ValueError(
            "lse and its gradient must be torch.float32, with one value for each row of out"
        )
    return readable(tensor, "lse or its gradient").contiguous()


def differentiate(
    backward: BackwardCall,
    row_sums: Tensor | None = None,
    only_row_sums: bool = False,
    deterministic: bool = False,
) -> Gradients:
    """The last three are AttentionGradients'."""
    call, out, lse, d_out, d_lse, trainable = backward
    gradients = empty_gradients(backward)
    if call.query.numel() == 0 or call.key.numel() == 0:
        for gradient in gradients:
            if gradient is not None:
                gradient.zero_()
        return gradients
    lse = _checked_statistic(lse, out)
    d_lse = None if d_lse is None else _checked_statistic(d_lse, out)
    given = out, lse, d_out, d_lse
    arguments = call, trainable, given, gradients, deterministic, row_sums, only_row_sums
    if only_row_sums:  # Each of the tuner's trials would add to them.
        _core.differentiate(steered_context(call.query), *arguments)
    else:
        launch(lambda context: _core.differentiate(context, *arguments), call.query, gradients)
    return gradients
