"""`append_to_cache`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.arguments import check_axes, number_or_tensor
from foveate._binding.tensors import context_of
from foveate._machinery.autocast import autocast
from foveate._machinery.buffers import is_writable
from foveate._machinery.operator import Operator
from foveate._machinery.vmap import Samples


class AppendCall(NamedTuple):
    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    slots: Tensor
    key_scale: float | None
    key_scales: Tensor | None
    value_scale: float | None
    value_scales: Tensor | None


def append_to_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    *,
    key_scale: float | Tensor | None = None,
    value_scale: float | Tensor | None = None,
) -> None:
    """Writes new keys and values to a paged cache, in place. Autograd does not follow them there.

    Args:
        key: `[tokens, Hkv, E]`.
        value: `[tokens, Hkv, Ev]`.
        key_cache: `[pages, page_size, Hkv, E]`, in `key`'s dtype or in e4m3.
        value_cache: `[pages, page_size, Hkv, Ev]`, in the same dtype.
        slots: int32 or int64 `[tokens]`, each `page * page_size + row`, or -1 to skip the token.
            No other may be repeated.
        key_scale: For an e4m3 cache, which stores `key / key_scale` and saturates at 448. A
            number, or an fp32 tensor with one entry, or one for each head.
        value_scale: The same for `value`.
    """
    for name, rows in (("key", key), ("value", value)):
        check_axes(rows, name, "tokens", "heads", "head size")
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        check_axes(cache, name, "pages", "page size", "heads", "head size")
        if cache.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(f"{name} requires a gradient, but writing it has none")
    check_axes(slots, "slots", "tokens")
    if torch._C._is_any_autocast_enabled():
        key = autocast(key, "key", key_cache.dtype)
        value = autocast(value, "value", value_cache.dtype)
    scales = (
        *number_or_tensor(key_scale, "key_scale"),
        *number_or_tensor(value_scale, "value_scale"),
    )
    _append(AppendCall(key, value, key_cache, value_cache, slots, *scales))


class _Append(Operator[AppendCall, None]):
    schema = (
        "append_to_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
        "Tensor slots, float? key_scale, Tensor? key_scales, float? value_scale, "
        "Tensor? value_scales) -> ()"
    )
    differentiable = 0

    def run(self, call: AppendCall) -> None:
        for name, cache in (("key_cache", call.key_cache), ("value_cache", call.value_cache)):
            if not is_writable(cache):
                raise ValueError(f"{name} is a lazy view but must hold its own values")
        _core.append_to_cache(context_of(call.key_cache), call)
        torch.autograd.graph.increment_version((call.key_cache, call.value_cache))

    def empty(self, call: AppendCall) -> None:
        return None

    def folded(self, call: AppendCall, samples: Samples) -> Any:
        raise NotImplementedError("append_to_cache cannot be mapped: pass all tokens at once")


_append = _Append(AppendCall)
