"""Small Transformers models with random weights, on Foveate and on eager attention."""

import copy

import torch
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    DataCollatorWithFlattening,
)

import foveate

SIZES = {
    "vocab_size": 99,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
}
DECODER = SIZES | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
DECODERS = {
    "llama": DECODER,
    "gemma2": DECODER
    | {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 9},
    "gemma3_text": DECODER
    | {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt_oss": DECODER
    | {
        "sliding_window": 24,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "experts_implementation": "eager",
    },
}
GEMMA4 = DECODER | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 24,
    "global_head_dim": 16,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 99,
    "initializer_range": 0.05,
}
LENGTH = 150


def build(name, sizes, implementation="foveate", kind=AutoModelForCausalLM):
    foveate.hf.register()
    config = AutoConfig.for_model(name, **copy.deepcopy(sizes))
    return kind.from_config(config, attn_implementation=implementation).eval()


def pair(name, sizes, device, kind=AutoModelForCausalLM):
    dtype = torch.float32 if device == "cpu" else torch.float16
    ours, eager = (
        build(name, sizes, which, kind).to(device, dtype).requires_grad_(False)
        for which in ("foveate", "eager")
    )
    for parameter_name, parameter in eager.named_parameters():
        if parameter_name.endswith("sinks"):
            parameter.normal_(2, 1)
    ours.load_state_dict(eager.state_dict())
    return ours, eager


def batch(device, side="left"):
    tokens = torch.randint(2, 99, (3, LENGTH), device=device)
    real = torch.arange(LENGTH, device=device) >= torch.tensor([[0], [5], [131]], device=device)
    return tokens, (real if side == "left" else real.flip(1)).long()


def assert_agree(ours, eager):
    tolerance = 1e-4 if ours.is_cpu else 2e-2
    assert (ours.float() - eager.float()).abs().max() <= tolerance * eager.abs().max()


def flattened(documents, **options):
    collate = DataCollatorWithFlattening(**options)
    inputs = collate([{"input_ids": document.tolist()} for document in documents])
    del inputs["labels"]
    device = documents[0].device
    return {key: x.to(device) if torch.is_tensor(x) else x for key, x in inputs.items()}


def attend(*arguments, module=None, **options):
    """Calls the registered function, as a model's layer would."""
    foveate.hf.register()
    return AttentionInterface()["foveate"](module or torch.nn.Identity(), *arguments, **options)[0]
