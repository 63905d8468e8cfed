"""Plain PyTorch on a workload: right answers for some rows, and the amount of work."""

from collections.abc import Sequence

import torch
from torch import Tensor

from foveate._bench.workloads import Workload

_FLOOR = {torch.float32: 3e-5, torch.bfloat16: 4e-3}


class WrongResultError(RuntimeError):
    pass


def _attend(
    workload: Workload, inputs: Sequence[Tensor], b: int, h: int, rows: Tensor, dtype: torch.dtype
) -> Tensor:
    q = inputs[0][b, h, rows].to(dtype)
    k, v = (t[b, h * workload.kv_heads // workload.q_heads].to(dtype) for t in inputs[1:])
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
        exact, plain = (
            _attend(workload, inputs, b, h, rows, t) for t in (torch.float64, out.dtype)
        )
        error = (out[b, h, rows] - exact).abs().max().item()
        allowed = 2 * (plain - exact).abs().max().item()
        allowed += _FLOOR[out.dtype] * max(exact.abs().max().item(), 0.25)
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
