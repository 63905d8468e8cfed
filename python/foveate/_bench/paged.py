"""Paged attention, beside the same keys in dense tensors."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import foveate
from foveate._bench import throughput
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload
from foveate._bench.workloads import workloads as dense_workloads

DENSE = "without pages"


def _contenders(
    page: int, workload: Workload, inputs: Sequence[Tensor], _: bool
) -> dict[str, Contender]:
    q, k, v = inputs
    table = torch.randperm(workload.batch * workload.kv_len // page, device=q.device)
    caches = [t.transpose(1, 2).reshape(len(table), page, -1, t.shape[3]) for t in (k, v)]
    caches = [cache[table.argsort()].contiguous() for cache in caches]
    lengths = torch.full([workload.batch], workload.kv_len, dtype=torch.int32, device=q.device)
    paged = q, *caches, table.int().view(workload.batch, -1), lengths
    return {
        FOVEATE: partial(foveate.paged_attention, *paged, mask_mod=workload.mask_mod),
        DENSE: partial(
            foveate.flex_attention, q, k, v, enable_gqa=True, mask_mod=workload.mask_mod
        ),
    }


def _measure(workload: Workload, page: int, name: str, device: str, rounds: int, _: bool) -> Row:
    return throughput.measure(
        name, workload, device, rounds, False, False, partial(_contenders, page)
    )


def workloads(device: str) -> dict[str, Measure]:
    if device == "cuda":
        shapes = dense_workloads(device)
        decode, prefill = shapes["decode"], shapes["gqa"]
    else:
        decode = Workload(8, 32, 8, 1, 4096, 128)
        prefill = Workload(1, 8, 2, 4096, 4096, 64, foveate.masks.causal)
    rows = {f"decode_{page}": partial(_measure, decode, page) for page in (16, 1, 256)}
    return rows | {f"prefill_{page}": partial(_measure, prefill, page) for page in (16, 1)}
