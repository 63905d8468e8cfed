import platform

import pytest
import torch

import foveate
from foveate import _core, masks, scores
from reference import check, make_qkv

BUILT = ["avx512", "avx2", "baseline"] if platform.machine() == "x86_64" else ["baseline"]


@pytest.fixture(params=BUILT)
def isa(request):
    if request.param not in _core.cpu_instruction_sets():
        pytest.skip(f"this processor has no {request.param}")
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("E", "Ev"), [(64, 64), (5, 23), (512, 300)])
def test_attention(isa, dtype, E, Ev):
    qkv = make_qkv("cpu", 1, 4, 150, 211, E, Hkv=2, Ev=Ev, dtype=dtype)
    check(qkv, config=isa)
    check(qkv, scores.soft_cap(2.0), masks.sliding_window(90), config=isa, max_scores=True)


def test_every_remainder_of_the_register_blocks(isa):
    for length in range(1, 66):
        check(
            make_qkv("cpu", 1, 1, length, 67 - length, 3, Ev=length, dtype=torch.float32),
            config=isa,
        )


def test_the_best_one_is_the_default():
    report = foveate.explain(*make_qkv("cpu"))
    assert report.config == next(name for name in BUILT if name in report.configs)


def test_the_thread_count_changes_no_bit():
    qkv, threads, results = make_qkv("cpu", L=500, dtype=torch.float32), torch.get_num_threads(), []
    try:
        for count in (1, 2, 5):
            torch.set_num_threads(count)
            results.append(foveate.flex_attention(*qkv, mask_mod=masks.causal))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
