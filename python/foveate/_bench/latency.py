"""What a caller waits for on the host."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
import timeit

import torch

import foveate
from foveate._bench.contenders import contenders
from foveate._bench.workloads import Workload


def host_seconds(with_peers: bool) -> dict[str, float]:
    """For each call on a causal input so small that the GPU keeps up."""
    tiny, calls = Workload(1, 2, 2, 256, 256, 64, foveate.masks.causal), 200
    seconds = {}
    for contender, call in contenders(tiny, tiny.inputs("cuda"), with_peers).items():
        call()
        runs = timeit.repeat(call, setup=torch.cuda.synchronize, number=calls, repeat=11)
        seconds[contender] = sorted(runs)[len(runs) // 2] / calls
    return seconds


def first_call_seconds(tuned: bool = False) -> float:
    """In a new process with empty caches. With `tuned`, both passes are tuned."""
    with tempfile.TemporaryDirectory() as folder:
        empty = {"FOVEATE_CACHE_DIR": folder, "FOVEATE_TUNING_FILE": "", "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", __name__, *(["tuned"] if tuned else [])]
        return float(subprocess.check_output(command, env=os.environ | empty))


def _first_call(tuned: bool) -> float:
    q, k, v = (t.requires_grad_(tuned) for t in Workload(4, 16, 16, 4096, 4096, 128).inputs("cuda"))
    mask_mod = foveate.masks.documents(torch.arange(4096, device="cuda") // 700)
    torch.cuda.synchronize()
    start = time.perf_counter()
    with foveate.autotune() if tuned else contextlib.nullcontext():
        out = foveate.flex_attention(q, k, v, foveate.scores.soft_cap(30), mask_mod=mask_mod)
        if tuned:
            out.backward(q.detach())
    torch.cuda.synchronize()
    return time.perf_counter() - start


if __name__ == "__main__":
    print(_first_call("tuned" in sys.argv))
