"""Launches so long that spare warps clear and round the query's sums while they run."""

import pytest
import torch

import foveate
from foveate import masks
from reference import deterministic, make_qkv

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

NARROW, WIDE = "dqkv-128x128-s3", "dqkv-128x64-s3"


def gradient_of(qkv, config, **options):
    """A function that gives the query's gradient, from scratch memory that held NaN."""
    q = qkv[0].requires_grad_()
    pin = config and {"config": config}
    out = foveate.flex_attention(q, *qkv[1:], enable_gqa=True, kernel_options=pin, **options)

    def gradient():
        torch.full((8 * q.numel(),), torch.nan, device="cuda")
        return torch.autograd.grad(out, q, out.detach(), retain_graph=True)[0]

    return gradient


def assert_same_sums(actual, expected):
    """They differ in the order of their additions, and so now and then in the last bit."""
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-9 * expected.std().item())


@pytest.mark.parametrize(
    ("sizes", "key_heads", "mask_mod", "config"),
    [
        ((40, 12, 333, 333, 64), 12, masks.causal, NARROW),
        ((40, 12, 333, 333, 64), 12, masks.causal, f"{NARROW},group=1"),
        ((40, 12, 333, 333, 64), 12, masks.causal, f"{NARROW},tiles=2"),
        ((70, 9, 205, 300, 36), 3, None, "dqkv-64x64-s4"),
        ((9, 16, 1100, 700, 128), 4, None, WIDE),
        ((3, 12, 4100, 4100, 72), 6, masks.sliding_window(700), WIDE),
        ((900, 2, 17, 200, 128), 2, None, WIDE),
    ],
)
def test_ragged_sums_equal_those_of_a_launch_over_the_queries(sizes, key_heads, mask_mod, config):
    qkv = make_qkv("cuda", *sizes, Hkv=key_heads)
    with deterministic():
        expected = gradient_of(qkv, None, mask_mod=mask_mod)()
    gradient = gradient_of(qkv, config, mask_mod=mask_mod)
    for _ in range(3):
        assert_same_sums(gradient(), expected)


def test_launches_that_share_the_card_do_not_wait_for_each_other():
    qkv, streams = make_qkv("cuda", 40, 12, 600), [torch.cuda.Stream() for _ in range(3)]
    expected, found = gradient_of(qkv, NARROW)(), []
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream):
            found.append(gradient_of([t.detach() for t in qkv], NARROW)())
    torch.cuda.synchronize()
    for gradient in found:
        assert_same_sums(gradient, expected)
