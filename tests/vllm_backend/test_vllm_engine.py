"""vLLM's engine on a CPU gives Transformers' log-probabilities."""

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory

import user_functions
from foveate import _core
from foveate._bench import vllm as benchmark

NEW_TOKENS = 8


@pytest.fixture
def engine(tiny_llama):
    yield lambda **options: LLM(
        tiny_llama, dtype="float32", attention_backend="CUSTOM", skip_tokenizer_init=True,
        enforce_eager=True, max_model_len=128, max_num_batched_tokens=32, max_num_seqs=4,
        kv_cache_memory_bytes=1 << 20, block_size=16, **options,
    )  # fmt: skip
    cleanup_dist_env_and_memory()


@pytest.fixture
def query_counts(monkeypatch):
    """Of each call's requests."""
    counts, attend = [], _core.attend_paged

    def watched(context, call, *rest):
        counts.append(call.cu_seqlens_q.diff().tolist())
        return attend(context, call, *rest)

    monkeypatch.setattr(_core, "attend_paged", watched)
    return counts


def generate_and_check(llm, prompts, mask_mod=None):
    eager = AutoModelForCausalLM.from_pretrained(
        llm.model_config.model, attn_implementation="eager"
    )
    sampling = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=5, detokenize=False)
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        (output,) = result.outputs
        tokens, mask = torch.tensor([[*prompt, *output.token_ids]]), None
        if mask_mod is not None:
            at = torch.arange(tokens.shape[1])
            mask = torch.where(mask_mod(0, 0, at[:, None], at), 0, -torch.inf)[None, None]
        expected = eager(tokens, mask).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert list(output.token_ids) == expected.argmax(-1).tolist()
        assert len(output.logprobs) == NEW_TOKENS
        for row, best in zip(expected, output.logprobs, strict=True):
            assert max(abs(row[token] - found.logprob) for token, found in best.items()) <= 1e-4
    return results


def random_prompts(*lengths):
    return [torch.randint(2, 99, (length,)).tolist() for length in lengths]


def test_chunked_prefill_and_prefix_caching(engine, query_counts):
    llm, prompts = engine(enable_prefix_caching=True), random_prompts(5, 70, 1, 33)
    generate_and_check(llm, prompts)
    assert any(min(counts) == 1 < max(counts) for counts in query_counts)
    (again,) = generate_and_check(llm, [prompts[1][:60] + prompts[0]])
    assert again.num_cached_tokens == 48


def test_a_users_mask(engine):
    llm = engine(additional_config={"foveate": {"mask_mod": "user_functions:streaming"}})
    generate_and_check(llm, random_prompts(5, 50), user_functions.streaming)


def test_speculative_decoding(engine, tiny_llama, query_counts):
    draft = {"model": tiny_llama, "num_speculative_tokens": 3, "attention_backend": "CUSTOM"}
    generate_and_check(
        engine(speculative_config=draft | {"method": "draft_model"}), random_prompts(5, 20)
    )
    assert [4, 4] in query_counts


def test_each_run_of_the_benchmark_reads_its_prompts_again(engine, query_counts, monkeypatch):
    llm, load = engine(enable_prefix_caching=True), benchmark.Load(3, prompt=5, answer=2, shared=48)
    monkeypatch.setattr(benchmark, "_engine", lambda backend: llm)
    monkeypatch.setitem(benchmark.LLAMA_1B, "vocab_size", 99)
    requests = benchmark.requests_of(load)
    tokens = sum(len(prompt) + answer - 1 for prompt, answer in requests) - 2 * load.shared
    for _ in range(2):
        query_counts.clear()
        benchmark.serve("CUSTOM", load)
        assert sum(map(sum, query_counts)) == tokens * llm.model_config.hf_config.num_hidden_layers
