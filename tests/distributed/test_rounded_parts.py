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
    inputs = [*sharing(dtype), torch.tensor([-torch.inf, -9])]
    for across, alone in errors(inputs, layout, mask_mod=MASKS[mask]):
        assert across < 2 * alone + 1e-4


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
