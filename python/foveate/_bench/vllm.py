"""vLLM's engine on Foveate and on its default back end, serving a Llama with random weights."""

import functools
import importlib.util
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing.util import Finalize
from typing import Any, NamedTuple

from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.models import LLAMA_1B
from foveate._bench.reference import WrongResultError
from foveate._bench.throughput import Measure, Row, time_in_turns

DEFAULT = "vLLM's default"
_BACKENDS = {FOVEATE: "CUSTOM", DEFAULT: None}
_SETTINGS = {
    "max_num_seqs": 128,
    "max_num_batched_tokens": 8192,  # As `vllm serve` has it on an H100.
    # Two engines share the card.
    "kv_cache_memory_bytes": 7 << 30,
    "gpu_memory_utilization": 0.1,
}


class Load(NamedTuple):
    """Lengths are log-normal about these medians, and at most four times them."""

    requests: int
    prompt: int
    answer: int
    shared: int = 0  # Tokens before every prompt.


LOADS = {
    "chat": Load(384, prompt=600, answer=100),
    "shared_prompt": Load(256, prompt=60, answer=60, shared=8192),
    "one_user": Load(1, prompt=1000, answer=200),
}


class Request(NamedTuple):
    prompt: list[int]
    answer: int


def requests_of(load: Load) -> list[Request]:
    draw = random.Random(0)

    def length(median: int) -> int:
        spread = 0 if load.requests == 1 else 0.8
        return max(1, int(median * min(draw.lognormvariate(0, spread), 4)))

    def tokens(count: int) -> list[int]:
        return draw.choices(range(LLAMA_1B["vocab_size"]), k=count)

    shared = tokens(load.shared)
    return [
        Request(shared + tokens(length(load.prompt)), length(load.answer))
        for _ in range(load.requests)
    ]


@functools.cache
def _engine(backend: str | None) -> Any:
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    from transformers import AutoConfig
    from vllm import LLM

    folder = tempfile.TemporaryDirectory()
    AutoConfig.for_model(
        "llama", **LLAMA_1B, architectures=["LlamaForCausalLM"], tie_word_embeddings=True,
        max_position_embeddings=2**17, dtype="bfloat16",
    ).save_pretrained(folder.name)  # fmt: skip
    llm = LLM(
        folder.name, load_format="dummy", skip_tokenizer_init=True, attention_backend=backend,
        **_SETTINGS,
    )  # fmt: skip
    # A pool's process waits for its children before it would run `atexit`.
    Finalize(None, llm.llm_engine.engine_core.shutdown, exitpriority=1)
    Finalize(None, folder.cleanup, exitpriority=0)
    return llm


def serve(backend: str | None, load: Load) -> float:
    """The seconds until the last answer, from an empty cache."""
    llm, requests = _engine(backend), requests_of(load)
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": request.prompt} for request in requests]
    greedy = partial(SamplingParams, temperature=0, ignore_eos=True, detokenize=False)
    sampling = [greedy(max_tokens=request.answer) for request in requests]
    if not llm.reset_prefix_cache():
        raise RuntimeError("vLLM kept its prefix cache, which would spare this run its prompts")
    start = time.perf_counter()
    results = llm.generate(prompts, sampling, use_tqdm=False)
    seconds = time.perf_counter() - start
    if [len(result.outputs[0].token_ids) for result in results] != [r.answer for r in requests]:
        raise WrongResultError("wrong result: an answer is not of the length that was asked for")
    return seconds


def _in_process(process: ProcessPoolExecutor, *call: Any) -> Any:
    return process.submit(*call).result()


def _own_seconds(call: Contender, device: str) -> float:
    return float(call())


def _measure(
    process_of: Callable[[str], ProcessPoolExecutor],
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
) -> Row:
    load = LOADS[name]
    jobs = {c: (serve, _BACKENDS[c], load) for c in (_BACKENDS if with_peers else [FOVEATE])}
    # Side by side, this starts the engines and compiles their kernels.
    for warm_up in [process_of(contender).submit(*job) for contender, job in jobs.items()]:
        warm_up.result()
    calls: dict[str, Contender] = {
        contender: partial(_in_process, process_of(contender), *job)
        for contender, job in jobs.items()
    }
    row = Row(name, "tokens/s", sum(request.answer for request in requests_of(load)), False)
    row.seconds = time_in_turns(calls, device, rounds, timer=_own_seconds)
    return row


def workloads(device: str) -> dict[str, Measure]:
    if device != "cuda":
        raise ValueError("--vllm needs a GPU")
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("--vllm needs vLLM, which is not installed")

    @functools.cache
    def process_of(contender: str) -> ProcessPoolExecutor:
        """Importing vLLM patches PyTorch. The process lasts for all rows."""
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    return dict.fromkeys(LOADS, partial(_measure, process_of))
