"""Plain PyTorch on a workload: right answers for some rows, and the amount of work."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from foveate._bench.workloads import Workload

_FLOOR = {torch.float32: 3e-5, torch.bfloat16: 4e-3}
_EIGHT_BITS = 0.07


class WrongResultError(RuntimeError):
    pass


class GradientCheck(Protocol):
    def __call__(self, gradients: Sequence[Tensor], peer: bool = False) -> None: ...


def _sampled_rows(workload: Workload, device: torch.device) -> Tensor:
    return torch.linspace(0, workload.q_len - 1, min(workload.q_len, 97), device=device).long()


def _chunks(workload: Workload, device: torch.device | str) -> Sequence[Tensor]:
    """All rows, so few at a time that their scores take at most 512 MiB in fp64."""
    count = max(1, min(2048, 2**26 // workload.kv_len))
    return list(torch.arange(workload.q_len, device=device).split(count))


def _attend(
    workload: Workload, inputs: Sequence[Tensor], b: int, h: int, rows: Tensor, dtype: torch.dtype
) -> Tensor:
    """`inputs` are one head's. In fp64 nothing is dropped, which gives dropout's mean."""
    q, k, v = inputs[0][..., rows, :].to(dtype), inputs[1].to(dtype), inputs[2].to(dtype)
    at = (
        rows.new_tensor(b),
        rows.new_tensor(h),
        rows[:, None],
        torch.arange(workload.kv_len, device=k.device),
    )
    scores = (q @ k.mT).to(torch.promote_types(dtype, torch.float32)) * workload.head_dim**-0.5
    if workload.score_mod is not None:
        scores = workload.score_mod(scores, *at)
    if workload.mask_mod is not None:
        scores = scores.masked_fill(~workload.mask_mod(*at), -torch.inf)
    weights = scores.softmax(-1)
    if workload.sinks is not None:
        weights = weights * (scores.logsumexp(-1, keepdim=True) - workload.sinks[h]).sigmoid()
    if dtype != torch.float64:
        weights = torch.dropout(weights, workload.dropout_p, train=True)
    return torch.matmul(weights.to(dtype), v).double()


@torch.no_grad()
def check(
    workload: Workload,
    inputs: Sequence[Tensor],
    out: Tensor,
    peer: bool = False,
    tangents: Sequence[Tensor] = (),
    eight_bits: bool = False,
) -> None:
    """Sampled rows may be twice as far from fp64 as plain PyTorch is, plus a floor for rounding.

    With `tangents` of the inputs, `out` is the output's. In 8 bits, the error's norm counts.
    """
    rows = _sampled_rows(workload, out.device)

    def expected(b: int, h: int, dtype: torch.dtype) -> Tensor:
        def head_of(qkv: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return qkv[0][b, h], *(t[b, h * workload.kv_heads // workload.q_heads] for t in qkv[1:])

        def attend(*head: Tensor) -> Tensor:
            return _attend(workload, head, b, h, rows, dtype)

        if not tangents:
            return attend(*head_of(inputs))
        return cast(Tensor, torch.func.jvp(attend, head_of(inputs), head_of(tangents))[1])

    for b, h in (
        (0, 0),
        (workload.batch // 2, workload.q_heads // 2),
        (workload.batch - 1, workload.q_heads - 1),
    ):
        ours, exact = out[b, h, rows], expected(b, h, torch.float64)
        if not eight_bits:
            _judge(workload, ours, exact, expected(b, h, out.dtype), peer)
        elif not (error := (ours - exact).norm() / exact.norm()) <= _EIGHT_BITS * (1 + peer):
            raise WrongResultError(f"wrong result: an error of {error:.1%}")


def gradient_check(workload: Workload, inputs: Sequence[Tensor], d_out: Tensor) -> GradientCheck:
    """The same for the last batch's last head of keys, and the heads of queries that share it."""
    b, group = workload.batch - 1, workload.q_heads // workload.kv_heads
    chunks = _chunks(workload, d_out.device)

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
    bias_check = _bias_check(workload, inputs, d_out)

    def check(gradients: Sequence[Tensor], peer: bool = False) -> None:
        ends: list[int | None] = [None] * 3
        if peer and workload.pattern is not None and workload.pattern.valid is not None:
            ends[1:] = [int(workload.pattern.valid[b])] * 2  # FlashAttention skips the padding.
        for ours, (exact, plain), end in zip(gradients[:3], expected, ends, strict=True):
            _judge(workload, ours[b, -len(exact) :, :end], exact[:, :end], plain[:, :end], peer)
        if bias_check is not None:
            bias_check(gradients[3], peer)

    return check


def _bias_check(
    workload: Workload, inputs: Sequence[Tensor], d_out: Tensor
) -> Callable[[Tensor, bool], None] | None:
    """For a learned `bias[h, q, kv]`: sampled rows of the last head, summed over the batch."""
    if workload.attn_mask is None or not workload.attn_mask.requires_grad:
        return None
    rows, head = _sampled_rows(workload, d_out.device), [t.detach()[:, -1] for t in inputs]
    bias = workload.attn_mask.detach()[0, -1, rows].double().requires_grad_()
    biased = dataclasses.replace(workload, score_mod=lambda score, *_: score + bias)

    def reference(dtype: torch.dtype) -> Tensor:
        out = _attend(biased, head, 0, workload.q_heads - 1, rows, dtype)
        return torch.autograd.grad(out, bias, d_out[:, -1, rows].double())[0].to(dtype)

    exact, plain = reference(torch.float64), reference(d_out.dtype)
    return lambda gradient, peer: _judge(workload, gradient[-1, rows], exact, plain, peer)


def _judge(workload: Workload, ours: Tensor, exact: Tensor, plain: Tensor, peer: bool) -> None:
    """A peer need only show that it computes the same thing: to refuse it would flatter Foveate."""
    if not workload.dropout_p:
        compare(ours, exact, plain, slack=4 if peer else 1)
        return
    # Each draws its own weights to drop, so only the size of the noise can agree.
    noise = ((ours - exact).abs().median() / (plain - exact).abs().median()).item()
    if not 0.8 <= noise <= 1.25:
        raise WrongResultError(f"wrong result: {noise:.3g} times the noise of PyTorch's dropout")


def compare(ours: Tensor, exact: Tensor, plain: Tensor, slack: float = 1) -> None:
    error = (ours - exact).abs().max().item()
    allowed = 2 * (plain - exact).abs().max().item()
    allowed = slack * (allowed + _FLOOR[ours.dtype] * max(exact.abs().max().item(), 0.25))
    if not error <= allowed:
        raise WrongResultError(f"wrong result: error {error:.3g}, allowed {allowed:.3g}")


def flops(workload: Workload, device: str) -> int:
    """Only the pairs that the mask keeps count."""
    pairs = workload.batch * workload.q_heads * workload.q_len * workload.kv_len
    if workload.mask_mod is not None:
        batches = torch.arange(workload.batch if workload.mask_per_batch else 1, device=device)
        heads = torch.arange(workload.q_heads if workload.mask_per_head else 1, device=device)
        keys = torch.arange(workload.kv_len, device=device)
        kept = sum(
            workload.mask_mod(b, h, rows[:, None], keys).expand(len(rows), -1).count_nonzero()
            for b, h in itertools.product(batches, heads)
            for rows in _chunks(workload, device)
        )
        pairs = int(kept) * workload.batch // len(batches) * workload.q_heads // len(heads)
    return 2 * (workload.head_dim + workload.out_dim) * pairs
