"""Runs a pretrained language model on several documents packed into one sequence.

It prints each document's perplexity and the time of a forward pass, with Foveate's attention and
with PyTorch's. Without files, the documents are topics from Python's language reference.
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import foveate

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TOPICS = [
    "assert",
    "with",
    "lambda",
    "exceptions",
    "yield",
    "objects",
    "while",
    "try",
    "class",
    "naming",
    "for",
    "import",
]
ATTENTION = {"Foveate": "foveate", "PyTorch SDPA": "sdpa"}


def read_documents(paths: list[Path]) -> list[tuple[str, str]]:
    if not paths:
        return [(name, topics[name]) for name in TOPICS]
    documents = []
    for path in paths:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            sys.exit(f"{path} is not UTF-8 text: save it as UTF-8")
        except OSError as error:
            sys.exit(f"{path} cannot be read: {error.strerror}")
        if "\0" in text:
            sys.exit(f"{path} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
        documents.append((path.name, text.strip()))
    return documents


def load_model(names: list[str], device: str) -> tuple[Any, Any]:
    dtype = torch.float32 if device == "cpu" else torch.float16
    for name in names:
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
            return model.to(device).eval(), AutoTokenizer.from_pretrained(name)
        except OSError as error:
            print(f"{name} could not be loaded: {error}", file=sys.stderr)
    sys.exit(1)


def forward(model: Any, documents: list[Tensor]) -> tuple[Tensor, float]:
    """The logits and the seconds. Positions that start again at 0 mark the documents."""
    tokens = torch.cat(documents)[None]
    positions = torch.cat([torch.arange(len(d), device=d.device) for d in documents])[None]
    synchronize = torch.get_device_module(tokens.device).synchronize
    synchronize()
    start = time.perf_counter()
    logits = model(tokens, position_ids=positions, use_cache=False).logits[0]
    synchronize()
    return logits, time.perf_counter() - start


def evaluate(model: Any, documents: list[Tensor], repeats: int) -> tuple[list[float], float]:
    """The perplexity of each document and then of all, and the median time after a warm-up."""
    logits = forward(model, documents)[0].split([len(d) for d in documents])
    losses = [
        torch.nn.functional.cross_entropy(own[:-1].float(), tokens[1:], reduction="none")
        for own, tokens in zip(logits, documents, strict=True)
    ]
    seconds = statistics.median(forward(model, documents)[1] for _ in range(repeats))
    return [math.exp(loss.mean()) for loss in (*losses, torch.cat(losses))], seconds


@torch.inference_mode()
def main() -> None:
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 text files, one document each")
    parser.add_argument(
        "--model", help=f"a name on the hub or a folder (default: {', else '.join(MODELS)})"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument(
        "--tokens",
        type=int,
        help="cut each document to this many (default: 256 on a CPU, else 1024)",
    )
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    if options.tokens is not None and options.tokens < 2:
        parser.error("--tokens must be at least 2")

    texts = read_documents(options.files)
    foveate.hf.register()
    model, tokenizer = load_model([options.model] if options.model else MODELS, options.device)
    most = min(options.tokens or (256 if on_cpu else 1024), model.config.max_position_embeddings)
    documents = []
    for name, text in texts:
        tokens = tokenizer(text, truncation=True, max_length=most).input_ids
        if len(tokens) < 2:
            sys.exit(f"{name} is too short: a document needs at least 2 tokens")
        documents.append(torch.tensor(tokens, device=options.device))

    results = []
    for implementation in ATTENTION.values():
        model.set_attn_implementation(implementation)
        results.append(evaluate(model, documents, repeats=1 if on_cpu else 9))
    (ours, our_time), (theirs, their_time) = results

    console = Console(markup=False, emoji=False, highlight=False)
    hardware = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
    console.print(f"Perplexity of {model.name_or_path}, in {model.dtype} on {hardware}")
    table = Table("document", box=box.SIMPLE_HEAD)
    for heading in ("tokens", *ATTENTION):
        table.add_column(heading, justify="right")
    names, lengths = [name for name, _ in texts], [len(d) for d in documents]
    for name, length, a, b in zip(
        [*names, "all"], [*lengths, sum(lengths)], ours, theirs, strict=True
    ):
        table.add_row(name, f"{length:,}", f"{a:.3f}", f"{b:.3f}")
    table.add_row("time, ms", "", f"{our_time * 1e3:,.1f}", f"{their_time * 1e3:,.1f}")
    console.print(table)

    tolerance = 1e-4 if on_cpu else 1e-2
    if not all(math.isclose(a, b, rel_tol=tolerance) for a, b in zip(ours, theirs, strict=True)):
        sys.exit(f"The perplexities differ by more than {tolerance:.2%}.")
    console.print(f"The perplexities agree within {tolerance:.2%}.")


if __name__ == "__main__":
    main()
