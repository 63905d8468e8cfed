"""The field's peers, each asked for a workload in its own fastest way.

A peer that has no way raises `NotImplementedError` with the reason.
"""

import importlib
import itertools
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from foveate._bench.contenders import Contender, block_mask, flex
from foveate._bench.workloads import Pattern, Workload

Peer = Callable[[Workload, Sequence[Tensor]], Contender]

_MOST_SCORES = 2**28  # For a peer that stores them all.


def _refuse(condition: Any, why: str) -> None:
    if condition:
        raise NotImplementedError(why)


def installed(*modules: str) -> ModuleType:
    """The first of these that is."""
    for module in modules:
        try:
            return importlib.import_module(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise  # It is there, but something that it needs is not.
    raise NotImplementedError("it is not installed")


def _sdpa_mask(backend: SDPBackend, workload: Workload, q: Tensor) -> dict[str, Any]:
    pattern, lengths = workload.pattern, (workload.q_len, workload.kv_len)
    if workload.attn_mask is not None:
        return {"attn_mask": workload.attn_mask}
    if pattern is None or not pattern.at_most_causal:
        raise NotImplementedError("it would need the mask as an L x S tensor")
    if not pattern.causal or lengths[0] == lengths[1]:
        return {"is_causal": pattern.causal}
    if q.is_cuda and backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        return {"attn_mask": causal_lower_right(*lengths)}
    return {"attn_mask": q.new_ones(lengths, dtype=torch.bool).tril(lengths[1] - lengths[0])}


def _sdpa(backend: SDPBackend, workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    q, k, v = inputs
    _refuse(workload.sinks is not None, "it has no sinks")
    options = _sdpa_mask(backend, workload, q)
    options["dropout_p"] = workload.dropout_p
    repeats = workload.grouped and backend == SDPBackend.EFFICIENT_ATTENTION  # It has no groups.
    grouped, group = workload.grouped and not repeats, workload.q_heads // workload.kv_heads

    def attend() -> Tensor:
        keys, values = (t.repeat_interleave(group, 1) if repeats else t for t in (k, v))
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, keys, values, enable_gqa=grouped, **options)

    # SDPA's error says only that it has no kernel. The reasons are among its warnings.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            attend()
        except RuntimeError:
            said = [str(each.message).partition(" (Triggered")[0] for each in caught]
            why = [s for s in said if "not used because" not in s and "runtime disabled" not in s]
            _refuse(why, " ".join(why))
            raise
    return attend


def _cudnn(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    return _sdpa(SDPBackend.CUDNN_ATTENTION, workload, inputs)


def _efficient(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    return _sdpa(SDPBackend.EFFICIENT_ATTENTION, workload, inputs)


def _math(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    scores = workload.batch * workload.q_heads * workload.q_len * workload.kv_len
    _refuse(scores > _MOST_SCORES, "it would store more than 1 GiB of scores")
    return _sdpa(SDPBackend.MATH, workload, inputs)


def _pattern(workload: Workload) -> Pattern:
    if workload.pattern is None:
        raise NotImplementedError("it has no such mask or bias")
    _refuse(workload.dropout_p, "it has no dropout")
    return workload.pattern


def _window(pattern: Pattern, unlimited: int | None) -> tuple[int | None, int | None]:
    """The keys to the left and to the right of a query's own."""
    return (unlimited, unlimited) if pattern.window is None else (pattern.window - 1, 0)


def _starts(lengths: Sequence[int], like: Tensor) -> Tensor:
    return like.new_tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _sequences(workload: Workload, pattern: Pattern, like: Tensor) -> dict[str, Any]:
    """The arguments that describe packed tensors."""
    queries = pattern.lengths or [workload.q_len] * workload.batch
    keys = pattern.lengths or [workload.kv_len] * workload.batch
    return {
        "cu_seqlens_q": _starts(queries, like),
        "cu_seqlens_k": _starts(keys, like),
        "max_seqlen_q": max(queries),
        "max_seqlen_k": max(keys),
    }


def _by_token(inputs: Sequence[Tensor], packed: bool) -> list[Tensor]:
    """Views, whose gradients are views too."""
    return [t.transpose(1, 2).flatten(0, 1) if packed else t.transpose(1, 2) for t in inputs]


def _by_head(workload: Workload, attend: Contender) -> Contender:
    shape = workload.batch, workload.q_len, workload.q_heads, workload.out_dim

    def call() -> Any:
        result = attend()
        return (result if isinstance(result, Tensor) else result[0]).view(shape).transpose(1, 2)

    return call


def _flash_attention_2(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    """SDPA's flash back end. Its operator also takes the windows and documents that SDPA cannot."""
    pattern = workload.pattern
    if inputs[0].is_cpu or pattern is None or not (pattern.window or pattern.lengths):
        return _sdpa(SDPBackend.FLASH_ATTENTION, workload, inputs)
    _refuse(workload.sinks is not None, "it has no sinks")
    sequences = [None, None, workload.q_len, workload.kv_len]
    if pattern.lengths:
        sequences = list(_sequences(workload, pattern, inputs[0]).values())
    left, right = _window(pattern, None)
    attend = partial(
        torch.ops.aten._flash_attention_forward, *_by_token(inputs, bool(pattern.lengths)),
        *sequences, workload.dropout_p, pattern.causal, False,
        window_size_left=left, window_size_right=right,
    )  # fmt: skip
    return _by_head(workload, attend)


def _flash(
    module: ModuleType, workload: Workload, inputs: Sequence[Tensor], **options: Any
) -> Contender:
    """FlashAttention 3 and 4 share these functions and keywords."""
    pattern, attend = _pattern(workload), module.flash_attn_varlen_func
    if pattern.lengths:
        options |= _sequences(workload, pattern, inputs[0])
    elif pattern.valid is not None:
        options |= _sequences(workload, pattern, inputs[0])
        options |= {"cu_seqlens_q": None, "cu_seqlens_k": None, "seqused_k": pattern.valid}
    else:
        attend = module.flash_attn_func
    tensors = _by_token(inputs, bool(pattern.lengths))
    return _by_head(workload, partial(attend, *tensors, causal=pattern.causal, **options))


def _vllm_flash(module: ModuleType, workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    """vLLM's build of FlashAttention 3 has sinks, but only packed tensors and no backward pass."""
    pattern, inputs = _pattern(workload), [t.detach() for t in inputs]
    q, k, v = _by_token(inputs, packed=True)
    options = _sequences(workload, pattern, q)
    if pattern.valid is not None:  # Each batch's keys are one page.
        k, v = _by_token(inputs[1:], packed=False)
        pages = torch.arange(workload.batch, dtype=torch.int32, device=q.device)[:, None]
        options |= {"cu_seqlens_k": None, "seqused_k": pattern.valid, "block_table": pages}
    attend = partial(
        module.flash_attn_varlen_func, q, k, v, causal=pattern.causal,
        window_size=_window(pattern, -1), s_aux=workload.sinks, fa_version=3, **options,
    )  # fmt: skip
    return _by_head(workload, attend)


def _flash_attention_3(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    module = installed(
        "flash_attn_3.flash_attn_interface", "flash_attn_interface", "vllm.vllm_flash_attn"
    )
    if module.__name__.startswith("vllm"):
        return _vllm_flash(module, workload, inputs)
    _refuse(workload.sinks is not None, "it has no sinks")
    window = _window(_pattern(workload), -1)
    splits = 1 if workload.trains else 0  # With 0, it chooses.
    return _flash(module, workload, inputs, window_size=window, num_splits=splits)


def _flash_attention_4(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    module = installed("flash_attn.cute")
    window = _window(_pattern(workload), None)
    return _flash(module, workload, inputs, window_size=window, learnable_sink=workload.sinks)


def _flex(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    _refuse(workload.dropout_p, "it has no dropout")
    # With more stages, the gradient of a bias does not fit in shared memory.
    hints = {"num_stages": 1} if workload.learned else {}
    return flex(workload, inputs, block_mask(workload, inputs[0].device), **hints)


def _flex_on_flash(workload: Workload, inputs: Sequence[Tensor]) -> Contender:
    installed("flash_attn.cute")
    _refuse(workload.dropout_p, "it has no dropout")
    direct = workload.pattern is not None and workload.pattern.at_most_causal
    _refuse(direct, "it is left out where fa4 takes the same mask with no block lists")
    return flex(workload, inputs, block_mask(workload, inputs[0].device), BACKEND="FLASH")


# They are pickled for each row's process, which an `SDPBackend` cannot be.
PEERS: dict[str, Peer] = {
    "cudnn": _cudnn,
    "flash": _flash_attention_2,
    "efficient": _efficient,
    "math": _math,
    "fa3": _flash_attention_3,
    "fa4": _flash_attention_4,
    "flex": _flex,
    "flex-fa4": _flex_on_flash,
}


def chosen(names: Sequence[str] | None, device: str) -> dict[str, Peer]:
    """By default, all that the device has."""
    if names is None:
        names = ["flash", "math", "flex"] if device == "cpu" else list(PEERS)
    if unknown := [name for name in names if name not in PEERS]:
        raise ValueError(f"there is no peer {unknown[0]!r}: choose from {', '.join(PEERS)}")
    return {name: PEERS[name] for name in names}
