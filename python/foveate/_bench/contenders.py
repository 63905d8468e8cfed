"""The calls that are timed against each other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import config as functorch_config
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as pytorch
from torch.nn.functional import scaled_dot_product_attention

import foveate
from foveate._bench.workloads import Workload

FOVEATE = "Foveate"  # With the block mask that FlexAttention gets.
FROM_FUNCTION = "Foveate, mask_mod="
DETERMINISTIC = "Foveate, deterministic"
TUNED = "tuned"
FLEX = "FlexAttention"

Contender = Callable[[], Any]


def sdpa(backend: SDPBackend, workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For a dense or causal workload."""
    causal, grouped = workload.mask_mod is not None, workload.q_heads != workload.kv_heads
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def contenders(
    workload: Workload, inputs: Sequence[Tensor], with_peers: bool
) -> dict[str, Contender]:
    q, k, v = inputs
    score_mod, mask_mod, grouped = (
        workload.score_mod,
        workload.mask_mod,
        workload.q_heads != workload.kv_heads,
    )
    blocks = None
    if mask_mod is not None:
        heads = workload.q_heads if workload.mask_per_head else None
        blocks = foveate.create_block_mask(
            mask_mod, None, heads, workload.q_len, workload.kv_len, q.device, workload.block_size
        )
    calls: dict[str, Contender] = {
        FOVEATE: lambda: foveate.flex_attention(q, k, v, score_mod, blocks, enable_gqa=grouped)
    }
    if mask_mod is not None:
        calls[FROM_FUNCTION] = lambda: foveate.flex_attention(
            q, k, v, score_mod, enable_gqa=grouped, mask_mod=mask_mod
        )
    if not with_peers:
        return calls

    torch.compiler.reset()  # Past its limit of recompilations, Dynamo would run it uncompiled.
    compiled: Any = torch.compile(pytorch.flex_attention, dynamic=False)
    # With PyTorch's defaults, these two do not compile.
    hints = {"num_stages": 2} if workload.learned else {}
    if workload.block_size < 128:
        hints = {"BLOCK_M": workload.block_size, "BLOCK_N": workload.block_size}
    calls[FLEX] = lambda: compiled(
        q, k, v, score_mod, blocks, enable_gqa=grouped, kernel_options=hints
    )

    if score_mod is None and mask_mod in (None, foveate.masks.causal):
        backend = SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION
        calls["cuDNN" if q.is_cuda else "SDPA"] = functools.partial(
            sdpa, backend, workload, q, k, v
        )
    return calls


def backward_contenders(
    forward: dict[str, Contender], leaves: Sequence[Tensor], d_out: Tensor
) -> dict[str, Contender]:
    """Each runs its forward pass once, and then the backward pass at every call."""
    functorch_config.donated_buffer = False  # It would allow only one backward pass.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]

    def backward_of(call: Contender, deterministic: bool = False) -> Contender:
        once = functools.cache(call)

        def backward() -> tuple[Tensor, ...]:
            out = once()
            torch.use_deterministic_algorithms(deterministic)
            try:
                # A model hands over to autograd's thread once, not for each layer.
                with torch.autograd.set_multithreading_enabled(False):
                    return torch.autograd.grad(out, leaves, d_out, retain_graph=True)
            finally:
                torch.use_deterministic_algorithms(False)

        return backward

    calls = {name: backward_of(call) for name, call in forward.items() if name != FROM_FUNCTION}
    if d_out.is_cuda and TUNED not in forward:
        calls[DETERMINISTIC] = backward_of(forward[FOVEATE], deterministic=True)
    return calls
