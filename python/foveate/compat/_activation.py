"""`activate`: Foveate as PyTorch's implementation of flash attention.

It takes the whole of SDPA, not its flash kernel alone. PyTorch would send masks, fp32 and wide
heads to other kernels, and on Hopper it prefers cuDNN for the rest.
"""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_flash_sdp_enabled
from torch.nn import attention

from foveate._binding.tensors import ATTENTION_DTYPES
from foveate._ops.sdpa.attention import scaled_dot_product_attention

_NAME = "Foveate"
_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_JAGGED = "jagged_scaled_dot_product_attention"
_WIDEST = 512


def activate() -> contextlib.AbstractContextManager[Any]:
    """Makes PyTorch's own SDPA run on Foveate for CUDA tensors, from now on and in every thread.

    Returns:
        A context manager, whose exit brings back what was active before.
    """
    previous = attention.current_flash_attention_impl()
    undo = contextlib.ExitStack()
    if previous != _NAME:
        attention.activate_flash_attention_impl(_NAME)
        undo.callback(_go_back, previous)
    return undo


def _go_back(previous: str | None) -> None:
    if previous is not None:
        attention.activate_flash_attention_impl(previous)
    elif attention.current_flash_attention_impl() is not None:
        attention.restore_flash_attention_impl()


class Routing:
    """Of one type of device's SDPA to Foveate, until it is removed."""

    def __init__(self, device_type: str = "cuda") -> None:
        from torch.nested._internal import ops as nested  # PyTorch takes long to import it.

        self._undo = undo = contextlib.ExitStack()
        library = torch.library.Library("aten", "IMPL")
        # Python's dispatcher, under which the compiler traces, remembers which kernel it chose.
        undo.callback(_SDPA._dispatch_cache.clear)
        undo.callback(library._destroy)
        dense = _unless_declined(_SDPA.decompose)
        for key in (device_type.upper(), f"Autograd{device_type.upper()}"):
            library.impl(_SDPA, dense, key)
        # Under vmap, PyTorch would choose its own kernel before either of those sees the call.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library.impl(_SDPA, _on_device(device_type, _SDPA.decompose), "FuncTorchVmapMode")
        _SDPA._dispatch_cache.clear()

        # Jagged tensors take the call before the dispatcher sees it.
        self._set(nested, _JAGGED, _on_device(device_type, getattr(nested, _JAGGED)))

        # There nn.MultiheadAttention would apply a mask without SDPA.
        undo.callback(
            torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
        )
        torch.backends.mha.set_fastpath_enabled(False)

        # The compiler's caches see only a call of SDPA, whichever kernel that became.
        config = torch.compiler.config
        self._set(config, "cache_key_tag", config.cache_key_tag + _NAME)

    def _set(self, owner: object, name: str, value: object) -> None:
        self._undo.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def remove(self) -> None:
        self._undo.close()


def _on_device(device_type: str, pytorchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    ours = _unless_declined(pytorchs)

    def attend(query: Tensor, *rest: Any, **options: Any) -> Tensor:
        return (ours if query.device.type == device_type else pytorchs)(query, *rest, **options)

    return attend


def _unless_declined(pytorchs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def attend(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any) -> Tensor:
        if not _get_flash_sdp_enabled():  # The caller has named other back ends.
            return pytorchs(query, key, value, *rest, **options)
        if query.dtype not in ATTENTION_DTYPES:
            cause = f"{query.dtype} tensors"
        elif query.dim() and value.dim() and not _has_head_sizes(query, value):
            cause = f"a head size outside 1 to {_WIDEST}"
        else:
            return scaled_dot_product_attention(query, key, value, *rest, **options)
        warnings.warn(f"Foveate cannot take {cause}: this SDPA call stays in PyTorch", stacklevel=2)
        return pytorchs(query, key, value, *rest, **options)

    return attend


def _has_head_sizes(query: Tensor, value: Tensor) -> bool:
    return 0 < query.size(-1) <= _WIDEST and 0 < value.size(-1) <= _WIDEST


attention.register_flash_attention_impl(_NAME, register_fn=Routing)
