"""The kernels for paged attention's short requests: their shares, groups and pieces."""

import random

import pytest
import torch

import foveate
from foveate import masks
from paged_batches import Batch, explain
from reference import assert_close, deterministic

E4M3 = torch.float8_e4m3fn


def share(batch, requests, keys, first=0):
    """Gives the requests the pages that the first of them has for these keys."""
    entries = slice(first // batch.page, keys // batch.page)
    batch.table[requests[1:], entries] = batch.table[requests[0], entries].clone()


def short_only(batch, **options):
    """As `check`, with no launch for long requests."""
    attend, longest = batch.attend, max(queries for queries, _ in batch.sizes)
    batch.attend = lambda *given, **named: attend(*given, max_query_len=longest, **named)
    batch.check(**options)


@pytest.mark.gpu
@pytest.mark.parametrize(("H", "Hkv"), [(8, 2), (7, 1), (40, 40), (160, 1)])
def test_lengths_that_differ_a_thousandfold(H, Hkv):
    draw = random.Random(0)
    sizes = [(1, 20000), *[(1, draw.choice([0, 1, 63, 64, 65, 200])) for _ in range(40)], (1, 900)]
    short_only(Batch("cuda", sizes, H=H, Hkv=Hkv), mask_mod=masks.causal)


@pytest.mark.gpu
@pytest.mark.parametrize("longest", [4, 5, 9, 16, 32])
def test_every_number_of_strips(longest):
    sizes = [(longest, 3000), (1, 70), (longest, 3), (longest - 1, 500), (2, 129)]
    short_only(Batch("cuda", sizes), mask_mod=masks.causal)


@pytest.mark.gpu
def test_a_tree_of_speculative_tokens():
    batch = Batch("cuda", [(7, keys) for keys in (7, 66, 1000, 4099)])
    tree = torch.rand(4, 7, 7, device="cuda").tril() > 0.5
    first = batch.lengths - 7

    def mask_mod(b, h, q, kv):
        in_tree = tree[b, (q - first[b]).clamp(0, 6), (kv - first[b]).clamp(0, 6)]
        return (kv < first[b]) | (kv == q) | in_tree

    batch.check(packed=False, mask_mod=mask_mod)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "page"), [(1, 16), (1, 1), (3, 48)])
def test_groups_that_share_to_different_depths(queries, page):
    """More requests than a group or a cohort holds, some of which leave early or never join."""
    draw = random.Random(0)
    sizes = [(queries, draw.randrange(1536, 1700)) for _ in range(270)]
    sizes[5], sizes[40] = (queries, 300), (queries + 1, 1600)
    batch = Batch("cuda", sizes, page)
    share(batch, [0, 5], 288)
    share(batch, [0, *range(2, 5), *range(6, 20), *range(30, 270)], 768)
    share(batch, [0, 2, 3, 9, 255, 256, 257], 1536)
    share(batch, [20, 21, 22], 1200, first=48)
    slopes = torch.rand(270, device="cuda") / 500
    score_mod = lambda s, b, h, q, kv: s - (q - kv) * slopes[b]
    short_only(batch, mask_mod=masks.causal, score_mod=score_mod)


@pytest.mark.gpu
def test_a_shared_page_that_one_request_must_not_see():
    batch = Batch("cuda", [(1, 2000)] * 40)
    share(batch, list(range(40)), 1984)
    hidden = torch.tensor([-1, -1, 700, -1, 0] * 8, device="cuda")
    short_only(batch, mask_mod=lambda b, h, q, kv: kv != hidden[b])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("E", "Ev", "dtype"),
    [(72, 40, torch.bfloat16), (256, 256, torch.bfloat16), (8, 136, torch.float16)],
)
def test_head_sizes(E, Ev, dtype):
    batch = Batch("cuda", [(2, 1500), (1, 77), (16, 300)], E=E, Ev=Ev, dtype=dtype)
    short_only(batch, sinks=torch.randn(8, device="cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize(("E", "Ev", "dtype"), [(128, 128, torch.bfloat16), (48, 80, torch.half)])
def test_every_finite_e4m3_value_is_read_exactly(E, Ev, dtype):
    batch = Batch("cuda", [(1, 1)] * 256, page=1, H=2, E=E, Ev=Ev, dtype=dtype)
    values = torch.randint(256, batch.caches[1].shape, device="cuda", dtype=torch.uint8)
    values = values.masked_fill(values % 128 == 127, 1).view(E4M3)
    keys = batch.caches[0].to(E4M3)
    out, lse = batch.attend(caches=[keys, values], key_scale=1.0, value_scale=1.0, scale=1.0)
    pages = batch.table[:, 0].long()
    assert torch.equal(out, values.to(dtype)[pages, 0])
    products = (batch.query.double() * keys.double()[pages, 0]).sum(-1)
    assert_close(lse, products, products.float(), torch.float32)


@pytest.mark.gpu
def test_fixed_cuts_follow_from_the_request_alone():
    batch = Batch("cuda", [(1, 40000), (3, 9000), (16, 2000), *[(1, 700)] * 30])
    with deterministic():
        batch.check(mask_mod=masks.causal)
        together = batch.attend(mask_mod=masks.causal)[0]
        for request in range(4):
            alone = foveate.paged_attention(
                batch.query[batch.rows(request)].transpose(0, 1)[None],
                *batch.caches,
                batch.table[request, None],
                batch.lengths[request, None],
                mask_mod=masks.causal,
            )
            assert torch.equal(alone[0].transpose(0, 1), together[batch.rows(request)])


@pytest.mark.gpu
def test_replays_beside_a_prefill_agree():
    batch = Batch("cuda", [*[(1, 3000)] * 20, (700, 2500), (4, 100), (90, 90)])
    expected = batch.attend(mask_mod=masks.causal)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = [[t.clone() for t in batch.attend(mask_mod=masks.causal)] for _ in range(5)]
    for _ in range(50):
        graph.replay()
        assert all(all(map(torch.equal, each, expected)) for each in found)


@pytest.mark.parametrize(("arch", "e4m3"), [("sm_90a", False), ("sm_80", True)])
def test_the_kernels_compile(arch, e4m3):
    batch = Batch("cpu", [(1, 300)] * 20, page=1, E=128)
    options = {"caches": [c.to(E4M3) for c in batch.caches], "key_scale": 1.0, "value_scale": 1.0}
    report = explain(batch, arch, **options if e4m3 else {})
    assert (report["backend"], report["spilled_bytes"]) == ("decode", 0)
    assert "<i64>" not in report["source"]
