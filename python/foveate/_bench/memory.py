"""The GPU memory that a call takes beyond its results."""

import torch

import foveate
from foveate._bench.blocks import long_documents
from foveate._bench.contenders import Contender
from foveate._bench.indexers import index_inputs
from foveate._bench.workloads import Workload


def _scratch_bytes(call: Contender) -> int:
    torch.cuda.reset_peak_memory_stats()
    results = call()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return scratch


def _of_backward(length: int) -> int:
    q, k, v = (t.requires_grad_() for t in Workload(1, 4, 4, length, length, 128).inputs("cuda"))
    out = foveate.flex_attention(q, k, v, mask_mod=foveate.masks.sliding_window(1024))
    return _scratch_bytes(lambda: torch.autograd.grad(out, (q, k, v), out, retain_graph=True))


def backward_scratch() -> dict[str, int]:
    return {f"backward pass, 4 heads of {n}K tokens": _of_backward(n << 10) for n in (32, 128, 512)}


def indexer_scratch() -> dict[str, int]:
    q, k, weights, _ = index_inputs("cuda", 128 << 10, 128 << 10)
    return {
        "indexer, 128K queries and keys": _scratch_bytes(
            lambda: foveate.indexer_topk(q, k, weights, 2048)
        )
    }


def plan_scratch() -> dict[str, int]:
    length = 2**20
    q, k, v = Workload(1, 4, 4, length, length, 128).inputs("cuda")
    mask_mod = long_documents(length, "cuda")
    return {
        "forward pass, documents, 4 heads of 1M tokens": _scratch_bytes(
            lambda: foveate.flex_attention(q, k, v, mask_mod=mask_mod)
        )
    }
