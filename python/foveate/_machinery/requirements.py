"""Conditions on a tensor's values, which a GPU checks without being waited for."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from foveate._binding.faults import checked, flag
from foveate._machinery.dispatch import is_observed

Result = TypeVar("Result")


def unless_faulty(
    use: Callable[[Tensor], Result], tensor: Tensor, faults: Tensor, message: str
) -> Result:
    """`use(tensor)`, and a ValueError if any of `faults` holds. On a GPU, `use` runs regardless."""
    if is_observed(faults) or faults.is_meta:
        return use(checked(tensor, ~faults.any(), message))
    if faults.is_cpu:
        flag(faults.sum(dtype=torch.int32), message)
        return use(tensor)
    result = use(tensor)  # First, or it might raise this fault as that of an earlier call.
    flag(faults.sum(dtype=torch.int32), message)
    return result
