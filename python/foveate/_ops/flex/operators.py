"""The `torch.ops.foveate` operators, through which tracers and autograd see a call."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveate._functions.record.tape import Tape
from foveate._functions.serialize import pack, unpack
from foveate._machinery import autograd as _autograd
from foveate._machinery.dispatch import (
    check_devices,
    count_flops,
    dense,
    dispatch,
    is_observed,
    is_traced,
    needs_gradients,
)
from foveate._ops.flex import call as _launch
from foveate._ops.flex.call import Call, Gradients, Options, Results
from foveate._ops.flex.mask_bits import with_bits

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, str functions, Tensor[] captured, SymInt[] integers, "
    "Tensor? sinks, Tensor[] block_lists, SymInt[] block_size, float? scale, bool enable_gqa, "
    "str config, float dropout_p, Tensor? seed"
)


def unpacked(*arguments: Any, max_scores: bool = False) -> Call:
    """From the arguments that the two attention operators share."""
    query, key, value, functions, captured, integers, *options, seed = arguments
    score = unpack("score_mod", functions, captured, integers, query.device)
    mask = unpack("mask_mod", functions, captured, integers, query.device)
    return Call(query, key, value, score, mask, Options._make((*options, True, max_scores)), seed)


def _attend(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, largest = _launch.attend(unpacked(*arguments[:-1], max_scores=arguments[-1]))
    assert lse is not None
    return out, lse, lse.new_empty(0) if largest is None else largest


def _differentiate(*arguments: Any) -> Gradients:
    d_out, d_lse, out, lse, trainable = arguments[:5]
    return _launch.differentiate(unpacked(*arguments[5:]), trainable, out, lse, d_out, d_lse)


_flex_attention = torch.library.custom_op(
    "foveate::flex_attention",
    _attend,
    mutates_args=(),
    schema=f"({_ARGUMENTS}, bool max_scores) -> (Tensor, Tensor, Tensor)",
)
_flex_attention_backward = torch.library.custom_op(
    "foveate::flex_attention_backward",
    _differentiate,
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse, int[] trainable, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
# The backward pass may be traced although the forward pass was not.
_UNTRACED = (_attend, partial(dispatch, _flex_attention_backward, _differentiate))


@_flex_attention.register_fake
def fake_results(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    if not query.device == key.device == value.device:  # One on "meta" is enough to end up here.
        raise ValueError(
            f"key and value are on {key.device} and {value.device} but must be on {query.device}"
        )
    check_devices(query, *rest[:9])  # Context parallelism takes `positions` from any device.
    lse = _launch.empty_statistic(query)
    max_scores = torch.empty_like(lse) if rest[-1] else lse.new_empty(0)
    return _launch.empty_output(query, value), lse, max_scores


@_flex_attention_backward.register_fake
def _(*arguments: Any) -> Gradients:
    check_devices(*arguments)
    return _launch.empty_gradients(unpacked(*arguments[5:]), arguments[4])


def forward_flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any) -> int:
    """Masked pairs count too, as they do in PyTorch's attention."""
    return 2 * math.prod(query[:3]) * key[2] * (query[3] + value[3])


def backward_flops(*arguments: Any) -> int:
    """The scores once more, and four products for the gradients."""
    query, key, value = arguments[5:8]
    flops: int = 2 * math.prod(query[:3]) * key[2] * (3 * query[3] + 2 * value[3])
    return flops


_autograd.register(_flex_attention, _flex_attention_backward)
count_flops(_flex_attention, forward_flops)
count_flops(_flex_attention_backward, backward_flops)


@torch.library.custom_op("foveate::block_lists", mutates_args=())
def _block_lists(
    functions: str,
    captured: Sequence[Tensor],
    integers: Sequence[int],
    shape: Sequence[int],
    block_size: Sequence[int],
    separate_full: bool,
    like: Tensor,
) -> list[Tensor]:
    mask = unpack("mask_mod", functions, captured, integers, like.device)
    if mask is None:
        raise ValueError("functions must hold a mask_mod")
    return _launch.make_lists(mask, shape, block_size, separate_full)


@_block_lists.register_fake
def _(*arguments: Any) -> list[Tensor]:
    shape, block_size, separate_full, like = arguments[3:]
    check_devices(like, arguments[1])
    return _launch.empty_lists(shape, block_size, separate_full, like.device)


def attend(call: Call) -> Results:
    query, key, value, score, mask, options, seed = call
    values = [query, key, value, options.sinks, *options.block_lists]
    if score is not None:
        values += score.tensors + score.numbers
    if mask is not None:
        values += mask.tensors + mask.numbers
    traced = is_traced(values)
    if needs_gradients(values):
        mask = with_bits(call)
    elif not traced:
        return _launch.attend(call)
    inputs = (query, key, value, *pack([score, mask]), *options[:7], seed, options.max_scores)
    return _flex_attention(*inputs) if traced else _autograd.call_untraced(_UNTRACED, inputs)


def differentiate(call: Call, out: Tensor, lse: Tensor, d_out: Tensor) -> Sequence[Tensor]:
    """The gradients of query, key and value, for another operator's backward pass."""
    query, key, value, score, mask, options, seed = call
    gradients: Gradients = _flex_attention_backward(
        dense(d_out), None, out, lse, [], query, *_autograd.same_batches(key, value),
        *pack([score, mask]), *options[:7], seed,
    )  # fmt: skip
    return gradients[:3]


def make_lists(
    mask: Tape, shape: Sequence[int], block_size: Sequence[int], separate_full: bool
) -> list[Tensor]:
    like = torch.empty(0, device=mask.device)
    if not is_observed([like, *mask.tensors]):
        return _launch.make_lists(mask, shape, block_size, separate_full)
    lists: list[Tensor] = _block_lists(*pack([mask]), shape, block_size, separate_full, like)
    return lists
