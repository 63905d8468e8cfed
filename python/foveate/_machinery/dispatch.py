"""Who watches a call. An operator costs more host time than all the rest, so most calls skip it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_tracing, _len_torch_dispatch_stack

from foveate import _core
from foveate._machinery.calls import tensors_in

_RECORDING = (torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE)

# By name. Each one enters itself.
OPERATORS: dict[str, Any] = {}

is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active  # By torch.func.
# Whether a tracer, a mode, a transform, a subclass or forward mode needs to see these tensors.
is_traced = _core.is_traced
needs_gradients = _core.needs_gradients


def is_observed(*values: Any) -> bool:
    if torch.compiler.is_compiling():
        return True
    tensors = tensors_in(values)
    return needs_gradients(tensors) or is_traced(tensors)


def may_be_replayed(like: Tensor) -> bool:
    """Whether what runs now could run again on other values, without Python."""
    if torch.compiler.is_compiling() or _is_tracing():
        return True
    if _len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _RECORDING)):
        return True
    return like.is_cuda and torch.cuda.is_current_stream_capturing()
