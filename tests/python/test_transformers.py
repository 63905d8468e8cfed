"""Small models with random weights, against Transformers' eager attention."""

import pytest
import torch
import transformers
from transformers import AutoModel

import foveate
from tiny_models import (
    DECODER,
    DECODERS,
    GEMMA4,
    LENGTH,
    SIZES,
    assert_agree,
    attend,
    batch,
    build,
    pair,
)


@pytest.fixture
def no_dense_mask(monkeypatch):
    monkeypatch.delattr("foveate.hf._mask.Rule.build")


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.usefixtures("no_dense_mask")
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
        logits = model.requires_grad_()(tokens, attention_mask=real).logits
        logits[real.bool()].float().logsumexp(-1).sum().backward()
        attention = model.model.layers[0].self_attn
        gradients.append(
            torch.cat([parameter.grad.flatten() for parameter in attention.parameters()])
        )
    assert (gradients[0] - gradients[1]).float().norm() <= (
        1e-4 if device == "cpu" else 5e-2
    ) * gradients[1].float().norm()


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.usefixtures("no_dense_mask")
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


@pytest.mark.usefixtures("no_dense_mask")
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


@pytest.mark.usefixtures("no_dense_mask")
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


@pytest.mark.parametrize(
    ("name", "sizes", "cache"),
    [
        ("gemma4_text", GEMMA4, "dynamic"),
        ("gpt2", {"vocab_size": 99, "n_embd": 64, "n_layer": 2, "n_head": 4}, "static"),
    ],
)
@pytest.mark.usefixtures("no_dense_mask")
def test_a_model_that_slices_or_inspects_its_mask(device, name, sizes, cache):
    tokens, real = batch(device)
    results = [
        model.generate(
            tokens, attention_mask=real, max_new_tokens=1, cache_implementation=cache,
            disable_compile=True, output_logits=True, return_dict_in_generate=True, pad_token_id=0,
        ).logits[0]
        for model in pair(name, sizes, device)
    ]  # fmt: skip
    assert_agree(*results)


def test_a_model_that_computes_on_its_mask(device):
    tokens, real = batch(device, "right")
    models = pair("doge", SIZES | {"num_key_value_heads": 2, "pad_token_id": 0}, device)
    assert_agree(*[m(tokens, attention_mask=real).logits[real.bool()] for m in models])


def test_a_model_that_adds_a_bias_to_its_mask(device):
    sizes = SIZES | {"image_size": 32, "patch_size": 8, "use_relative_position_bias": True}
    models = pair("beit", sizes, device, AutoModel)
    for parameters in zip(*[m.parameters() for m in models], strict=True):
        parameters[1].copy_(parameters[0].normal_(0, 0.15))  # The biases start as zeros.
    images = torch.randn(2, 3, 32, 32).to(device, models[0].dtype)
    assert_agree(*[m(images).last_hidden_state for m in models])


def test_a_decoder_that_is_told_to_look_ahead():
    tokens, _ = batch("cpu")
    assert_agree(*[m(tokens, is_causal=False).logits for m in pair("llama", DECODER, "cpu")])


def test_keywords_that_only_pass_through_are_let_be():
    tokens, _ = batch("cpu")
    models = pair("llama", DECODER, "cpu")
    assert_agree(*[m(tokens, token_type_ids=tokens * 0).logits for m in models])


def test_an_exported_model():
    ours, eager = pair("llama", DECODER | {"num_hidden_layers": 1}, "cpu")
    tokens, real = batch("cpu", "right")
    options = {"attention_mask": real, "use_cache": False}
    exported = torch.export.export(ours, (tokens,), options).module()
    assert_agree(*[m(tokens, **options).logits for m in (exported, eager)])


@pytest.mark.parametrize("shape", [(2,), (3, 2, 9, 1), (1, 2, 1, 1)])
def test_sinks_for_each_head_or_row(device, shape):
    q, k, v = torch.randn(3, 3, 2, 9, 16, device=device, requires_grad=True)
    sinks = torch.randn(shape, device=device, requires_grad=True)
    column = sinks.view(2, 1, 1) if sinks.dim() == 1 else sinks
    scores = torch.cat([q @ k.mT / 4, column.expand(3, 2, 9, 1)], -1)
    expected = (scores.softmax(-1)[..., :-1] @ v).transpose(1, 2)
    found = attend(q, k, v, None, sinks=sinks)
    assert_agree(found, expected)
    gradients = [torch.autograd.grad(out.square().sum(), (q, sinks)) for out in (found, expected)]
    for ours, eager in zip(*gradients, strict=True):
        assert_agree(ours, eager)


@pytest.mark.parametrize(
    ("options", "keeps"),
    [
        ({}, lambda distance: distance > -99),
        ({"is_causal": True}, lambda distance: distance >= 0),
        ({"is_causal": True, "sliding_window": 3}, lambda d: (d >= 0) & (d < 3)),
        ({"sliding_window": 3}, lambda distance: distance.abs() < 3),
        ({"dropout": 0.5, "module": torch.nn.Identity().eval()}, lambda distance: distance > -99),
    ],
)
def test_without_a_mask(options, keeps):
    q, k, v = torch.randn(3, 1, 2, 9, 16)
    keep = keeps(torch.arange(9)[:, None] - torch.arange(9))
    expected = (q @ k.mT / 4).masked_fill(~keep, -torch.inf).softmax(-1) @ v
    assert_agree(attend(q, k, v, None, **options), expected.transpose(1, 2))


def test_precision_reaches_every_layer(device):
    model = build("llama", DECODER).to(device, torch.bfloat16)
    tokens = torch.randint(2, 90, (2, 100), device=device)
    usual, fp8 = (model(tokens, precision=one).logits.float() for one in (None, "fp8"))
    q = usual.new_empty(1, 1, 100, 16, dtype=torch.bfloat16)
    assert torch.equal(usual, fp8) == (foveate.explain(q, q, q, precision="fp8").precision is None)
    assert (usual - fp8).norm() < 0.1 * usual.norm()
    with pytest.raises(ValueError, match="precision is 'fp7'"):
        model(tokens, precision="fp7")
