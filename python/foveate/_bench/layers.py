"""One attention layer of each model that selects its keys, trained through Transformers.

The layer has its projections and its indexer, random weights and the real model's sizes.
"""

import contextlib
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import foveate
from foveate._bench import kernels, models
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.throughput import Measure, Row, time_in_turns


class Layer(NamedTuple):
    model_type: str
    sizes: dict[str, Any]  # Beyond its configuration's defaults.
    fewer_keys: dict[str, int]  # For the check, so that a short sequence leaves keys out.


_REST = {"vocab_size": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_REST |= {"num_hidden_layers": 1, "intermediate_size": 16, "moe_intermediate_size": 16}
_DENSE, _SPARSE = {"mlp_layer_types": ["dense"]}, {"layer_types": ["full_attention"]}
_QWEN = _SPARSE | {
    "num_attention_heads": 24, "num_experts": 16, "partial_rotary_factor": 0.25,
    "indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}  # fmt: skip
_MINIMAX = _DENSE | {"layer_types": ["minimax_m3_sparse"], "dense_intermediate_size": 16}


def _v4(kind: str) -> Layer:
    sizes = {"layer_types": [kind], "mlp_layer_types": ["moe"], "n_routed_experts": 8}
    return Layer("deepseek_v4", sizes, {"index_topk": 32})


LAYERS = {
    "deepseek_v32": Layer("deepseek_v32", _DENSE, {"index_topk": 128}),
    "deepseek_v4_selected": _v4("compressed_sparse_attention"),
    "deepseek_v4_all": _v4("heavily_compressed_attention"),
    "glm_moe_dsa": Layer("glm_moe_dsa", _DENSE, {"index_topk": 128}),
    "glm5_next": Layer("glm5_next_text", _DENSE | _SPARSE, {"index_topk": 128}),
    "hy_v4": Layer("hy_v4", _DENSE, {"index_topk": 128}),
    "axk2": Layer("axk2", _DENSE, {"index_topk": 128}),
    "minimax_m3": Layer("minimax_m3_vl_text", _MINIMAX, {"index_topk_blocks": 2}),
    "qwen4_exp": Layer("qwen4_exp_text", _QWEN, {"indexer_budget": 128}),
}


class _CalledError(Exception):
    """Holds a call's arguments."""


def _stop(*args: Any, **kwargs: Any) -> None:
    raise _CalledError(args, kwargs)


def _arguments_at_stop(call: Contender) -> tuple[Any, ...]:
    try:
        with torch.no_grad():
            call()
    except _CalledError as called:
        return called.args
    raise RuntimeError("the model did not reach its attention")


def _model(model_type: str, sizes: dict[str, Any], device: str) -> Any:
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.for_model(model_type, **_REST | sizes)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModel.from_config(config, attn_implementation="eager", dtype=torch.bfloat16)


def _forward(model: Any, length: int) -> tuple[Contender, Tensor]:
    """The layer's call as the model makes it, and its input, which is noise."""
    layer, tokens = model.layers[0].self_attn, torch.full((1, length), 3, device=model.device)
    with layer.register_forward_pre_hook(_stop, with_kwargs=True):
        (_, args, kwargs), _ = _arguments_at_stop(partial(model, tokens, use_cache=False))
    torch.manual_seed(0)
    like = args[0] if args else kwargs.pop("hidden_states")
    states = torch.randn_like(like, requires_grad=True)
    return partial(layer, states, *args[1:], **kwargs), states


def _training(model: Any, length: int) -> Contender:
    forward, states = _forward(model, length)

    def step() -> tuple[Tensor, Tensor | None]:
        model.zero_grad()
        states.grad, out = None, forward()[0]
        out.backward(states.detach())
        return out.detach(), states.grad

    return step


def _check(model: Any, length: int) -> None:
    expected = _training(model, length)()
    for pair in zip(_training(foveate.hf.accelerate(model), length)(), expected, strict=True):
        models.compare(*pair)


def _peak(call: Contender) -> int:
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated()


def _memory_of_attention(model: Any, length: int) -> dict[str, int]:
    """Of both passes of the registered function. Its results and their gradients are no scratch."""
    from transformers import AttentionInterface

    attend, (forward, _) = AttentionInterface()["foveate"], _forward(model, length)
    with contextlib.ExitStack() as stack:
        stack.callback(foveate.hf.register)
        AttentionInterface.register("foveate", _stop)
        args, kwargs = _arguments_at_stop(forward)
    heads = list({id(t): t.requires_grad_() for t in args[1:4] if t.numel()}.values())
    lists = [t for t in tree_leaves((args[4:], kwargs)) if type(t) is Tensor and t.dim() > 2]
    inputs, before = sum(t.nbytes for t in (*heads, *lists)), torch.cuda.memory_allocated()
    results = []

    def both_passes() -> None:
        out = attend(*args, **kwargs)[0]
        results.extend([out, torch.ones_like(out)])
        results.extend(torch.autograd.grad(out, heads, results[1]))

    scratch = _peak(both_passes) - before - sum(t.nbytes for t in results)
    return {"attention's inputs": inputs, "its scratch": scratch}


def measure(
    layer: Layer,
    length: int,
    name: str,
    device: str,
    rounds: int,
    _: bool,
    *,
    by_kernel: bool = False,
) -> Row:
    model_type, sizes, fewer_keys = layer
    _check(_model(model_type, sizes | fewer_keys, device), min(length, 1024))
    model = foveate.hf.accelerate(_model(model_type, sizes, device))
    row, step = Row(name, "tokens/s", length, in_geomean=False), _training(model, length)
    if device == "cuda":
        row.bytes = {"peak": _peak(step)}
    timer = partial(models.wall_seconds, repeat=1)
    row.seconds = time_in_turns({FOVEATE: step}, device, rounds, timer=timer)
    if by_kernel:
        row.kernels = {FOVEATE: kernels.by_kernel(step, device)}
    if device == "cuda":
        row.bytes |= _memory_of_attention(model, length)
    return row


def workloads(device: str, by_kernel: bool = False) -> dict[str, Measure]:
    models.require_transformers("--layers")
    length = 256 if device == "cpu" else 128 << 10
    return {
        name: partial(measure, layer, length, by_kernel=by_kernel) for name, layer in LAYERS.items()
    }
