"""Launches with many more tasks than thread blocks, which relay the query's gradient."""

import contextlib

import pytest
import torch

import foveate
from foveate import masks
from reference import deterministic, make_qkv

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

NARROW, WIDE = "dqkv-128x128-s3-relay", "dqkv-128x64-s3-relay"
IN_EITHER_ORDER = pytest.mark.parametrize("order", [contextlib.nullcontext, deterministic])


def with_gaps(b, h, q, kv):
    """Some tiles of queries meet no key, some one tile of keys, and some several apart."""
    return (q >= 256) & (kv <= q) & ((kv < 70) | ((q // 256 + kv // 128 + h) % 3 == 0) & (b > 0))


def gradient_of(qkv, config, mask_mod=None):
    """A function that gives the query's gradient, from memory that held NaN."""
    q = qkv[0].detach().requires_grad_()
    options = {"enable_gqa": True, "mask_mod": mask_mod, "kernel_options": {"config": config}}
    out = foveate.flex_attention(q, *qkv[1:], **options)

    def gradient():
        torch.full((8 * q.numel(),), torch.nan, device="cuda")
        return torch.autograd.grad(out, q, out.detach(), retain_graph=True)[0]

    return gradient


def by_a_launch_over_the_queries(qkv, mask_mod=None):
    return gradient_of(qkv, "dkv-128x64-s2 + dq-128x64-s2", mask_mod)()


def assert_same_sums(actual, expected):
    """They differ in the order of their additions, and so now and then in the last bit."""
    torch.testing.assert_close(actual, expected, rtol=2**-7, atol=2**-9 * expected.std().item())


@IN_EITHER_ORDER
@pytest.mark.parametrize(
    ("sizes", "key_heads", "mask_mod", "config"),
    [
        ((40, 12, 333, 333, 64), 12, masks.causal, NARROW),
        ((40, 12, 333, 333, 64), 12, masks.causal, f"{NARROW},group=1"),
        ((70, 9, 205, 300, 36), 3, None, "dqkv-64x64-s3-relay"),
        ((9, 16, 1100, 700, 128), 4, None, WIDE),
        ((3, 12, 4100, 4100, 72), 6, masks.sliding_window(700), WIDE),
        ((900, 2, 17, 200, 128), 2, None, WIDE),
        ((2, 4, 5000, 5000, 128), 2, with_gaps, WIDE),
        ((1, 2, 9000, 9000, 128), 1, masks.causal, WIDE),
    ],
)
def test_ragged_sums_equal_those_of_a_launch_over_the_queries(
    sizes, key_heads, mask_mod, config, order
):
    qkv = make_qkv("cuda", *sizes, Hkv=key_heads)
    expected = by_a_launch_over_the_queries(qkv, mask_mod)
    with order():
        gradient = gradient_of(qkv, config, mask_mod)
        found = [gradient() for _ in range(3)]
    for each in found:
        assert_same_sums(each, expected)
        assert order is not deterministic or torch.equal(each, found[0])


@pytest.mark.parametrize("config", [WIDE, "dqkv-128x64-s3", "dkv-128x64-s2 + dq-128x64-s2"])
@pytest.mark.parametrize("key_batches", [1, 3])
def test_heads_that_take_each_step_in_turn(config, key_batches):
    """Those do whose mask is the same. The second mask only seems to differ among them."""
    q, k, v = make_qkv("cuda", 3, 6, 2100, E=128, Hkv=2)
    leaves = [t.requires_grad_() for t in (q, k[:key_batches], v[:key_batches])]
    alike, ones = lambda b, h, q, kv: with_gaps(b, 0, q, kv), torch.ones(6, device="cuda") > 0
    found = []
    for mask_mod in (alike, lambda b, h, q, kv: alike(b, h, q, kv) & ones[h]):
        out = foveate.flex_attention(
            *leaves, enable_gqa=True, mask_mod=mask_mod, kernel_options={"config": config}
        )
        found.append(torch.autograd.grad(out, leaves, q.detach()))
    for interleaved, in_rows in zip(*found, strict=True):
        assert_same_sums(interleaved, in_rows)


def test_a_grid_that_is_not_persistent():
    qkv = make_qkv("cuda", 40, 12, 333)
    found = gradient_of(qkv, f"{NARROW},tiles=2", masks.causal)()
    assert_same_sums(found, by_a_launch_over_the_queries(qkv, masks.causal))


@IN_EITHER_ORDER
def test_launches_that_share_the_card_do_not_wait_for_each_other(order):
    qkv, streams = make_qkv("cuda", 40, 12, 600), [torch.cuda.Stream() for _ in range(3)]
    expected, found = by_a_launch_over_the_queries(qkv), []
    torch.cuda.synchronize()
    for stream in streams * 3:
        with torch.cuda.stream(stream), order():
            found.append(gradient_of(qkv, NARROW)())
    torch.cuda.synchronize()
    for gradient in found:
        assert_same_sums(gradient, expected)
