"""Forward mode's dual tensors. PyTorch drops the tangents that an operator does not handle."""

from collections.abc import Sequence
from typing import NoReturn

from torch import Tensor
from torch.autograd import forward_ad

from foveate._core import in_forward_mode

_LEVEL = 0  # PyTorch has no other.


def has_tangents(tensors: Sequence[Tensor]) -> bool:
    return in_forward_mode() and any(tangent_of(tensor) is not None for tensor in tensors)


def primal_of(tensor: Tensor) -> Tensor:
    primal, tangent = forward_ad.unpack_dual(tensor, level=_LEVEL)
    return tensor if tangent is None else primal


def tangent_of(tensor: Tensor) -> Tensor | None:
    tangent: Tensor | None = forward_ad.unpack_dual(tensor, level=_LEVEL).tangent
    return tangent


def dual_of(primal: Tensor, tangent: Tensor) -> Tensor:
    dual: Tensor = forward_ad.make_dual(primal, tangent, level=_LEVEL)
    return dual


def refuse_tangents(what: str) -> NoReturn:
    raise NotImplementedError(
        f"{what} has no forward-mode derivative: use reverse mode, or detach its inputs"
    )
