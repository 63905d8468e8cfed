"""The backward route that stores the scores' gradients, in rounds of a few heads."""

import pytest
import torch

import foveate
from foveate import masks, scores
from reference import check_gradients, deterministic, make_qkv

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

PAIR, TALL = "dskv-64x64-s2-pair", "dskv-128x48-s4"


def with_gaps(b, h, q, kv):
    """Each head has other empty tiles, and the first queries meet no key."""
    return (q >= 200) & (kv <= q) & ((kv < 70) | ((q // 144 + kv // 128 + h + b) % 3 == 0))


def gradients(qkv, config, *score_mod, **options):
    """From memory that held NaN."""
    qkv = [t.detach().requires_grad_() for t in qkv]
    torch.manual_seed(0)
    out = foveate.flex_attention(
        *qkv, *score_mod, enable_gqa=True, kernel_options={"config": config}, **options
    )
    d_out = torch.randn_like(out)
    torch.full((8 * sum(t.numel() for t in qkv),), torch.nan, device="cuda")
    return torch.autograd.grad(out, qkv, d_out)


def assert_like_seven_matmuls(qkv, config, *score_mod, **options):
    """They differ in the order of their additions, and so now and then in the last bit."""
    seven = config.replace("dskv", "dkv").split(",")[0] + " + dq-128x32-s2"
    found, expected = (gradients(qkv, c, *score_mod, **options) for c in (config, seven))
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=2**-7 * theirs.std().item())


@pytest.mark.parametrize("mask_mod", [None, with_gaps])
@pytest.mark.parametrize(
    ("E", "Ev", "config", "dtype"),
    [(256, 256, PAIR, torch.bfloat16), (192, 128, TALL, torch.float16)],
)
def test_against_the_reference(E, Ev, config, dtype, mask_mod):
    qkv = make_qkv("cuda", 2, 4, 731, 650, E, Hkv=2, Ev=Ev, dtype=dtype)
    check_gradients(qkv, mask_mod=mask_mod, config=config)


@pytest.mark.parametrize(
    ("sizes", "key_heads", "value_size", "mask_mod", "config"),
    [
        ((1, 7, 2100, 2100, 256), 7, 256, masks.causal, PAIR),  # The last round is smaller.
        ((1, 7, 2100, 2100, 256), 7, 256, None, PAIR),
        ((3, 6, 3333, 3333, 192), 3, 128, with_gaps, TALL),
        ((2, 8, 4100, 4100, 192), 8, 128, masks.sliding_window(500), TALL),
        ((2, 8, 4100, 4100, 192), 8, 128, masks.causal, f"{TALL},tiles=2"),
        ((40, 9, 1, 300, 256), 3, 256, None, PAIR),
        ((900, 2, 17, 2, 256), 2, 256, None, PAIR),
        ((5, 3, 333, 1001, 181), 3, 99, masks.causal, TALL),
        ((2, 5, 1500, 1500, 128), 5, 128, with_gaps, "dskv-128x64-s4"),
    ],
)
def test_ragged_rounds(sizes, key_heads, value_size, mask_mod, config):
    qkv = make_qkv("cuda", *sizes, Hkv=key_heads, Ev=value_size)
    assert_like_seven_matmuls(qkv, config, mask_mod=mask_mod)


@pytest.mark.parametrize("block", [16, 32])
def test_steps_gathered_from_runs(block):
    keep = torch.rand(2, 4, 1500 // block + 1, 1500 // block + 1, device="cuda") < 0.2
    mask_mod = lambda b, h, q, kv: keep[b, h, q // block, kv // block]
    assert_like_seven_matmuls(make_qkv("cuda", 2, 4, 1500, E=256), PAIR, mask_mod=mask_mod)


def test_a_score_function_and_dropout():
    qkv = make_qkv("cuda", 2, 4, 1500, E=256)
    assert_like_seven_matmuls(qkv, PAIR, scores.soft_cap(5), mask_mod=masks.causal, dropout_p=0.2)


def test_keys_past_the_end_stay_out_of_the_query_gradient():
    """Their zeros would have a weight of exp(-lse), which overflows."""
    q, k, v = make_qkv("cuda", 1, 2, 100, 70, 256)
    check_gradients([q.abs() * 4, -k.abs() * 4, v], config=PAIR)


def test_it_repeats_bit_for_bit():
    qkv = make_qkv("cuda", 2, 8, 4100, E=192, Ev=128)
    with deterministic():
        first, second = (gradients(qkv, TALL, mask_mod=masks.causal) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_graph_replays_it():
    qkv = make_qkv("cuda", 1, 7, 2100, E=256)
    leaves, d_out = [t.requires_grad_() for t in qkv], torch.randn_like(qkv[0])

    def step():
        out = foveate.flex_attention(
            *leaves, mask_mod=masks.causal, kernel_options={"config": PAIR}
        )
        return torch.autograd.grad(out, leaves, d_out)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    d_out.normal_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))
