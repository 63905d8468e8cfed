"""Gaps between sequences may hold NaN, but the kernels multiply masked rows by 0. So copy them."""

from typing import Any

import torch
from torch import Tensor

from foveate._machinery.dispatch import is_observed, is_transformed


def cleared(rows: Tensor, is_real: Tensor) -> Tensor:
    """`rows` is `[tokens, heads, size]`."""
    is_real = is_real.view(-1, 1, 1)
    if is_observed(rows) or not _lies_in_words(rows):
        return torch.where(is_real, rows, 0)
    # A GPU kernel that broadcasts moves one element at a time, so these are as wide as can be.
    return torch.where(is_real, rows.view(torch.int64), 0).view(rows.dtype)


def _lies_in_words(rows: Tensor) -> bool:
    token, head, last = rows.stride()
    extents = token | head | rows.shape[2] | int(rows.storage_offset())
    is_aligned = (extents * rows.itemsize | rows.data_ptr()) % 8 == 0
    return last == 1 and is_aligned and not rows.is_neg()


def cleared_input(rows: Tensor, is_real: Tensor) -> Tensor:
    return cleared(rows, is_real) if _needs_plain_operations() else _Input.apply(rows, is_real)


def with_cleared_gradient(out: Tensor, is_real: Tensor) -> Tensor:
    return cleared(out, is_real) if _needs_plain_operations() else _Output.apply(out, is_real)


def _needs_plain_operations() -> bool:
    """`torch.func` refuses the quick form of a Function, and export drops its backward pass."""
    return is_transformed() or torch.compiler.is_exporting() or torch._C._is_tracing()


class _Input(torch.autograd.Function):
    """A masked row's gradient is 0 already."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, is_real: Tensor) -> Tensor:
        return cleared(rows, is_real)

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> Any:
        return d_rows, None


class _Output(torch.autograd.Function):
    """And so is its output."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, is_real: Tensor) -> Tensor:
        ctx.save_for_backward(is_real)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        return cleared(d_out, *ctx.saved_tensors), None
