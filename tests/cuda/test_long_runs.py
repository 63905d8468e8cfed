"""What a server meets: many threads, processes and calls, and a full GPU."""

import gc
import os
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import foveate
from foveate import masks
from reference import check, check_gradients, make_qkv

pytestmark = pytest.mark.gpu


def test_eight_threads_on_their_own_streams():
    def work(thread):
        with torch.cuda.stream(torch.cuda.Stream()):
            qkv = make_qkv("cuda", 2, 8, 500 + 50 * thread)
            mask_mod = masks.sliding_window(100 + 40 * thread)
            first = foveate.flex_attention(*qkv, mask_mod=mask_mod)
            again = [foveate.flex_attention(*qkv, mask_mod=mask_mod) for _ in range(100)]
            assert all(torch.equal(out, first) for out in again)
            return qkv, mask_mod, first

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, range(8)))
    for qkv, mask_mod, out in results:
        check(qkv, mask_mod=mask_mod)
        assert torch.equal(out, foveate.flex_attention(*qkv, mask_mod=mask_mod))


PROGRAM = """
import multiprocessing, foveate
from reference import check_gradients, make_qkv

work = lambda: check_gradients(make_qkv("cuda", 4, 8, 500), mask_mod=foveate.masks.causal)
processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(8)]
for process in processes:
    process.start()
for process in processes:
    process.join()
print(*[process.exitcode for process in processes])
"""


@pytest.mark.xdist_group("large")
def test_eight_processes_on_one_cold_cache(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    settings = {"FOVEATE_CACHE_DIR": str(tmp_path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    environment = {**os.environ, **settings, "PYTHONPATH": paths}
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)
    assert output.split() == ["0"] * 8


def test_ever_new_closures_and_lengths_leave_memory_flat():
    q = torch.randn(1, 2, 4096, 64, device="cuda", dtype=torch.bfloat16)

    def usage_after(calls):
        for call in calls:
            rows, keys = q[:, :, : 1 + call % 61], q[:, :, : 400 + call % 3691]
            foveate.flex_attention(rows, keys, keys, mask_mod=masks.sliding_window(1 + call))
        torch.cuda.synchronize()
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return pages * resource.getpagesize(), torch.cuda.memory_allocated(), foveate.stats()

    before, after = usage_after(range(10_000)), usage_after(range(10_000, 110_000))
    assert after[0] - before[0] < 2 << 20
    assert after[1:] == before[1:]


@pytest.mark.parametrize("fails_in", ["result", "scratch"])
def test_running_out_of_memory_is_pytorchs_error_and_passes(fails_in):
    qkv = make_qkv("cuda", 4, 8, 500)
    check_gradients(qkv, mask_mod=masks.causal)
    huge = qkv[0][:1, :1, :1].expand(64, 64, 2**20, 64)
    # Overlapping rows that start at odd addresses take little memory, but must be copied.
    keys = torch.zeros(2**23, device="cuda").bfloat16().as_strided(huge.shape, (1, 1, 1, 1))
    with pytest.raises(torch.OutOfMemoryError):
        foveate.flex_attention(huge if fails_in == "result" else huge[:, :, :1], keys, keys)
    check_gradients(qkv, mask_mod=masks.causal)
