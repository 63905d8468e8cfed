"""Faults that lie in a tensor's values, which a GPU reports without being waited for."""

from typing import Any

import torch
from torch import Tensor

from foveate import _core
from foveate._binding.tensors import context_of


def raise_faults() -> None:
    """Raises the fault that a GPU has found in an earlier call, if there is one.

    Every operation begins with this. It does not wait: synchronise first to cover all calls so far.
    """
    _core.raise_faults()


def flag(count: Tensor, message: str) -> None:
    """A ValueError unless the one int32 in `count` is 0. On a GPU, a later call raises it."""
    _core.require(context_of(count), count.data_ptr(), message)


@torch.library.custom_op("foveate::checked", mutates_args=())
def checked(tensor: Tensor, condition: Tensor, message: str) -> Tensor:
    """A copy of `tensor`, and a ValueError unless the one-element `condition` holds.

    Go on with the copy, or a compiler would drop the check.
    """
    flag(condition.logical_not().int(), message)
    return tensor.clone()


@checked.register_fake
def _(tensor: Tensor, condition: Tensor, message: str) -> Tensor:
    return torch.empty_like(tensor)


@checked.register_vmap
def _(_: object, axes: Any, tensor: Tensor, condition: Tensor, message: str) -> tuple[Tensor, Any]:
    return checked(tensor, condition.all(), message), axes[0]
