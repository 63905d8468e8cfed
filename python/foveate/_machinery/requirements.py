"""Conditions on a tensor's values, which a GPU checks without being waited for."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.faults import checked
from foveate._binding.tensors import context_of
from foveate._machinery.dispatch import is_observed

Result = TypeVar("Result")


def unless_faulty(
    use: Callable[[Tensor], Result], tensor: Tensor, faults: Tensor, message: str
) -> Result:
    """`use(tensor)`, and a ValueError if any of `faults` holds. On a GPU, `use` runs regardless."""
    if is_observed(faults) or faults.is_meta:
        return use(checked(tensor, ~faults.any(), message))
    if faults.is_cpu:
        _flag(faults, message)
        return use(tensor)
    result = use(tensor)  # First, or it might raise this fault as that of an earlier call.
    _flag(faults, message)
    return result


def _flag(faults: Tensor, message: str) -> None:
    count = faults.sum(dtype=torch.int32)
    _core.require(context_of(count), count.data_ptr(), message)
