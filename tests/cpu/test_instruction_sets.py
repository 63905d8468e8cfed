import platform
from functools import partial

import pytest
import torch

import foveate
from foveate import _core, masks, scores
from reference import check, check_both_passes, make_qkv

FOR_BF16 = ["amx", "avx512_bf16"]
BUILT = (
    [*FOR_BF16, "avx512", "avx2", "baseline"] if platform.machine() == "x86_64" else ["baseline"]
)


@pytest.fixture(params=BUILT)
def isa(request):
    if request.param not in _core.cpu_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return request.param


def pinned(isa, **options):
    options |= {"enable_gqa": True, "return_lse": True, "kernel_options": {"config": isa}}
    return partial(foveate.flex_attention, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("E", "Ev"), [(64, 64), (5, 23), (512, 300)])
def test_attention(isa, dtype, E, Ev):
    qkv = make_qkv("cpu", 1, 4, 150, 211, E, Hkv=2, Ev=Ev, dtype=dtype)
    check(qkv, config=isa)
    check(qkv, scores.soft_cap(2.0), masks.sliding_window(90), config=isa, max_scores=True)


def test_every_remainder_of_the_register_blocks(isa):
    dtype = torch.bfloat16 if isa in FOR_BF16 else torch.float32
    for length in range(1, 66):
        qkv = make_qkv("cpu", 1, 1, length, 67 - length, 3, Ev=length, dtype=dtype)
        check_both_passes(pinned(isa), qkv)


@pytest.mark.parametrize(("L", "E"), [(40, 96), (700, 64), (700, 40)])
def test_gradients_and_layouts(isa, L, E):
    q, k, v = make_qkv("cpu", 2, 4, L, 331, E, Hkv=2)
    mask_mod = lambda b, h, q, kv: kv > q // 4
    by_token = lambda t: t.transpose(1, 2).contiguous().transpose(1, 2)
    for qkv in ([q, k, v], [by_token(q), k[:1], v.mT.contiguous().mT], [q, by_token(k), v[:1]]):
        check_both_passes(pinned(isa, mask_mod=mask_mod), qkv, mask_mod=mask_mod)


@pytest.mark.parametrize("slope", [0.05, 3.0, -3.0])
def test_scores_that_rise_or_fall_along_a_row(isa, slope):
    qkv = make_qkv("cpu", 1, 2, 70, 600)
    for max_scores in (False, True):
        check(qkv, lambda s, b, h, q, kv: s + slope * kv, config=isa, max_scores=max_scores)


def test_rows_past_the_end_reach_no_result(isa):
    padded = make_qkv("cpu", L=128)
    for tensor in padded:
        tensor[:, :, 77:] = torch.nan
    check_both_passes(pinned(isa), [tensor[:, :, :77] for tensor in padded])


def test_the_best_one_is_the_default():
    report = foveate.explain(*make_qkv("cpu"))
    assert report.config == report.configs[0]
    assert ("amx" in report.configs) == (report.config == "amx")
    report = foveate.explain(*make_qkv("cpu", dtype=torch.float32))
    assert report.config == next(name for name in BUILT[-3:] if name in report.configs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_thread_count_changes_no_bit(dtype):
    qkv, threads, results = make_qkv("cpu", L=500, dtype=dtype), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(foveate.flex_attention(*qkv, mask_mod=masks.causal))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
