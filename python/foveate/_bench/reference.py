"""Plain PyTorch on a workload: right answers for some rows, and the amount of work."""

import itertools
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from foveate._bench.workloads import Workload

_FLOOR = {torch.float32: 3e-5, torch.bfloat16: 4e-3}


class WrongResultError(RuntimeError):
    pass


def _attend(
    workload: Workload, inputs: Sequence[Tensor], b: int, h: int, rows: Tensor, dtype: torch.dtype
) -> Tensor:
    """`inputs` are one head's."""
    q, k, v = inputs[0][rows].to(dtype), inputs[1].to(dtype), inputs[2].to(dtype)
    at = (
        rows.new_tensor(b),
        rows.new_tensor(h),
        rows[:, None],
        torch.arange(len(k), device=k.device),
    )
    scores = (q @ k.T).to(torch.promote_types(dtype, torch.float32)) * workload.head_dim**-0.5
    if workload.score_mod is not None:
        scores = workload.score_mod(scores, *at)
    if workload.mask_mod is not None:
        scores = scores.masked_fill(~workload.mask_mod(*at), -torch.inf)
    return torch.matmul(scores.softmax(-1).to(dtype), v).double()


def check(workload: Workload, inputs: Sequence[Tensor], out: Tensor) -> None:
    """Sampled rows may be twice as far from fp64 as plain PyTorch is, plus a floor for rounding."""
    rows = torch.linspace(0, workload.q_len - 1, min(workload.q_len, 97), device=out.device).long()
    for b, h in (
        (0, 0),
        (workload.batch // 2, workload.q_heads // 2),
        (workload.batch - 1, workload.q_heads - 1),
    ):
        head = (
            inputs[0][b, h],
            *(t[b, h * workload.kv_heads // workload.q_heads] for t in inputs[1:]),
        )
        exact, plain = (_attend(workload, head, b, h, rows, t) for t in (torch.float64, out.dtype))
        compare(out[b, h, rows], exact, plain)


def gradient_check(
    workload: Workload, inputs: Sequence[Tensor], d_out: Tensor
) -> Callable[[Sequence[Tensor]], None]:
    """The same for the last batch's last head of keys, and the heads of queries that share it."""
    b, group = workload.batch - 1, workload.q_heads // workload.kv_heads
    chunks = torch.arange(workload.q_len, device=d_out.device).split(2048)

    def reference(dtype: torch.dtype) -> list[Tensor]:
        leaves = [
            t[b, -heads:].detach().double().requires_grad_()
            for t, heads in zip(inputs, (group, 1, 1), strict=True)
        ]
        for member, rows in itertools.product(range(group), chunks):
            h = workload.q_heads - group + member
            out = _attend(
                workload, (leaves[0][member], leaves[1][0], leaves[2][0]), b, h, rows, dtype
            )
            torch.autograd.backward(out, d_out[b, h, rows].double(), inputs=leaves)
        return [cast(Tensor, leaf.grad) for leaf in leaves]

    expected = list(zip(reference(torch.float64), reference(d_out.dtype), strict=True))

    def check(gradients: Sequence[Tensor]) -> None:
        for ours, (exact, plain) in zip(gradients[:3], expected, strict=True):
            compare(ours[b, -len(exact) :], exact, plain)

    return check


def compare(ours: Tensor, exact: Tensor, plain: Tensor) -> None:
    error = (ours - exact).abs().max().item()
    allowed = 2 * (plain - exact).abs().max().item()
    allowed += _FLOOR[ours.dtype] * max(exact.abs().max().item(), 0.25)
    if not error <= allowed:
        raise WrongResultError(f"wrong result: error {error:.3g}, allowed {allowed:.3g}")


def flops(workload: Workload, device: str) -> int:
    """Only the pairs that the mask keeps count."""
    pairs = workload.q_len * workload.kv_len * workload.q_heads
    if workload.mask_mod is not None:
        heads = torch.arange(workload.q_heads if workload.mask_per_head else 1, device=device)
        keys = torch.arange(workload.kv_len, device=device)
        kept = sum(
            workload.mask_mod(heads[0], h, rows[:, None], keys).count_nonzero()
            for h in heads
            for rows in torch.arange(workload.q_len, device=device).split(2048)
        )
        pairs = int(kept) * workload.q_heads // len(heads)
    return 4 * workload.head_dim * workload.batch * pairs
