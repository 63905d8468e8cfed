"""What a caller waits for on the host."""

import contextlib
import functools
import importlib.util
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit

import torch

import foveate
from foveate._bench.contenders import FOVEATE, FROM_FUNCTION, Contender, contenders
from foveate._bench.workloads import Workload

DECODE, DECODE_SDPA = "A decode step in Transformers", "The same with its sdpa"


def host_calls(device: str, with_peers: bool) -> dict[str, Contender]:
    """Causal, on an input so small that a GPU keeps up."""
    length = 256 if device == "cuda" else 2
    tiny = Workload(1, 2, 2, length, length, 64, foveate.masks.causal)
    q, k, v = tiny.inputs(device)
    given = contenders(tiny, (q, k, v), with_peers)
    return {
        "A ready mask": given.pop(FROM_FUNCTION),
        "A lambda": lambda: foveate.flex_attention(q, k, v, mask_mod=lambda b, h, i, j: i >= j),
        "A block mask": given.pop(FOVEATE),
        **given,
    }


def decode_calls(device: str) -> dict[str, Contender]:
    """One layer's attention in a 1B Llama, with the mask that each gets from `generate`."""
    if importlib.util.find_spec("transformers") is None:
        return {}
    from transformers import AttentionInterface, DynamicCache
    from transformers.masking_utils import create_causal_mask
    from transformers.models.llama.configuration_llama import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaAttention

    foveate.hf.register()
    keys = 300 if device == "cuda" else 2
    q, k, v = Workload(1, 32, 8, 1, keys, 64).inputs(device)
    unpadded = torch.ones(1, keys, dtype=torch.int64, device=device)
    positions = torch.tensor([[keys - 1]], device=device)

    def call_of(name: str) -> Contender:
        sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
        config = LlamaConfig.from_dict({"hidden_size": 64, **sizes})
        config._attn_implementation = name
        layer, cache = LlamaAttention(config, 0).eval(), DynamicCache()
        cache.update(k[:, :, 1:], v[:, :, 1:], 0)
        mask = create_causal_mask(config, q[:, 0], unpadded, cache, positions)
        return functools.partial(
            AttentionInterface()[name], layer, q, k, v, mask,
            dropout=0.0, scaling=layer.scaling, position_ids=positions, use_cache=True,
        )  # fmt: skip

    return {DECODE: call_of("foveate"), DECODE_SDPA: call_of("sdpa")}


def host_seconds(device: str, with_peers: bool) -> dict[str, float]:
    """The median for each call. They take turns, so that all meet the same noise."""
    calls = host_calls(device, with_peers) | decode_calls(device)
    wait = torch.cuda.synchronize if device == "cuda" else "pass"
    repeats, runs = 100, {name: list[float]() for name in calls}
    for _ in range(21):
        for name, call in calls.items():
            call()
            runs[name].append(timeit.timeit(call, setup=wait, number=repeats) / repeats)
    return {name: statistics.median(seconds) for name, seconds in runs.items()}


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
