from functools import partial

import pytest
import torch
from torch.nn.functional import max_pool2d

from foveate import masks, seer
from reference import check_both_passes, make_qkv


def check_targets(qkv, block_size, scale=0.3):
    q, k = qkv[0].double(), qkv[1].double()
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT * scale
    causal = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    weights = scores.masked_fill(~causal, -torch.inf).softmax(-1).nan_to_num()
    pooled = max_pool2d(weights, block_size, ceil_mode=True)
    expected = (pooled / pooled.sum(-1, keepdim=True)).nan_to_num().float()
    targets = seer.attention_with_targets(*qkv, block_size=block_size, scale=scale)[1]
    torch.testing.assert_close(targets, expected, atol=1e-30, rtol=2e-3)


@pytest.mark.parametrize("block_size", [16, 48, 64, 256])
def test_ragged_targets(device, block_size):
    for L, S in ((333, 333), (1, 700), (70, 455), (400, 131)):
        check_targets(make_qkv(device, 2, 4, L, S, Hkv=2), block_size)


@pytest.mark.parametrize(("E", "block_size"), [(64, 32), (128, 64), (128, 128), (256, 64)])
def test_targets_over_several_waves(device, E, block_size):
    heads = 24 if device == "cuda" else 1
    check_targets(make_qkv(device, 2, heads, 1100, E=E), block_size, scale=0.1)


@pytest.mark.parametrize("scale", [-0.2, 0.0])
def test_any_scale(device, scale):
    check_targets(make_qkv(device), 64, scale)


def test_one_huge_score_takes_a_whole_row(device):
    q, k, v = make_qkv(device, 1, 1, 512)
    q[..., 0], k[0, 0, 70, 0] = 16, 256
    targets = seer.attention_with_targets(q, k, v)[1]
    assert targets[0, 0, 2:].tolist() == [[0, 1, 0, 0, 0, 0, 0, 0]] * 6


def test_the_output_and_its_gradients(device):
    q, k, v = make_qkv(device, 2, 4, 150, 290, Hkv=2)
    attend = partial(seer.attention_with_targets, scale=0.2)
    check_both_passes(attend, [q, k[:1], v], mask_mod=masks.shifted(masks.causal, 140), scale=0.2)
    assert not attend(q.requires_grad_(), k, v)[1].requires_grad


@pytest.mark.parametrize(("B", "L", "S"), [(0, 9, 9), (2, 0, 9), (2, 9, 0)])
def test_empty_inputs(device, B, L, S):
    out, targets = seer.attention_with_targets(*make_qkv(device, B, 2, L, S))
    assert (out.shape, targets.shape) == ((B, 2, L, 64), (B, 2, min(L, 1), min(S, 1)))


def test_the_operator_can_be_traced(device):
    qkv = [t.requires_grad_() for t in make_qkv(device, L=70, S=100)]
    torch.library.opcheck(torch.ops.foveate.attention_with_targets, (*qkv, 32, None))
    compiled = torch.compile(seer.attention_with_targets, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*qkv), seer.attention_with_targets(*qkv)))


def test_bad_input():
    with pytest.raises(ValueError, match="block_size is 40 but must be a multiple of 16"):
        seer.attention_with_targets(*make_qkv("cpu"), block_size=40)
    with pytest.raises(ValueError, match="key"):
        seer.attention_with_targets(*make_qkv("cpu", H=3, Hkv=2))
