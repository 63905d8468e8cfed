"""On a GPU, vLLM's engine gives a trained model's log-probabilities as its default back end does.

Rounding noise is how far the default back end is from Transformers in fp32.
"""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("large")]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The prompts come in chunks, beside decoding, and wait for a place.
ENGINE = {
    "model": MODEL,
    "dtype": "bfloat16",
    "max_num_batched_tokens": 512,
    "max_num_seqs": 16,
    "kv_cache_memory_bytes": 1 << 30,
    "gpu_memory_utilization": 0.02,
}
SIZES = {"cudagraph_capture_sizes": [4, 16, 64, 512]}
DRAFTS = {"method": "draft_model", "model": MODEL, "num_speculative_tokens": 3}


def uncompiled(graphs):
    return {"compilation_config": SIZES | {"mode": 0, "cudagraph_mode": graphs}}


MODES = {
    "eager": {"enforce_eager": True},
    "compiled_graphs": {"compilation_config": SIZES},  # vLLM's default: piecewise and full.
    "fp8_graphs": uncompiled("FULL_DECODE_ONLY") | {"kv_cache_dtype": "fp8"},
    "mixed_batches_in_graphs": uncompiled("FULL"),
    "second_runner": uncompiled("FULL_DECODE_ONLY"),
    "drafts": uncompiled("FULL_DECODE_ONLY")
    | {"speculative_config": DRAFTS | {"attention_backend": "CUSTOM"}},
}
# The other modes round as the first does.
ROUNDINGS = ("eager", "compiled_graphs", "fp8_graphs")


@pytest.fixture(scope="module")
def prompts():
    """Passages of Python's manual. The last twelve start alike."""
    text = AutoTokenizer.from_pretrained(MODEL)("\n".join(topics.values())[:200_000]).input_ids
    lengths = [1, 2, 15, 16, 17, 21, 22, 63, 64, 65, 128, 300, 513, 700, 1500, 3000]
    lengths += range(30, 230, 10)
    own = [text[900 * place :][:length] for place, length in enumerate(lengths)]
    return own + [text[: 1030 + 37 * place] for place in range(12)]


@pytest.fixture(scope="module")
def results_of(prompts, tmp_path_factory):
    """All engines start at once, each in a process without the CPU's stand-ins."""
    folder, processes = tmp_path_factory.mktemp("engines"), {}
    environment = os.environ | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    for name in ("TRITON_INTERPRET", "TORCH_COMPILE_DISABLE"):
        environment.pop(name, None)
    new_tokens = [24 + 5 * place % 41 for place in range(len(prompts))]
    for mode, backend in [(m, "CUSTOM") for m in MODES] + [(m, None) for m in ROUNDINGS]:
        path = folder / f"{mode}-{backend}"
        engine = ENGINE | MODES[mode] | {"attention_backend": backend}
        job = {"engine": engine, "prompts": prompts, "new_tokens": new_tokens}
        path.with_suffix(".job").write_text(json.dumps(job))
        files = Path(__file__).with_name("gpu_engine.py"), path.with_suffix(".job"), path
        runner = {"VLLM_USE_V2_MODEL_RUNNER": str(int(mode == "second_runner"))}
        with path.with_suffix(".log").open("w") as log:
            processes[path] = subprocess.Popen(
                [sys.executable, *files], env=environment | runner, stdout=log, stderr=log
            )

    @functools.cache
    def results(mode, backend):
        path = folder / f"{mode}-{backend}"
        assert processes[path].wait() == 0, path.with_suffix(".log").read_text()[-6000:]
        return json.loads(path.read_text())

    yield results
    for process in processes.values():
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def exact():
    return AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation="eager"
    ).cuda()


@torch.no_grad()
def errors(results, prompts, exact):
    found = []
    for prompt, tokens, rows in zip(prompts, results["tokens"], results["logprobs"], strict=True):
        read = torch.tensor([prompt + tokens[:-1]], device=exact.device)
        expected = exact(read, logits_to_keep=len(tokens)).logits[0].log_softmax(-1).cpu()
        for row, best in zip(expected, rows, strict=True):
            found += [row[token].item() - logprob for token, logprob in best]
    return torch.tensor(found).abs()


def differences(ours, theirs):
    """Up to the first token of each answer that rounding decides otherwise."""
    found = []
    for request, tokens in enumerate(ours["tokens"]):
        for place, token in enumerate(tokens):
            one, other = (dict(each["logprobs"][request][place]) for each in (ours, theirs))
            found += [one[both] - other[both] for both in one.keys() & other.keys()]
            if token != theirs["tokens"][request][place]:
                break
    return torch.tensor(found).abs()


@pytest.mark.parametrize("mode", MODES)
def test_log_probabilities(mode, results_of, prompts, exact):
    ours = results_of(mode, "CUSTOM")
    default = results_of(mode if mode in ROUNDINGS else "eager", None)
    assert ours["back_ends"] == ["FoveateImpl"]
    assert "FoveateImpl" not in default["back_ends"]
    assert (ours["graphs"] > 0) == (mode != "eager")
    assert ours["cached_tokens"] >= 11 * 1000

    own, noise = (errors(results, prompts, exact) for results in (ours, default))
    apart = differences(ours, default)
    for name, each in [("Foveate", own), ("default", noise), ("apart", apart)]:
        print(f"{mode}, {name}: mean {each.mean():.4f}, largest {each.max():.3f}, of {len(each)}")
    assert own.mean() <= 1.15 * noise.mean()
    assert own.max() <= 2 * noise.max()
    # Two independent roundings are the root of 2 times as far apart as each is from the truth.
    assert len(apart) >= 1000
    assert apart.mean() <= 1.5 * noise.mean()
