"""Shows what `precision="fp8"` gains and costs on a pretrained language model.

For each layer's real queries, keys and values, it prints the error of the output and the time of
attention in both precisions. Then it compares the whole model's perplexity. The text is Python's
language reference.
"""

import argparse
import math
import statistics
import sys
from functools import partial
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from torch.utils.benchmark import Timer
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import foveate


class Layer(NamedTuple):
    error: float
    seconds: float
    seconds_in_fp8: float
    ran_in_fp8: bool


def compare_layers(model: Any, tokens: Tensor) -> list[Layer]:
    layers, usual = [], AttentionInterface()["foveate"]

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        calls = [
            partial(usual, module, q, k, v, *rest, **options, precision=precision)
            for precision in (None, "fp8")
        ]
        exact, rounded = (call()[0] for call in calls)
        error = torch.dist(rounded.float(), exact.float()) / exact.float().norm()
        timers = [
            Timer("call()", globals={"call": c}, num_threads=torch.get_num_threads()) for c in calls
        ]
        seconds = [timer.timeit(20 if q.is_cuda else 1).mean for timer in timers]
        report = foveate.explain(q, k, v, enable_gqa=True, precision="fp8")
        layers.append(Layer(error.item(), seconds[0], seconds[1], report.precision == "fp8"))
        return exact, None

    AttentionInterface.register("foveate", attend)
    model.base_model(tokens, use_cache=False)
    foveate.hf.register()
    return layers


def perplexity(model: Any, tokens: Tensor, precision: str | None) -> float:
    losses = [
        model(t, labels=t, use_cache=False, precision=precision).loss for t in tokens[:, None]
    ]
    return math.exp(torch.stack(losses).mean())


def print_layers(layers: list[Layer], console: Console) -> None:
    table = Table("layer", box=box.SIMPLE_HEAD)
    for heading in ("error", "16 bits, ms", "fp8, ms", "speed-up"):
        table.add_column(heading, justify="right")
    mean = [statistics.mean(column) for column in list(zip(*layers, strict=True))[:3]]
    for name, (error, usual, fp8, *_) in [*enumerate(layers), ("mean", mean)]:
        times = f"{usual * 1e3:.3f}", f"{fp8 * 1e3:.3f}"
        table.add_row(str(name), f"{error:.2%}", *times, f"{usual / fp8:.2f}x")
    console.print(table)
    if not any(layer.ran_in_fp8 for layer in layers):
        console.print("Every layer ran in 16 bits: fp8 needs a Hopper GPU, and over 64 tokens.")


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a name on the hub or a folder (default: %(default)s)",
    )
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--tokens", type=int, help="in each of 8 sequences (default: 128 on a CPU, else 8192)"
    )
    options = parser.parse_args()
    if options.tokens is not None and options.tokens < 2:
        parser.error("--tokens must be at least 2")

    foveate.hf.register()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model: Any = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.bfloat16, attn_implementation="foveate"
        )
    except OSError as error:
        sys.exit(f"{options.model} could not be loaded: {error}")
    model.to(options.device).eval()
    on_cpu = options.device == "cpu"
    length = min(options.tokens or (128 if on_cpu else 8192), model.config.max_position_embeddings)
    text = tokenizer("\n".join(topics.values()), verbose=False).input_ids
    if len(text) < length:
        parser.error(f"--tokens must be at most the text's {len(text)}")
    tokens = torch.tensor(text, device=options.device).unfold(0, length, length)[:8]

    console = Console(markup=False, highlight=False)
    hardware = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
    console.print(f"{options.model} on {len(tokens)} x {length:,} tokens, in bf16 on {hardware}")
    print_layers(compare_layers(model, tokens), console)
    usual, fp8 = (perplexity(model, tokens, precision) for precision in (None, "fp8"))
    console.print(f"Perplexity: {usual:.4f} in 16 bits, {fp8:.4f} in fp8, {fp8 / usual - 1:+.2%}")


if __name__ == "__main__":
    main()
