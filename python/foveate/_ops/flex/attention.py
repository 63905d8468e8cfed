"""`flex_attention`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from foveate._binding.arguments import check_heads, precision_of, real
from foveate._binding.tensors import check_tensor
from foveate._core import are_heads
from foveate._functions import MaskMod, ScoreMod
from foveate._machinery.autocast import autocast
from foveate._machinery.calls import record_functions
from foveate._ops.block_mask import read_block_mask
from foveate._ops.flex.call import Call, Results
from foveate._ops.flex.operators import attend
from foveate._tune import attend_directly

_new = tuple.__new__  # Twice as quick as a named tuple's constructor.


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,  # Under dynamic=True, any float makes Dynamo trace twice.
    precision: str | None = None,
) -> Any:
    """Attention with any mask and score function, in one fused kernel.

    Args:
        query: `[B, Hq, L, E]`.
        key: `[B or 1, Hkv, S, E]`.
        value: `[B or 1, Hkv, S, Ev]`.
        score_mod: `(score, b, h, q, kv) -> score`, applied after `scale`.
        block_mask: From `create_block_mask`, Foveate's or PyTorch's.
        scale: Defaults to `E ** -0.5`.
        enable_gqa: Lets `Hq` be a multiple of `Hkv`.
        return_lse: Also return each row's log-sum-exp, in fp32 and without the sinks.
        kernel_options: `{"config": name}` pins one of `explain(...).configs`. PyTorch's keys are
            accepted, and ignored.
        return_aux: Also return an `AuxOutput` with what this asks for.
        mask_mod: `(b, h, q, kv) -> bool`, in place of `block_mask`.
        sinks: `[Hq]`. Adds `exp(sinks[h])` to each row's denominator.
        dropout_p: The probability of dropping a weight, seeded from PyTorch's generator.
        precision: With `"fp8"`, Hopper multiplies in 8 bits in the forward pass. That is faster for
            long rows, and costs about 3% of error. Inputs and results keep their dtype.

    Returns:
        `[B, Hq, L, Ev]`, or a pair of that and what was asked for. A row that keeps no key gives
        zeros, and `lse` -inf.
    """
    call = checked_call(
        query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, kernel_options,
        return_aux, mask_mod, sinks, dropout_p, precision,
    )  # fmt: skip
    if dropout_p:
        call = seeded(call)
    if return_aux is None and not is_dynamo_compiling():
        out = attend_directly(call)
        if out is not None:
            return out
    return as_requested(attend(call), return_lse, return_aux)


def output_by_token(call: Call) -> Tensor:
    """A contiguous `[B, L, Hq, Ev]`, as a model's next projection takes it."""
    out = None if is_dynamo_compiling() else attend_directly(call, True)
    return attend(call)[0].transpose(1, 2).contiguous() if out is None else out


def as_requested(results: Results, return_lse: bool, return_aux: AuxRequest | None) -> Any:
    out, lse, max_scores = results
    if return_aux is not None:
        return out, AuxOutput(
            lse if return_aux.lse else None, max_scores if return_aux.max_scores else None
        )
    return (out, lse) if return_lse else out


def checked_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0,
    precision: str | None = None,
) -> Call:
    """Checks what only Python can see, and records the functions. It draws no seed."""
    compiling = is_dynamo_compiling()
    if compiling or not are_heads(query, key, value):
        check_heads(query=query, key=key, value=value)
    if sinks is not None:
        check_tensor(sinks, "sinks")
    if scale is not None:
        scale = real(scale, "scale")
    dropout_p = 0.0 if type(dropout_p) is int and not dropout_p else _probability(dropout_p)
    lse, max_scores = (
        (bool(return_lse), False) if return_aux is None else _wanted(return_aux, return_lse)
    )
    config = "" if kernel_options is None else _config(kernel_options)

    lists: Sequence[Tensor] = ()
    block_size: Sequence[int] = ()
    if block_mask is not None:
        if mask_mod is not None:
            raise ValueError("block_mask and mask_mod are both given, but one must be None")
        lists, block_size = read_block_mask(block_mask, query, key)
        mask_mod = block_mask.mask_mod
    if _is_any_autocast_enabled():
        query, key, value = autocast(query, "query"), autocast(key, "key"), autocast(value, "value")
    score, mask = record_functions(score_mod, mask_mod, query.device)
    fields = (
        query, key, value, score, mask, sinks, lists, block_size, scale, bool(enable_gqa), config,
        dropout_p, None, lse, max_scores, None if precision is None else precision_of(precision),
    )  # fmt: skip
    return Call(*fields) if compiling else _new(Call, fields)


def seeded(call: Call) -> Call:
    if not call.dropout_p:
        return call
    # Drawn on the device, so that a graph's replay draws anew.
    seed = torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=call.query.device)
    return call._replace(seed=seed)


def _probability(dropout_p: Any) -> float:
    probability = real(dropout_p, "dropout_p")
    if not 0 <= probability <= 1:
        raise ValueError(f"dropout_p is {probability} but must be from 0 to 1")
    return probability


def _wanted(return_aux: AuxRequest, return_lse: bool) -> tuple[bool, bool]:
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux is {type(return_aux).__name__} but must be an AuxRequest")
    if return_lse:
        raise ValueError("return_lse and return_aux are both given: use AuxRequest(lse=True) alone")
    return bool(return_aux.lse), bool(return_aux.max_scores)


def _config(kernel_options: Mapping[str, Any]) -> str:
    if not isinstance(kernel_options, Mapping):
        raise TypeError(f"kernel_options is {type(kernel_options).__name__} but must be a dict")
    config = kernel_options.get("config")
    if config is not None and not isinstance(config, str):
        raise TypeError(
            f'kernel_options["config"] is {type(config).__name__} but must be a string '
            "from explain(...).configs"
        )
    return config or ""
