import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import foveate
from reference import listed, make_qkv

pytestmark = pytest.mark.xdist_group("ranks")

ALL, BATCH, HEADS = Replicate(), Shard(0), Shard(1)


def agree(shape, placements, key_placements, B, H, Hkv, blocks=False, compiled=False):
    mesh = init_device_mesh("cpu", shape)
    qkv = make_qkv("cpu", B, H, 150, Hkv=Hkv, dtype=torch.float32)
    inputs = [*qkv, torch.randn(B, H), torch.randn(H)]
    mask_mod = lambda b, h, q, kv: (kv <= q) & (q - kv < 9 + 50 * b + 7 * h)
    mask = {"mask_mod": mask_mod}
    if blocks:
        mask = {"block_mask": listed(mask_mod, B, H, 150, 150, "cpu", 32)}

    def attend(q, k, v, slopes, sinks):
        score_mod = lambda score, b, h, q, kv: score + slopes[b, h] * (q - kv) / 50
        return foveate.flex_attention(
            q, k, v, score_mod, enable_gqa=True, return_lse=True, sinks=sinks, **mask
        )

    def run(attend, tensors):
        out, lse = attend(*[t.requires_grad_() for t in tensors])
        return out, lse, *torch.autograd.grad((out, lse), tensors, (out.detach(), lse.detach()))

    where = placements, key_placements, key_placements, [ALL] * len(shape), [BATCH] * len(shape)
    shards = [distribute_tensor(t, mesh, p) for t, p in zip(inputs, where, strict=True)]
    ours = run(
        torch.compile(attend, fullgraph=True, backend="aot_eager") if compiled else attend, shards
    )
    assert list(ours[0].placements) == placements
    for found, expected in zip(ours, run(attend, inputs), strict=True):
        torch.testing.assert_close(found.full_tensor(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "case",
    [
        ((4,), [BATCH], [BATCH], 5, 2, 2),
        ((4,), [HEADS], [HEADS], 2, 8, 4),
        ((4,), [HEADS], [HEADS], 2, 7, 7, True),
        ((4,), [HEADS], [ALL], 2, 4, 1),
        ((2, 2), [BATCH, HEADS], [BATCH, HEADS], 3, 4, 2, True),
        ((2, 2), [HEADS, HEADS], [HEADS, HEADS], 1, 4, 4),
        ((2, 2), [ALL, HEADS], [ALL, HEADS], 2, 4, 2, False, True),
    ],
)
def test_functions_see_global_batches_and_heads(pools, case):
    pools[4].run(agree, *case)


def dropout():
    mesh = init_device_mesh("cpu", (2, 2))
    eye = distribute_tensor(torch.eye(32).expand(2, 2, -1, -1), mesh, [BATCH, HEADS])
    kept = foveate.flex_attention(eye, eye, eye, dropout_p=0.5).full_tensor() > 0
    assert len(kept.view(4, -1).unique(dim=0)) == 4


def test_each_shard_drops_other_weights(pools):
    pools[4].run(dropout)


def bad_input():
    mesh, (q, k, _) = init_device_mesh("cpu", (2,)), make_qkv("cpu", H=6, Hkv=3)
    heads, batch, tokens = (distribute_tensor(q, mesh, [Shard(axis)]) for axis in (1, 0, 2))
    for error, message, query, key, sinks in [
        (ValueError, "context_parallel_attention", tokens, tokens, None),
        (ValueError, "Partial", DTensor.from_local(q, mesh, [Partial()]), heads, None),
        (ValueError, r"must have \(Shard\(dim=1\),\)", heads, batch, None),
        (ValueError, "divisible by 2 shards", heads, distribute_tensor(k, mesh, [HEADS]), None),
        (TypeError, "key must be a DTensor", heads, q, None),
        (TypeError, "sinks needs a gradient", heads, heads, torch.ones(6, requires_grad=True)),
        (ValueError, "whole query", heads, heads, torch.ones(3)),
    ]:
        with pytest.raises(error, match=message):
            foveate.flex_attention(query, key, key, enable_gqa=True, sinks=sinks)


def test_other_placements_are_refused(pools):
    pools[2].run(bad_input)
