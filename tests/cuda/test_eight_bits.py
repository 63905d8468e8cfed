"""Which calls run in 8 bits, and what only those kernels have."""

import pytest
import torch

import foveate
from faults import check_fault
from foveate import masks
from paged_batches import Batch
from paged_batches import explain as explain_paged
from reference import attention, make_qkv


def explain(L=4096, E=128, dtype=torch.bfloat16, arch="sm_90a", **options):
    q = torch.empty(1, 1, 1, E, dtype=dtype).expand(2, 8, L, E)
    return foveate.explain(q, q, q, arch=arch, **{"precision": "fp8"} | options)


@pytest.mark.parametrize(("E", "mask_mod"), [(128, None), (256, masks.causal)])
def test_they_compile(E, mask_mod):
    report = explain(E=E, mask_mod=mask_mod)
    assert report.precision == "fp8"
    assert "matmuls: int8 and e4m3" in str(report)
    assert not report.serialized_matmuls
    assert report.spilled_bytes <= 64


def test_small_blocks_with_a_score_and_dropout_compile():
    table = torch.rand(128, 128) < 0.3
    report = explain(
        score_mod=lambda s, b, h, q, kv: s.tanh(),
        mask_mod=lambda b, h, q, kv: table[q // 32, kv // 32],
        dropout_p=0.1,
    )
    assert (report.precision, report.tile) == ("fp8", (64, 32))
    assert not report.serialized_matmuls


def test_the_backward_pass_compiles_and_runs_in_16_bits():
    report = explain(L=256, E=64, backward=True)
    assert (report.backend, report.precision) == ("hopper", None)


def test_pages_of_any_size_and_an_e4m3_cache_run_in_eight_bits():
    batch = Batch("cpu", [(200, 300)], page=7)
    caches = [cache.to(torch.float8_e4m3fn) for cache in batch.caches]
    report = explain_paged(batch, "sm_90a", caches, key_scale=1.0, value_scale=1.0, precision="fp8")
    assert (report["backend"], report["precision"]) == ("hopper", "fp8")


@pytest.mark.parametrize(
    "options",
    [{"precision": None}, {"arch": None}, {"arch": "sm_80"}, {"L": 64}, {"E": 512}],
    ids=str,
)
def test_explain_says_where_it_stays_in_16_bits(options):
    report = explain(**options)
    assert report.precision is None
    assert "matmuls: 16 bits or more" in str(report)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize(("E", "part"), [(E, part) for E in (64, 128, 256) for part in range(2)])
def test_each_layout(E, part):
    qkv = make_qkv("cuda", 2, 4, 700, 1500, E, Hkv=2)
    options = {
        "mask_mod": lambda b, h, q, kv: kv <= q + 800,
        "enable_gqa": True,
        "precision": "fp8",
    }
    exact = attention(*[t.double() for t in qkv], mask_mod=options["mask_mod"])[0]
    configs = foveate.explain(*qkv, **options).configs
    for config in configs[part::23]:
        for splits in ("", ",splits=3"):
            out = foveate.flex_attention(
                *qkv, kernel_options={"config": config + splits}, **options
            )
            assert ((out - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.1, config + splits


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_graph_replays_on_new_inputs():
    qkv, graph = make_qkv("cuda", E=128), torch.cuda.CUDAGraph()
    attend = lambda: foveate.flex_attention(*qkv, mask_mod=masks.causal, precision="fp8")
    attend()
    with torch.cuda.graph(graph):
        out = attend()
    for tensor in qkv:
        tensor.mul_(3).add_(1)
    graph.replay()
    assert torch.equal(out, attend())


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_wide_table_takes_little_scratch_and_too_many_shared_keys_are_refused():
    requests, pages = 128, 8192
    cache = torch.zeros(1, 16, 8, 128, dtype=torch.bfloat16, device="cuda")
    q = cache.new_zeros(requests, 8, 65, 128)
    table = torch.zeros(requests, pages, dtype=torch.int32, device="cuda")
    attend = lambda keys: foveate.paged_attention(
        q, cache, cache, table, table.new_full((requests,), keys), precision="fp8"
    )
    torch.cuda.reset_peak_memory_stats()
    assert not attend(100).any()
    assert torch.cuda.max_memory_allocated() < 2 << 30
    check_fault("cuda", lambda: attend(8192), ValueError, "at most 524288 keys", "paged_attention")
