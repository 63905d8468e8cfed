"""A whole Llama with random weights, on Foveate and on Transformers' `sdpa`."""

import importlib.util
import timeit
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

import foveate
from foveate._bench import kernels
from foveate._bench.contenders import FOVEATE, Contender
from foveate._bench.reference import WrongResultError
from foveate._bench.throughput import Measure, Row, check_and_time

SDPA = "SDPA"
NEW_TOKENS = 64
COMPILED_LAYERS = 4  # In `generate`, which compiles all layers as one graph.
LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_FOR_A_CPU = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
}

# From the models by name and the tokens: the calls, their check, and the tokens that a call counts.
Task = Callable[[dict[str, Any], Tensor], tuple[dict[str, Contender], Callable[[Any], None], int]]


def _llama(sizes: Mapping[str, int], implementation: str, device: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "llama", **sizes, max_position_embeddings=2**17, tie_word_embeddings=True,
        pad_token_id=0, eos_token_id=None,
    )  # fmt: skip
    torch.manual_seed(0)  # Every implementation gets the same weights.
    with torch.device(device):
        return AutoModelForCausalLM.from_config(
            config, attn_implementation=implementation, dtype=torch.bfloat16
        )


def compare(ours: Tensor, expected: Tensor) -> None:
    """Both are rounded to bf16 in every layer, so only a gross error shows."""
    error = ((ours.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= 0.1:
        raise WrongResultError(f"wrong result: {error:.0%} away from Transformers' own attention")


def generate(
    models: dict[str, Any], prompt: Tensor, **options: Any
) -> tuple[dict[str, Contender], Callable[[Any], None], int]:
    options |= {
        "attention_mask": torch.ones_like(prompt),
        "max_new_tokens": NEW_TOKENS,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }

    @torch.no_grad()
    def check(result: Any) -> None:
        """Rounding may change a choice of token, so sdpa is given the tokens that were chosen."""
        read = models[SDPA](result.sequences[:, :-1], logits_to_keep=NEW_TOKENS, use_cache=False)
        compare(torch.stack(result.logits, 1), read.logits)

    calls: dict[str, Contender] = {
        name: partial(model.eval().generate, prompt, **options) for name, model in models.items()
    }
    return calls, check, len(prompt) * NEW_TOKENS


def train(
    models: dict[str, Any], tokens: Tensor
) -> tuple[dict[str, Contender], Callable[[Any], None], int]:
    def step(model: Any) -> Tensor:
        """Returns gradients that have come back through every layer."""
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        weights = model.model.layers[0].self_attn.parameters()
        gradients = torch.cat([weight.grad.flatten() for weight in weights])
        model.zero_grad()
        return gradients

    calls: dict[str, Contender] = {name: partial(step, m.train()) for name, m in models.items()}
    return calls, partial(compare, expected=calls[SDPA]()), tokens.numel()


def compiled_generate(
    models: dict[str, Any], prompt: Tensor
) -> tuple[dict[str, Contender], Callable[[Any], None], int]:
    """With a static cache on a GPU, Transformers compiles the steps, and replays CUDA graphs."""
    from transformers import CompileConfig

    compiling: Any = CompileConfig(fullgraph=True)
    compiling._compile_all_devices = True
    return generate(models, prompt, cache_implementation="static", compile_config=compiling)


def compiled_train(
    models: dict[str, Any], tokens: Tensor
) -> tuple[dict[str, Contender], Callable[[Any], None], int]:
    """Each layer is compiled, and all of a model's share the code."""
    for model in models.values():
        for layer in model.model.layers:
            layer.compile(fullgraph=True, dynamic=False)
    return train(models, tokens)


def wall_seconds(call: Contender, device: str, repeat: int = 2) -> float:
    """The host's time counts too, and a call is long enough to time alone."""
    wait: Contender = torch.cuda.synchronize if device == "cuda" else lambda: None
    return min(timeit.repeat(lambda: (call(), wait()), setup=wait, number=1, repeat=repeat))


def measure(
    task: Task,
    sizes: Mapping[str, int],
    shape: tuple[int, int],
    name: str,
    device: str,
    rounds: int,
    with_peers: bool,
    *,
    by_kernel: bool = False,
) -> Row:
    foveate.hf.register()
    torch.compiler.reset()  # Or an earlier row's shapes would make this one's dynamic.
    models = {FOVEATE: _llama(sizes, "foveate", device), SDPA: _llama(sizes, "sdpa", device)}
    calls, check, tokens = task(models, torch.randint(1, sizes["vocab_size"], shape, device=device))
    if not with_peers:
        del calls[SDPA]
    row = Row(name, "tokens/s", tokens, in_geomean=False)
    check_and_time(row, calls, check, device, rounds, timer=wall_seconds)
    if by_kernel:
        row.kernels = {name: kernels.by_kernel(calls[name], device) for name in row.seconds}
    return row


def require_transformers(option: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise ValueError(f"{option} needs Transformers: install foveate[hf]")


def workloads(device: str, by_kernel: bool = False) -> dict[str, Measure]:
    require_transformers("--models")
    rows: list[tuple[Task, int, int]]
    rows = [(generate, 1, 512), (generate, 8, 2048), (train, 8, 512), (train, 2, 8192)]
    rows += [(compiled_generate, 1, 512), (compiled_generate, 8, 2048)]
    rows += [(compiled_train, 8, 512), (compiled_train, 2, 8192)]
    sizes, shrink = (_FOR_A_CPU, 8) if device == "cpu" else (LLAMA_1B, 1)
    fewer = sizes | {"num_hidden_layers": min(COMPILED_LAYERS, sizes["num_hidden_layers"])}
    return {
        f"{task.__name__}_{batch}x{length // shrink}": partial(
            measure,
            task,
            fewer if task is compiled_generate else sizes,
            (batch, length // shrink),
            by_kernel=by_kernel,
        )
        for task, batch, length in rows
    }
