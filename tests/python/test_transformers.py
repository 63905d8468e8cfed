"""Small models with random weights, against Transformers' eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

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
LENGTH = 150


@pytest.fixture(autouse=True)
def inference():
    foveate.hf.register()
    with torch.no_grad():
        yield


def pair(name, sizes, device, kind=AutoModelForCausalLM):
    config = AutoConfig.for_model(name, **sizes)
    dtype = torch.float32 if device == "cpu" else torch.float16
    ours, eager = (
        kind.from_config(copy.deepcopy(config), attn_implementation=which).to(device, dtype).eval()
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


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(device, name, side):
    tokens, real = batch(device, side)
    assert_agree(
        *[
            m(tokens, attention_mask=real).logits[real.bool()]
            for m in pair(name, DECODERS[name], device)
        ]
    )


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_gradients(device, name):
    tokens, real = batch(device, "right")
    gradients = []
    for model in pair(name, DECODERS[name], device):
        with torch.enable_grad():
            model(tokens, attention_mask=real).logits[real.bool()].float().logsumexp(
                -1
            ).sum().backward()
        attention = model.model.layers[0].self_attn
        gradients.append(
            torch.cat([parameter.grad.flatten() for parameter in attention.parameters()])
        )
    assert (gradients[0] - gradients[1]).float().norm() <= (
        1e-4 if device == "cpu" else 5e-2
    ) * gradients[1].float().norm()


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_sequences(device, name):
    ours, eager = pair(name, DECODERS[name], device)
    documents = [torch.randint(2, 99, (1, n), device=device) for n in (70, 3, 140)]
    positions = torch.cat([torch.arange(d.shape[1], device=device) for d in documents])[None]
    packed = ours(torch.cat(documents, 1), position_ids=positions, use_cache=False).logits
    assert_agree(packed, torch.cat([eager(document).logits for document in documents], 1))


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate(device, name, cache):
    ours, eager = pair(name, DECODERS[name], device)
    tokens, real = batch(device)
    result = ours.generate(
        tokens, attention_mask=real, max_new_tokens=6, do_sample=False, cache_implementation=cache,
        disable_compile=True, output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    real = torch.nn.functional.pad(real, (0, 6), value=1)
    logits = eager(
        result.sequences, attention_mask=real, position_ids=(real.cumsum(1) - 1).clamp(min=0)
    ).logits
    assert_agree(torch.stack(result.logits, 1), logits[:, LENGTH - 1 : -1])


def test_generate_with_a_compiled_step(device):
    """On a GPU this is the default, with CUDA graphs."""
    ours, eager = pair("llama", DECODER, device)
    tokens, real = batch(device)
    on_cpu = {"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    compiling = transformers.CompileConfig(fullgraph=True, **on_cpu)
    compiling._compile_all_devices = True
    options = {
        "attention_mask": real,
        "max_new_tokens": 6,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    result = ours.generate(
        tokens, cache_implementation="static", compile_config=compiling, **options
    )
    assert_agree(torch.stack(result.logits), torch.stack(eager.generate(tokens, **options).logits))


def test_a_compiled_model(device):
    ours, eager = pair("gemma2", DECODERS["gemma2"], device)
    tokens, real = batch(device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_agree(*[m(tokens, attention_mask=real).logits[real.bool()] for m in (compiled, eager)])


@pytest.mark.parametrize("kind", ["bool", "additive", "block_mask"])
def test_a_mask_of_four_axes(device, kind):
    ours, eager = pair("llama", DECODER, device)
    tokens, _ = batch(device)
    keep = (torch.rand(3, 1, LENGTH, LENGTH, device=device) < 0.3) | torch.eye(
        LENGTH, device=device
    ).bool()
    additive = torch.where(keep, 0, torch.finfo(ours.dtype).min).to(ours.dtype)
    blocks = foveate.create_block_mask(
        lambda b, h, q, kv: keep[b, 0, q, kv], 3, None, LENGTH, LENGTH, device
    )
    mask = {"bool": keep, "additive": additive, "block_mask": blocks}[kind]
    assert_agree(
        ours(tokens, attention_mask=mask).logits, eager(tokens, attention_mask=additive).logits
    )


@pytest.mark.parametrize("padded", [True, False])
def test_bert(device, padded):
    tokens, real = batch(device, "right")
    assert_agree(
        *[
            m(tokens, attention_mask=real if padded else None).last_hidden_state
            for m in pair("bert", SIZES, device, AutoModel)
        ]
    )


def test_position_biases_and_cross_attention(device):
    sizes = {
        "vocab_size": 99,
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 4,
    }
    tokens, real = batch(device, "right")
    models = pair("t5", sizes, device, AutoModel)
    assert_agree(
        *[m(tokens, real, decoder_input_ids=tokens[:, :40]).last_hidden_state for m in models]
    )


def test_a_selection_of_keys_is_refused_rather_than_ignored():
    q = torch.zeros(1, 1, 4, 8)
    with pytest.raises(NotImplementedError, match="indices"):
        transformers.AttentionInterface()["foveate"](
            torch.nn.Identity(), q, q, q, None, indices=q.long()
        )
