"""Tall tiles that hold several heads, or a share of the keys."""

import pytest
import torch

import foveate
from foveate import masks
from paged_batches import Batch
from paged_batches import explain as explain_paged
from reference import check, make_qkv


def explain(B, H, Hkv, L, S, E, mask_mod=None):
    q, k = (
        torch.empty(1, 1, 1, E, dtype=torch.bfloat16).expand(B, h, n, E)
        for h, n in ((H, L), (Hkv, S))
    )
    return foveate.explain(q, k, k, mask_mod=mask_mod, enable_gqa=True, arch="sm_90a")


def blocks(device, groups, heads, length, size):
    table = torch.rand(groups, *[-(-length // size)] * 2, device=device) < 0.3
    return lambda b, h, q, kv: table[h // heads, q // size, kv // size]


def test_heads_share_a_tile_only_if_their_masks_are_alike():
    assert explain(1, 32, 8, 1024, 1024, 128, blocks("cpu", 8, 4, 1024, 32)).packed_heads == 4
    assert explain(1, 32, 8, 1024, 1024, 128, blocks("cpu", 32, 1, 1024, 32)).packed_heads == 1


def test_a_narrow_window_takes_few_queries_of_several_heads():
    window = lambda b, h, q, kv: (kv <= q) & (q - kv < 128)
    report = explain(2, 64, 8, 8192, 8192, 64, window)
    assert (report.config, report.tile) == ("192x64-s3-smem-h4", (48, 16))


def test_a_last_wave_that_is_nearly_empty_is_avoided():
    chunk = lambda b, h, q, kv: kv <= q + 19840
    assert explain(1, 48, 12, 320, 20160, 64, chunk).packed_heads == 4
    tall = explain(1, 48, 48, 320, 20160, 64, chunk)
    assert tall.tile[0] > 64
    assert tall.splits > 1


@pytest.mark.parametrize(("E", "queries"), [(64, 48), (128, 32)])
def test_paged_prefill_takes_few_queries_of_several_heads(E, queries):
    report = explain_paged(Batch("cpu", [(80, 300)] * 40, H=32, Hkv=8, E=E), "sm_90a")
    assert (report["packed_heads"], report["tile"]) == (4, (queries, 128))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("heads", [9, 12, 18])
def test_paged_prefill_in_tiles_that_do_not_divide_a_segment(heads):
    sizes = [(700, 1500), (1, 90), (49, 49), (97, 3000), (129, 200)] * 3
    Batch("cuda", sizes, H=heads, Hkv=3).check(mask_mod=masks.sliding_window(1000))


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "E", "config"),
    [
        (4, 128, "192x80-s2-smem-h4"),
        (8, 128, "128x128-s2-regs-h4"),
        (6, 64, "192x64-s3-smem-h6"),
        (2, 256, "128x64-s2-regs-h2"),
    ],
)
def test_documents_with_a_score_and_sinks(heads, E, config):
    ids = (torch.rand(3, 1100, device="cuda") < 0.01).cumsum(1)
    slopes, sinks = torch.rand(2, 2 * heads, device="cuda")
    mask_mod = lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (kv <= q)
    score_mod = lambda score, b, h, q, kv: score - 0.02 * slopes[h] * (q - kv)
    for L in (1100, 70):
        qkv = make_qkv("cuda", 3, 2 * heads, L, 1100, E, Hkv=2)
        check(qkv, score_mod, mask_mod=mask_mod, sinks=sinks, config=config)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("size", "heads"), [(64, 2), (32, 8), (16, 8), (16, 2)])
def test_small_blocks_for_each_key_head(size, heads):
    qkv = make_qkv("cuda", 2, 3 * heads, 1500, 1500, 128, Hkv=3)
    mask_mod = blocks("cuda", 3, heads, 1500, size)
    assert foveate.explain(*qkv, mask_mod=mask_mod, enable_gqa=True).packed_heads > 1
    check(qkv, mask_mod=mask_mod)


@pytest.mark.gpu
@pytest.mark.hopper
def test_packed_heads_drop_the_same_weights():
    qkv, outputs = make_qkv("cuda", 2, 8, 500, 500, 128, Hkv=2), []
    for config in ("128x128-s2-regs-h4", "128x128-s2-regs"):
        torch.manual_seed(0)
        options = {"dropout_p": 0.5, "kernel_options": {"config": config}, "enable_gqa": True}
        outputs.append(foveate.flex_attention(*qkv, mask_mod=masks.causal, **options))
    torch.testing.assert_close(*outputs, atol=2e-2, rtol=2e-2)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("E", "config"), [(128, "128x128-s2-regs-h4,splits=3"), (64, "192x128-s2-smem,splits=9")]
)
def test_tall_tiles_split_their_keys(E, config):
    qkv, sinks = make_qkv("cuda", 2, 8, 230, 900, E, Hkv=2), torch.randn(8, device="cuda")
    check(qkv, mask_mod=lambda b, h, q, kv: kv <= 5 * q - 100, sinks=sinks, config=config)
