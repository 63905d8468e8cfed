"""The kernels for sm_80 and later, against SDPA's FlashAttention 2."""

import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import foveate
from foveate._bench import throughput
from foveate._bench.contenders import FOVEATE, Contender, sdpa
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload
from foveate._bench.workloads import workloads as usual_workloads


def _contenders(
    workload: Workload, inputs: Sequence[Tensor], with_peers: bool
) -> dict[str, Contender]:
    q, k, v = inputs
    calls: dict[str, Contender] = {
        FOVEATE: partial(
            foveate.flex_attention, q, k, v, enable_gqa=True, mask_mod=workload.mask_mod
        )
    }
    # FlashAttention 2 takes no fp32.
    flash = q.dtype != torch.float32
    if with_peers:
        backend = SDPBackend.FLASH_ATTENTION if flash else SDPBackend.EFFICIENT_ATTENTION
        calls["SDPA"] = partial(sdpa, backend, workload, q, k, v)
    return calls


def _measure(
    workload: Workload, backward: bool, name: str, device: str, rounds: int, with_peers: bool
) -> Row:
    with mock.patch.dict(os.environ, FOVEATE_PORTABLE=os.environ.get("FOVEATE_PORTABLE", "1")):
        return throughput.measure(name, workload, device, rounds, with_peers, backward, _contenders)


def workloads(device: str) -> dict[str, Measure]:
    if device == "cpu":
        raise ValueError("--portable needs a GPU")
    usual = usual_workloads(device)
    shapes = {name: usual[name] for name in ("causal", "dim64", "dim256")}
    shapes["fp32"] = dataclasses.replace(usual["causal"], batch=1, dtype=torch.float32)
    rows: dict[str, Measure] = {
        f"{name}{suffix}": partial(_measure, workload, bool(suffix))
        for suffix in ("", "_backward")
        for name, workload in shapes.items()
    }
    return rows | {"decode": partial(_measure, usual["decode"], False)}
