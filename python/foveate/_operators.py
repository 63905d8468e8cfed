"""The `torch.ops.foveate` operators, through which tracers and autograd see a call."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from foveate import _launch
from foveate._launch import Call, Options
from foveate._record.tape import Tape
from foveate._serialize import pack, unpack

_PLAIN = (Tensor, torch.nn.Parameter)


@torch.library.custom_op("foveate::flex_attention", mutates_args=())
def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    functions: str,
    captured: Sequence[Tensor],
    integers: Sequence[int],
    sinks: Tensor | None,
    block_lists: Sequence[Tensor],
    block_size: Sequence[int],
    scale: float | None,
    enable_gqa: bool,
    config: str,
    max_scores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    score = unpack("score_mod", functions, captured, integers, query.device)
    mask = unpack("mask_mod", functions, captured, integers, query.device)
    options = Options(sinks, block_lists, block_size, scale, enable_gqa, config, True, max_scores)
    out, lse, largest = _launch.attend(Call(query, key, value, score, mask, options))
    assert lse is not None
    return out, lse, lse.new_empty(0) if largest is None else largest


@_flex_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    if not query.device == key.device == value.device:  # One on "meta" is enough to end up here.
        raise ValueError(
            f"key and value are on {key.device} and {value.device} but must be on {query.device}"
        )
    lse = _launch.empty_statistic(query)
    max_scores = torch.empty_like(lse) if rest[-1] else lse.new_empty(0)
    return _launch.empty_output(query, value), lse, max_scores


def _refuse_gradients(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "foveate.flex_attention has no backward pass: call it under torch.no_grad() or "
        "torch.inference_mode(), or detach its inputs"
    )


_flex_attention.register_autograd(_refuse_gradients)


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
    return _launch.empty_lists(shape, block_size, separate_full, like.device)


def _is_observed(values: Sequence[Any]) -> bool:
    """An operator costs more host time than all the rest, so calls that nobody watches skip it."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return True
    for value in values:
        if isinstance(value, Tensor) and (
            type(value) not in _PLAIN or (value.requires_grad and torch.is_grad_enabled())
        ):
            return True
    return bool(values[0].is_meta or torch._C._get_tracing_state())


def attend(call: Call) -> tuple[Tensor, Tensor | None, Tensor | None]:
    query, key, value, score, mask, options = call
    values = [query, key, value, options.sinks]
    if score is not None:
        values += score.tensors + score.numbers
    if mask is not None:
        values += mask.tensors
    if not _is_observed(values):
        return _launch.attend(call)
    results: tuple[Tensor, Tensor, Tensor] = _flex_attention(
        query, key, value, *pack([score, mask]), *options[:6], options.max_scores
    )
    return results


def make_lists(
    mask: Tape, shape: Sequence[int], block_size: Sequence[int], separate_full: bool
) -> list[Tensor]:
    like = torch.empty(0, device=mask.device)
    if not _is_observed([like, *mask.tensors]):
        return _launch.make_lists(mask, shape, block_size, separate_full)
    lists: list[Tensor] = _block_lists(*pack([mask]), shape, block_size, separate_full, like)
    return lists
