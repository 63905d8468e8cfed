"""Context parallelism where the steps' rounded results would not do."""

import pytest
import torch
import torch.distributed as dist

import foveate
from foveate import masks
from foveate.distributed import context_parallel_attention
from reference import attention, make_qkv

pytestmark = pytest.mark.xdist_group("ranks")

LENGTH = 300
MASKS = {
    "dense": None,
    "causal": masks.causal,  # Some steps have no keys.
    "others": lambda b, h, q, kv: kv // 150 != q // 150,  # No rank sees its own.
}


def tokens(layout):
    ends = {"even": dist.get_world_size(), "uneven": [0, 1, 170][-(dist.get_world_size() - 1) :]}
    return torch.arange(LENGTH).tensor_split(ends[layout])[dist.get_rank()]


def errors(inputs, layout, make_score=None, **options):
    """Of the output and each gradient against fp64: across the ranks, and on one device. The
    inputs are query, key, value, sinks, and those of `make_score`."""
    mine, d_out = tokens(layout), torch.randn_like(inputs[0]).bfloat16()

    def run(attend, tensors, rows=slice(None)):
        tensors = [
            (t[:, :, rows] if t.dim() == 4 else t).detach().requires_grad_() for t in tensors
        ]
        score_mod = make_score and make_score(*tensors[4:])
        out = attend(*tensors[:3], score_mod=score_mod, sinks=tensors[3], **options)
        return out.detach(), *torch.autograd.grad(out, tensors, d_out[:, :, rows].to(out))

    def joined(part):
        whole = part.double()
        if part.dim() == 4:
            whole = whole.new_zeros(d_out.shape).index_copy(2, mine, whole)
        dist.all_reduce(whole)
        return whole

    across = [joined(part) for part in run(context_parallel_attention, inputs, mine)]
    if dist.get_rank() != 0:
        return []
    alone = run(foveate.flex_attention, inputs)
    exact = run(lambda *t, **named: attention(*t, **named)[0], [t.double() for t in inputs])
    return [
        [((found - right).norm() / right.norm().clamp(min=1e-3)).item() for found in both]
        for right, *both in zip(exact, across, alone, strict=True)
    ]


def sharing(dtype, size=10):
    torch.manual_seed(0)  # All ranks must draw the same sequence.
    q, k, v = make_qkv("cpu", 1, 2, LENGTH, E=32, dtype=dtype)
    return [q, *[t + size * torch.randn_like(t[0, 0, 0]) for t in (k, v)]]


def share_a_large_part(mask, layout, dtype):
    """The parts of the query's gradient are large and cancel, unless a sink takes some weight."""
    for sink, times in [(-torch.inf, 10), (-9.0, 2)]:
        found = errors([*sharing(dtype), torch.full([2], sink)], layout, mask_mod=MASKS[mask])
        for (across, alone), allowed in zip(found, [2, times, 2, 2, 2], strict=False):
            assert across <= allowed * alone + 1e-5, found


@pytest.mark.parametrize(
    ("mask", "layout", "dtype"),
    [
        ("dense", "uneven", torch.float16),
        ("causal", "even", torch.bfloat16),
        ("others", "even", torch.bfloat16),
    ],
)
def test_keys_and_values_share_a_large_part(ranks, mask, layout, dtype):
    ranks.run(share_a_large_part, mask, layout, dtype)


def with_dropout():
    mine, (q, k, v) = tokens("even"), sharing(torch.bfloat16)

    def attend(*tensors):
        torch.manual_seed(1)
        return context_parallel_attention(*[t[:, :, mine] for t in tensors], dropout_p=0.02)

    eye = torch.eye(LENGTH).bfloat16().expand(1, 2, -1, -1)
    keep = torch.cat([attend(0 * q, k, columns) > 0 for columns in eye.chunk(2, 3)], 3)
    out, exact_q = attend(q.requires_grad_(), k, v), q.detach().double().requires_grad_()
    exact = attention(exact_q[:, :, mine], k.double(), v.double(), dropout=keep / 0.98)[0]
    d_out = torch.randn_like(out)
    out.backward(d_out)
    exact.backward(d_out.double())
    assert (q.grad - exact_q.grad).norm() < 0.03 * exact_q.grad.norm()


def test_a_shared_part_with_dropout(pools):
    pools[2].run(with_dropout)


def far_rows(fill, mask, layout, dtype, bound):
    """As under a padding mask that is added. The sum is rounded to fp32 on both sides."""
    bias = torch.zeros(LENGTH, LENGTH)
    bias[200:270] = fill  # Some ranks have no such row.
    sink = fill if abs(fill) < 1e10 else 0  # Beyond, the reference's own lse is too coarse.
    inputs = [*sharing(dtype, 0), torch.tensor([-torch.inf, sink]), bias]
    added = lambda bias: lambda s, b, h, q, kv: s.float() + bias[q, kv].float()
    found = errors(inputs, layout, added, mask_mod=MASKS[mask])
    assert all(error < bound for both in found for error in both), found


@pytest.mark.parametrize(
    ("fill", "mask", "layout", "dtype", "bound"),
    [
        (-1e4, "causal", "even", torch.float32, 3e-4),
        (-1e7, "others", "even", torch.bfloat16, 1e-2),
        (torch.finfo(torch.float32).min, "dense", "uneven", torch.float32, 3e-4),
        (1e9, "causal", "uneven", torch.bfloat16, 1e-2),
    ],
)
def test_rows_whose_scores_are_all_far_from_zero(ranks, fill, mask, layout, dtype, bound):
    ranks.run(far_rows, fill, mask, layout, dtype, bound)


def huge_products():
    mine, (q, k, v) = tokens("even"), sharing(torch.float32, 0)
    q[..., 100:, :], k[..., 0] = 0, -(2.0**20)
    q[..., 100:, 0] = 2.0**20
    out, aux = context_parallel_attention(
        *[t[:, :, mine] for t in (q, k, v)], scale=0.3, mask_mod=lambda b, h, q, kv: q > 120,
        return_aux=foveate.AuxRequest(lse=True, max_scores=True),
    )  # fmt: skip
    exact = attention(q.double(), k.double(), v.double(), None, lambda b, h, q, kv: q > 120, 0.3)
    for found, expected in zip((out, *aux), exact, strict=True):
        torch.testing.assert_close(found, expected[:, :, mine].float())


def test_huge_products_beside_rows_without_keys(ranks):
    ranks.run(huge_products)
