"""Recorded calls on real tensors: allocates the results and enters the C++ core."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import Fields, context_of, describe, describe_own, readable
from foveate._functions.record.tape import Tape
from foveate._tune import launch, steered_context


class Options(NamedTuple):
    """All of an attention call but its three tensors and its functions."""

    sinks: Tensor | None
    block_lists: Sequence[Tensor]  # Counts and indices: none, the partial ones, or the full too.
    block_size: Sequence[int]
    scale: float | None
    enable_gqa: bool
    config: str
    dropout_p: float
    lse: bool
    max_scores: bool


class Call(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    score: Tape | None
    mask: Tape | None
    options: Options
    seed: Tensor | None = None  # With dropout, two random int32.

    def describe(self, trainable: Sequence[int] = ()) -> Fields:
        query, key, value, score, mask, options, seed = self
        return (
            describe(query, "query"),
            describe(key, "key"),
            describe(value, "value"),
            score and score.describe(trainable),
            mask and mask.describe(),
            _describe_lists(options.block_size, options.block_lists),
            None if options.sinks is None else describe(options.sinks, "sinks"),
            options.scale,
            options.enable_gqa,
            options.config,
            None if seed is None else (options.dropout_p, describe(seed, "seed")),
            None if mask is None or mask.bits is None else describe(mask.bits, "the mask's bits"),
        )


def _describe_lists(block_size: Sequence[int], lists: Sequence[Tensor]) -> Fields | None:
    return (*block_size, *[describe(t, "block_mask") for t in lists]) if lists else None


def empty_output(query: Tensor, value: Tensor) -> Tensor:
    if query.is_contiguous() and query.shape[3] == value.shape[3]:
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
    query, options = call.query, call.options
    arguments = call.describe()
    try:
        out = empty_output(query, call.value)
    except RuntimeError:
        # A size past the limits explains more than lack of memory.
        _core.check(context_of(query), arguments)
        raise
    lse = empty_statistic(query) if options.lse else None
    max_scores = empty_statistic(query) if options.max_scores else None
    results = (
        describe_own(out, "out"),
        0 if lse is None else lse.data_ptr(),
        0 if max_scores is None else max_scores.data_ptr(),
        0 if block_maxima is None else block_maxima.data_ptr(),
        pooled_block,
    )
    launch(
        lambda context: _core.attend(context, arguments, *results),
        query,
        (out, lse, max_scores, block_maxima),
    )
    return out, lse, max_scores


Gradients = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


def empty_gradients(call: Call, trainable: Sequence[int]) -> Gradients:
    """Of query, key and value; each row's share of the sinks'; and those of `trainable`, flat."""
    query = call.query
    d_query, d_key, d_value = (empty_output(tensor, tensor) for tensor in call[:3])
    d_sinks = query.new_empty(
        0 if call.options.sinks is None else query.shape[:3], dtype=torch.float32
    )
    captured = [] if call.score is None else call.score.tensors
    d_captured = d_sinks.new_empty(sum(captured[slot].numel() for slot in trainable))
    return d_query, d_key, d_value, d_sinks, d_captured


def _checked_statistic(tensor: Tensor, out: Tensor) -> Tensor:
    if (tensor.shape, tensor.dtype, tensor.device) != (out.shape[:3], torch.float32, out.device):
        raise ValueError(
            "lse and its gradient must be torch.float32, with one value for each row of out"
        )
    return readable(tensor, "lse or its gradient").contiguous()


def differentiate(
    call: Call,
    trainable: Sequence[int],
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    row_sums: Tensor | None = None,
    only_row_sums: bool = False,
) -> Gradients:
    """`trainable` names tensors of the score's tape by their slots. The last two are
    AttentionGradients'."""
    gradients = empty_gradients(call, trainable)
    if call.query.numel() == 0 or call.key.numel() == 0:
        for gradient in gradients:
            gradient.zero_()
        return gradients
    d_query, d_key, d_value, d_sinks, d_captured = gradients
    lse = _checked_statistic(lse, out)
    d_lse = None if d_lse is None else _checked_statistic(d_lse, out)
    fields = (
        describe(d_out, "out's gradient"),
        0 if d_lse is None else d_lse.data_ptr(),
        *[describe_own(gradient, "a gradient") for gradient in (d_query, d_key, d_value)],
        0 if call.options.sinks is None else d_sinks.data_ptr(),
        d_captured.data_ptr(),
        torch.are_deterministic_algorithms_enabled(),
        0 if row_sums is None else row_sums.data_ptr(),
        only_row_sums,
    )
    arguments = call.describe(trainable), describe(out, "out"), lse.data_ptr(), fields
    if only_row_sums:  # Each of the tuner's trials would add to them.
        _core.differentiate(steered_context(call.query), *arguments)
    else:
        launch(lambda context: _core.differentiate(context, *arguments), call.query, gradients)
    return gradients


def empty_lists(
    shape: Sequence[int], block_size: Sequence[int], separate_full: bool, device: torch.device
) -> list[Tensor]:
    """Counts and indices by rows of blocks, then by columns; each partial, then perhaps full."""
    rows, columns = (-(-shape[2 + axis] // block_size[axis]) for axis in (0, 1))
    return [
        torch.empty((*shape[:2], *sizes), dtype=torch.int32, device=device)
        for lines, width in ((rows, columns), (columns, rows))
        for _ in range(2 if separate_full else 1)
        for sizes in ((lines,), (lines, width))
    ]


def make_lists(
    mask: Tape, shape: Sequence[int], block_size: Sequence[int], separate_full: bool
) -> list[Tensor]:
    lists = empty_lists(shape, block_size, separate_full, mask.device)
    half = len(lists) // 2
    by_query, by_key = (_describe_lists(block_size, side) for side in (lists[:half], lists[half:]))
    _core.fill_lists(
        context_of(lists[0]), mask.describe(), tuple(shape), by_query or (), by_key or ()
    )
    return lists
