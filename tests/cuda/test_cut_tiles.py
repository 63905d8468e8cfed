"""Tiles that start where documents do."""

import pytest
import torch

import foveate
from foveate import masks
from reference import check, make_qkv

CONFIGS = {64: "192x128-s2-smem-cut", 128: "128x128-s2-regs-cut", 256: "128x64-s2-regs-cut"}
on_hopper = lambda test: pytest.mark.gpu(pytest.mark.hopper(test))


def explain(mask_mod, length=4096, **options):
    q = torch.empty(64, dtype=torch.bfloat16).expand(1, 12, length, 64)
    return foveate.explain(q, q, q, mask_mod=mask_mod, arch="sm_90a", **options)


def same(ids, causal=False):
    if causal:
        return lambda b, h, q, kv: (ids[b, q] == ids[b, kv]) & (kv <= q)
    return lambda b, h, q, kv: ids[b, q] == ids[b, kv]


def test_only_a_mask_with_documents_can_be_cut():
    can_cut = lambda mask_mod: CONFIGS[64] in explain(mask_mod).configs
    assert can_cut(same(torch.zeros(1, 4096, dtype=torch.int32)))
    assert not can_cut(masks.sliding_window(300))


def test_causal_documents_of_narrow_heads_take_square_tiles():
    ids = torch.zeros(1, 65536, dtype=torch.int32)
    assert [explain(same(ids, causal), 65536).tile[0] for causal in (False, True)] == [192, 128]


def test_cut_tiles_are_not_split():
    options = {"config": CONFIGS[64] + ",splits=2"}
    with pytest.raises(ValueError, match="for cut tiles"):
        explain(same(torch.zeros(1, 4096, dtype=torch.int32)), kernel_options=options)


@on_hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("E", CONFIGS)
def test_each_batch_has_documents_of_its_own(E, causal):
    """One document, single tokens, short ones, and such as would use up a stretch's tiles."""
    for L, H in ((1, 2), (130, 2), (4300, 1)):
        at = torch.arange(L, device="cuda")
        drawn = (torch.rand(L, device="cuda") < 0.01).cumsum(0)
        ids = torch.stack([at * 0, at, drawn, at // 81, drawn % 7])
        qkv, sinks = make_qkv("cuda", 5, H, L, L, E, Hkv=1), torch.randn(H, device="cuda")
        check(qkv, mask_mod=same(ids, causal), sinks=sinks, config=CONFIGS[E])


@on_hopper
def test_other_terms_and_a_score():
    of_queries, of_keys = (torch.arange(n, device="cuda") * 9 // n for n in (900, 1300))
    keep, slopes = torch.rand(900, 1300, device="cuda") < 0.9, torch.rand(3, device="cuda")
    keep[200:700] = True
    mask_mod = lambda b, h, q, kv: (of_queries[q] == of_keys[kv]) & (kv <= 2 * q + 50 * h)
    score_mod = lambda score, b, h, q, kv: score + slopes[h] * keep[q, kv]
    qkv = make_qkv("cuda", 2, 3, 900, 1300, 64, Ev=40)
    check(qkv, score_mod, mask_mod=mask_mod, max_scores=True, config=CONFIGS[64])


@on_hopper
def test_they_drop_the_same_weights():
    ids = (torch.rand(2, 900, device="cuda") < 0.01).cumsum(1)
    qkv, outputs = make_qkv("cuda", 2, 2, 900, 900, 128), []
    for config in (CONFIGS[128], "128x128-s2-regs"):
        torch.manual_seed(0)
        options = {"dropout_p": 0.5, "kernel_options": {"config": config}}
        outputs.append(foveate.flex_attention(*qkv, mask_mod=same(ids), **options))
    torch.testing.assert_close(*outputs, atol=2e-2, rtol=2e-2)
