"""Continuous batching gives the tokens and log-probabilities of eager attention."""

import dataclasses

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching.model_runner import ModelRunner

from foveate.hf._batching import steps
from tiny_models import DECODER, DECODERS, build, pair

NEW_TOKENS = 10
# Shorter than a page, a window and a batch, and longer than each.
LENGTHS = (1, 19, 24, 75, 40)


def generated(model, prompts, **options):
    names = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in names else "block_size": 16, "num_blocks": 64}
    batching = ContinuousBatchingConfig(
        **sizes, **{"max_batch_tokens": 32} | options, return_logprobs=True
    )
    config = GenerationConfig(
        max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    results = model.generate_batch(
        prompts, generation_config=config, continuous_batching_config=batching, progress_bar=False
    )
    return list(results.values())


def random_prompts(lengths=LENGTHS):
    return [torch.randint(2, 99, (length,)).tolist() for length in lengths]


def assert_eager_agrees(eager, prompts, results):
    assert [result.error for result in results] == [None] * len(prompts)
    tolerance = 1e-4 if eager.device.type == "cpu" else 3e-2
    for prompt, result in zip(prompts, results, strict=True):
        tokens = torch.tensor([prompt + result.generated_tokens], device=eager.device)
        logits = eager(tokens).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).cpu()
        chosen = logits[range(NEW_TOKENS), result.generated_tokens]
        assert (chosen - torch.tensor(result.logprobs)).abs().max() <= tolerance
        assert (logits.amax(-1) - chosen).max() <= tolerance


@pytest.mark.parametrize("name", DECODERS)
@pytest.mark.parametrize("batch_tokens", [7, 64])
def test_windows_caps_and_sinks(name, batch_tokens, device):
    ours, eager = pair(name, DECODERS[name], device)
    prompts = random_prompts()
    assert_eager_agrees(eager, prompts, generated(ours, prompts, max_batch_tokens=batch_tokens))


def test_tokens_are_those_of_generate():
    sizes = DECODER | {"sliding_window": 21}
    ours, eager = pair("mistral", sizes, "cpu")
    prompts = random_prompts((30, 4))
    for prompt, result in zip(prompts, generated(ours, prompts), strict=True):
        for model in (eager, ours):  # The model is back on its own implementation.
            tokens = model.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS)
            assert tokens[0, len(prompt) :].tolist() == result.generated_tokens
    assert ours.config._attn_implementation == "foveate"


@pytest.mark.parametrize("table_width", [0, 8])
def test_shared_prefixes_are_read_in_place(table_width, monkeypatch):
    ours, eager = pair("llama", DECODER, "cpu")
    prefix = random_prompts((50,))[0]
    prompts = [prefix + prompt for prompt in random_prompts((1, 5, 9))]
    calls, attend = [], steps.paged_attention

    def watched(query, keys, values, table, lengths, **options):
        calls.append((keys, table.clone()))
        return attend(query, keys, values, table, lengths, **options)

    monkeypatch.setattr(steps, "paged_attention", watched)
    results = generated(ours, prompts, max_blocks_per_request=table_width)
    assert_eager_agrees(eager, prompts, results)
    assert len({keys.data_ptr() for keys, _ in calls}) == DECODER["num_hidden_layers"]
    tables = [table for _, table in calls if len(table) > 1]
    assert any(table[0, 0] == table[1, 0] for table in tables)
    assert any(table.shape[1] == 8 for table in tables) == bool(table_width)


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_padded_batches(name, monkeypatch):
    """As under CUDA graphs and `torch.compile`."""
    monkeypatch.setattr(ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    ours, eager = pair(name, DECODERS[name], "cpu")
    prompts = random_prompts()
    results = generated(ours, prompts, q_padding_interval_size=16, kv_padding_interval_size=64)
    assert_eager_agrees(eager, prompts, results)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cuda_graphs(name):
    ours, eager = pair(name, DECODERS[name], "cuda")
    prompts = random_prompts()
    assert_eager_agrees(eager, prompts, generated(ours, prompts, use_cuda_graph=True))


def test_recurrent_layers_are_refused():
    sizes = DECODER | {"layer_types": ["linear_attention", "full_attention"]}
    with pytest.raises(NotImplementedError, match="its linear_attention layers"):
        generated(build("qwen3_5_text", sizes), [[5, 6]])


def test_latent_attention_is_refused():
    sizes = DECODER | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 16}
    with pytest.raises(NotImplementedError, match="latent attention"):
        generated(build("deepseek_v3", sizes), [[5, 6]])


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [("is_causal", False, "not causal"), ("sliding_window", 5, "its window is 5")],
)
def test_a_layer_that_the_cache_does_not_suit_is_refused(setting, value, cause):
    model = build("gemma2", DECODERS["gemma2"])
    setattr(model.model.layers[0].self_attn, setting, value)
    (result,) = generated(model, [[5, 6]])
    assert cause in result.error
