"""The rules' configurations against tuned ones, on shapes that the rules were not fitted to."""

import os
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import foveate
from foveate import masks
from foveate._bench import throughput
from foveate._bench.contenders import FOVEATE, TUNED, Contender
from foveate._bench.throughput import Measure, Row
from foveate._bench.workloads import Workload

SHAPES = {
    "llama_2k": Workload(8, 32, 8, 2048, 2048, 128, masks.causal),
    "llama_16k": Workload(1, 8, 2, 16384, 16384, 128, masks.causal),
    "chat_700": Workload(12, 28, 4, 700, 700, 128, masks.causal),
    "small_3k": Workload(6, 14, 2, 3000, 3000, 64, masks.causal),
    "vit": Workload(48, 16, 16, 577, 577, 64),
    "diffusion": Workload(1, 24, 24, 4608, 4608, 128),
    "phi": Workload(3, 32, 32, 2560, 2560, 96, masks.causal),
    "local_256": Workload(2, 8, 4, 6144, 6144, 256, masks.sliding_window(512)),
    "local_128": Workload(1, 32, 8, 12288, 12288, 128, masks.sliding_window(2048)),
    "decode": Workload(12, 64, 8, 1, 12000, 128),
}


def _contenders(
    backward: bool, workload: Workload, inputs: Sequence[Tensor], _: bool
) -> dict[str, Contender]:
    """Both are pinned, and the user's own results are neither read nor changed."""
    q, k, v = inputs
    options: dict[str, Any] = {"enable_gqa": True, "mask_mod": workload.mask_mod}
    attend = partial(foveate.flex_attention, q, k, v, **options)
    explain = partial(foveate.explain, q, k, v, backward=backward, **options)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FOVEATE_TUNING_FILE=str(Path(folder, "tuning.json"))),
        foveate.autotune(),
    ):
        default = explain().config
        if backward:
            leaf = q.detach().requires_grad_()
            forward = {"config": explain(backward=False).config}  # Pinned, so it is not tuned.
            out = foveate.flex_attention(leaf, k, v, kernel_options=forward, **options)
            out.backward(torch.randn_like(out))
        else:
            attend()
        configs = {FOVEATE: default, TUNED: explain().config}
    return {
        name: partial(attend, kernel_options={"config": config}) for name, config in configs.items()
    }


def _measure(
    workload: Workload, backward: bool, name: str, device: str, rounds: int, with_peers: bool
) -> Row:
    return throughput.measure(
        name, workload, device, rounds, with_peers, backward, partial(_contenders, backward)
    )


def workloads(device: str) -> dict[str, Measure]:
    if device == "cpu":
        raise ValueError("--tuned needs a GPU: the CPU's kernels have nothing to tune")
    return {
        f"{name}{suffix}": partial(_measure, workload, bool(suffix))
        for suffix in ("", "_backward")
        for name, workload in SHAPES.items()
        if not suffix or workload.q_len > 1
    }
