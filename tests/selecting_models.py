"""Small forms of the models that select their keys. Each keeps 8 or so for a query."""

import copy
import functools

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import foveate
from tiny_models import DECODER, build

# With few heads many scores would be exactly 0, and PyTorch breaks ties in no fixed order.
_INDEXER = {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 8}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MLA = {name: size for name, size in DECODER.items() if name != "head_dim"} | _INDEXER
_MLA |= {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 24, "v_head_dim": 24}
_MLA |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "mlp_layer_types": ["dense"] * 2}
_SHARING = {"indexer_types": ["full", "shared"]}
_SPARSE = {"layer_types": ["full_attention"] * 2}  # Their configurations rename it.
_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
_VISION |= {"out_hidden_size": 64, "projection_intermediate_size": 16}
SELECTING = {
    "deepseek_v32": _MLA | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 80},
    "glm_moe_dsa": _MLA | _SHARING,
    "hy_v4": _MLA | _SHARING,
    "axk2": _MLA,
    "glm5_next": {
        "text_config": _MLA | _SHARING | _SPARSE | {"qk_rope_head_dim": 0, "index_kpool": 4},
        "vision_config": _VISION,
    },
    "qwen4_exp_text": DECODER | _EXPERTS | _SPARSE | {
        "num_experts": 2, "shared_expert_intermediate_size": 16, "hc_lowrank": 8,
        "indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "minimax_m3_vl_text": DECODER | {
        "layer_types": ["minimax_m3_sparse", "full_attention"], "mlp_layer_types": ["dense"] * 2,
        "dense_intermediate_size": 16, "rotary_dim": 8, "index_n_heads": 2, "index_head_dim": 16,
        "index_block_size": 8, "index_topk_blocks": 2,
    },
    "deepseek_v4": DECODER | _INDEXER | _EXPERTS | {
        "num_hidden_layers": 3, "num_key_value_heads": 1, "n_routed_experts": 2, "q_lora_rank": 16,
        "o_lora_rank": 16, "o_groups": 2, "sliding_window": 6, "index_topk": 3,
        "hc_sinkhorn_iters": 2, "mlp_layer_types": ["moe"] * 3,
        "layer_types": [
            "compressed_sparse_attention", "heavily_compressed_attention", "sliding_attention",
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    },
}  # fmt: skip


@functools.cache
def _eager(name):
    kind = AutoModelForImageTextToText if name == "glm5_next" else AutoModelForCausalLM
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        model = build(name, SELECTING[name], "eager", kind)
        for part, weights in model.named_parameters():
            if part.endswith(("sinks", "position_bias", "_ape", "compress_gate")):
                weights.normal_(0, 0.5)
    if hasattr(model.config, "_experts_implementation"):
        model.set_experts_implementation("eager")
    return model


def pair(name, device="cpu", accelerated=True):
    """On Foveate and on eager attention. In 16 bits, rounding would change what they select."""
    ours, eager = (copy.deepcopy(_eager(name)).to(device) for _ in range(2))
    if name == "qwen4_exp_text":  # In 5.17, its eager attention gives NaN at left padding.
        eager.set_attn_implementation("sdpa")
    if accelerated:
        return foveate.hf.accelerate(ours), eager
    ours.set_attn_implementation("foveate")
    return ours, eager
