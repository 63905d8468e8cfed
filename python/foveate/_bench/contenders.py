"""The calls that are timed against each other."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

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
FA3 = "FlashAttention 3"
FLASH_MLA = "FlashMLA"
PYTORCH = "PyTorch"  # Gather and matmul, or matmul and top-k.

Contender = Callable[[], Any]


def sdpa(backend: SDPBackend, workload: Workload, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For a dense or causal workload."""
    causal, grouped = workload.mask_mod is not None, workload.grouped
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=grouped)


def block_mask(workload: Workload, device: torch.device) -> pytorch.BlockMask | None:
    if workload.mask_mod is None:
        return None
    batch = workload.batch if workload.mask_per_batch else None
    heads = workload.q_heads if workload.mask_per_head else None
    return foveate.create_block_mask(
        workload.mask_mod,
        batch,
        heads,
        workload.q_len,
        workload.kv_len,
        device,
        workload.block_size,
    )


def _flex_with_sinks(sinks: Tensor, *arguments: Any, **options: Any) -> Tensor:
    attend: Any = pytorch.flex_attention
    out, aux = attend(*arguments, **options, return_aux=pytorch.AuxRequest(lse=True))
    return cast(Tensor, (out * (aux.lse - sinks[:, None]).sigmoid()[..., None]).to(out.dtype))


def flex(
    workload: Workload, inputs: Sequence[Tensor], blocks: pytorch.BlockMask | None, **hints: Any
) -> Contender:
    """Compiled FlexAttention."""
    arguments = *inputs, workload.score_mod, blocks
    attend: Any = pytorch.flex_attention
    if workload.sinks is not None:
        attend, arguments = _flex_with_sinks, (workload.sinks, *arguments)
    compiled = torch.compile(attend, dynamic=False)
    return functools.partial(
        compiled, *arguments, enable_gqa=workload.grouped, kernel_options=hints
    )


def contenders(
    workload: Workload, inputs: Sequence[Tensor], with_peers: bool
) -> dict[str, Contender]:
    q, k, v = inputs
    score_mod, mask_mod, grouped = workload.score_mod, workload.mask_mod, workload.grouped
    blocks = block_mask(workload, q.device)
    calls: dict[str, Contender] = {
        FOVEATE: lambda: foveate.flex_attention(q, k, v, score_mod, blocks, enable_gqa=grouped)
    }
    if mask_mod is not None:
        calls[FROM_FUNCTION] = lambda: foveate.flex_attention(
            q, k, v, score_mod, enable_gqa=grouped, mask_mod=mask_mod
        )
    if not with_peers:
        return calls

    torch.compiler.reset()  # Past its limit of recompilations, Dynamo would stop compiling.
    # With PyTorch's defaults, these two do not compile.
    hints = {"num_stages": 2} if workload.learned else {}
    if workload.block_size < 128:
        hints = {"BLOCK_M": workload.block_size, "BLOCK_N": workload.block_size}
    calls[FLEX] = flex(workload, inputs, blocks, **hints)

    if score_mod is None and mask_mod in (None, foveate.masks.causal):
        backend = SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION
        calls["cuDNN" if q.is_cuda else "SDPA"] = functools.partial(
            sdpa, backend, workload, q, k, v
        )
    return calls


def captured(call: Contender) -> Contender:
    """The call as the replay of a CUDA graph, which the first call captures."""

    @functools.cache
    def capture() -> tuple[torch.cuda.CUDAGraph, Any]:
        call()  # Nothing may compile during a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            return graph, call()

    def replay() -> Any:
        graph, out = capture()
        graph.replay()
        return out

    return replay


def allow_repeated_backward() -> None:
    """Before FlexAttention's forward pass compiles."""
    functorch_config.donated_buffer = False


def backward_of(
    call: Contender, leaves: Sequence[Tensor], d_out: Tensor, deterministic: bool = False
) -> Contender:
    """Runs the forward pass once, and then the backward pass at every call."""
    once = functools.cache(call)

    def backward() -> tuple[Tensor, ...]:
        out = once()
        if not out.requires_grad:
            raise NotImplementedError("it has no backward pass")
        torch.use_deterministic_algorithms(deterministic)
        try:
            # A model hands over to autograd's thread once, not for each layer.
            with torch.autograd.set_multithreading_enabled(False):
                return torch.autograd.grad(out, leaves, d_out, retain_graph=True)
        finally:
            torch.use_deterministic_algorithms(False)

    return backward


def backward_contenders(
    forward: dict[str, Contender], leaves: Sequence[Tensor], d_out: Tensor
) -> dict[str, Contender]:
    allow_repeated_backward()
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    calls = {
        name: backward_of(call, leaves, d_out)
        for name, call in forward.items()
        if name != FROM_FUNCTION
    }
    if d_out.is_cuda and TUNED not in forward:
        calls[DETERMINISTIC] = backward_of(forward[FOVEATE], leaves, d_out, deterministic=True)
    return calls
