"""Distils SeerAttention gates for a pretrained model, and runs it sparse through Transformers.

It reports perplexity and time against sparsity, for the gates' blocks and for random ones. The text
is Python's language reference: its start trains the gates, and its end tests them.
"""

import argparse
import inspect
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple
from unittest import mock

import torch
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import foveate
from foveate import seer

BLOCK = 64
UPDATES_PER_WINDOW = 4  # The model's forward pass costs far more than a gate's update.
SHARES = (0.3, 0.15, 0.08, 0.03)  # Of the longest row's blocks, that each row may choose.


class Layer(NamedTuple):
    number: int
    inputs: tuple[Tensor, Tensor, Tensor]
    unrotated: tuple[Tensor, Tensor]  # The query and key that a gate takes.
    scale: float | None


class Result(NamedTuple):
    sparsity: float
    perplexity: float
    attention_seconds: float  # Gates and selection included.
    model_seconds: float


@contextmanager
def attending(model: Any, attend: Callable[[Layer], Tensor]) -> Iterator[None]:
    """Transformers hands over rotated queries and keys, so this also watches the rotation."""
    source: Any = inspect.getmodule(model)
    if not hasattr(source, "apply_rotary_pos_emb"):
        sys.exit(f"{type(model).__name__} has no rotary embedding, which this example needs")
    rotate, unrotated = source.apply_rotary_pos_emb, []

    def watch(query: Tensor, key: Tensor, *rest: Any, **options: Any) -> Any:
        unrotated.append((query, key))
        return rotate(query, key, *rest, **options)

    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, _: None, **options: Any) -> Any:
        if any(options.get(name) is not None for name in ("sliding_window", "softcap", "s_aux")):
            sys.exit(f"{type(model).__name__} must have plain causal attention for this example")
        layer = Layer(module.layer_idx, (q, k, v), unrotated.pop(), options.get("scaling"))
        return attend(layer).transpose(1, 2), None

    AttentionInterface.register("seer", attention)
    model.set_attn_implementation("seer")
    with mock.patch.object(source, "apply_rotary_pos_emb", watch):
        yield


def distil(model: Any, text: Tensor, length: int, windows: int) -> nn.ModuleList:
    """Each layer's gate learns by itself, while the frozen model runs dense."""
    gates, optimizers = nn.ModuleList(), []

    def attend(layer: Layer) -> Tensor:
        query, key = layer.unrotated
        if layer.number == len(gates):
            sizes = query.shape[1], key.shape[1], key.shape[3]
            gates.append(seer.AttentionGate(*sizes, gate_dim=64, block_size=BLOCK).to(key.device))
            optimizers.append(torch.optim.Adam(gates[-1].parameters()))
        out, targets = seer.attention_with_targets(
            *layer.inputs, block_size=BLOCK, scale=layer.scale
        )
        optimizer = optimizers[layer.number]
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - window / windows)
        for _ in range(UPDATES_PER_WINDOW):
            optimizer.zero_grad()
            torch.autograd.backward(
                seer.distillation_loss(gates[layer.number](query, key), targets)
            )
            optimizer.step()
        return out

    with attending(model, attend):
        for window in track(range(windows), "Distilling", console=Console(stderr=True)):  # noqa: B007
            start = torch.randint(len(text) - length + 1, ())
            model.base_model(text[None, start : start + length], use_cache=False)
    return gates


@torch.no_grad()
def evaluate(model: Any, tokens: Tensor, choose: Callable[[Layer], Tensor] | None) -> Result:
    """Dense without `choose`."""
    kept, seconds = [], []

    def now() -> float:
        torch.get_device_module(tokens.device).synchronize()
        return time.perf_counter()

    def attend(layer: Layer) -> Tensor:
        start = now()
        if choose is None:
            options: dict[str, Any] = {"enable_gqa": True, "mask_mod": foveate.masks.causal}
            out: Tensor = foveate.flex_attention(*layer.inputs, scale=layer.scale, **options)
        else:
            kept.append(choose(layer))
            out = foveate.block_sparse_attention(
                *layer.inputs, kept[-1], block_size=BLOCK, causal=True, scale=layer.scale
            )
        seconds.append(now() - start)
        return out

    with attending(model, attend):
        if tokens.is_cuda:  # The first pass compiles the kernels.
            model.base_model(tokens, use_cache=False)
            seconds.clear()
        start = now()
        hidden = model.base_model(tokens, use_cache=False).last_hidden_state
        total = now() - start
    head = model.get_output_embeddings()
    losses = [
        nn.functional.cross_entropy(head(states[:-1]).float(), own[1:])
        for states, own in zip(hidden, tokens, strict=True)
    ]
    blocks = math.ceil(tokens.shape[1] / BLOCK)
    share = torch.stack(kept).float().mean().item() * 2 * blocks / (blocks + 1) if kept else 1
    return Result(1 - share, torch.stack(losses).mean().exp().item(), sum(seconds), total)


def by_gates(gates: nn.ModuleList, topk: int, at_random: bool) -> Callable[[Layer], Tensor]:
    def choose(layer: Layer) -> Tensor:
        kept = seer.select_blocks(gates[layer.number](*layer.unrotated), topk=topk)
        if not at_random:
            return kept
        # As many in each row. The first block stays: without its sink a model fails outright.
        draws = torch.rand(kept.shape, device=kept.device)
        draws[..., 0] = 2
        order = (draws + 3 * torch.eye(kept.shape[-1], device=kept.device)).tril()
        return order.argsort(descending=True).argsort() < kept.sum(-1, keepdim=True)

    return choose


def plot(dense: Result, gated: list[Result], random: list[Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    quality, speed = figure.subplots(1, 2)
    for name, results, colour in (
        ("Random blocks", random, "#8c8c8c"),
        ("Gates", gated, "#0b63ce"),
    ):
        points = [(100 * r.sparsity, r.perplexity) for r in (dense, *results)]
        quality.plot(*zip(*points, strict=True), "o-", color=colour, label=name)
    sparsities = [100 * r.sparsity for r in (dense, *gated)]
    for name, field, colour in (("Model", 3, "#8c8c8c"), ("Attention, with gates", 2, "#0b63ce")):
        times = [1e3 * r[field] for r in (dense, *gated)]
        speed.plot(sparsities, times, "o-", color=colour, label=name)
    speed.set_ylim(bottom=0)
    for axes, label in ((quality, "Perplexity"), (speed, "Time, ms")):
        axes.set(xlabel="Causal blocks skipped, %", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
    figure.suptitle(title, parse_math=False, fontsize="medium")
    figure.savefig(path, dpi=130)


def main() -> None:
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--tokens", type=int, default=4096, help="in a window (default: 4096)")
    parser.add_argument("--windows", type=int, default=16, help="to train on (default: 16)")
    parser.add_argument("--out", type=Path, default=Path("seer"), help="a folder (default: seer)")
    options = parser.parse_args()
    if options.windows < 1 or options.tokens < 2 * BLOCK:
        parser.error(f"--windows must be at least 1, and --tokens at least {2 * BLOCK}")
    on_cpu = options.device == "cpu"
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        dtype = torch.float32 if on_cpu else torch.float16
        model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
        tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    except OSError as error:
        sys.exit(str(error))
    model.to(options.device).eval().requires_grad_(False)

    # Several topics have the same text, which must not be both trained and tested on.
    pieces = dict.fromkeys(part for text in topics.values() for part in text.split("\n\n"))
    text = torch.tensor(tokenizer("\n\n".join(pieces), verbose=False).input_ids).to(options.device)
    length = min(options.tokens, model.config.max_position_embeddings, len(text) // 4)
    tested = 2 * length if on_cpu else len(text) // 4 // length * length
    tokens = text[-tested:].view(-1, length)

    torch.manual_seed(0)
    seer.save_gates(
        distil(model, text[:-tested], length, options.windows), options.out / "gates.safetensors"
    )
    gates = seer.load_gates(options.out / "gates.safetensors", options.device)
    dense, gated, random = evaluate(model, tokens, None), [], []
    counts = dict.fromkeys(math.ceil(share * length / BLOCK) for share in SHARES)
    for topk in track(counts, "Testing", console=Console(stderr=True)):
        gated.append(evaluate(model, tokens, by_gates(gates, topk, at_random=False)))
        random.append(evaluate(model, tokens, by_gates(gates, topk, at_random=True)))

    hardware = f"{torch.get_num_threads()} CPU threads" if on_cpu else torch.cuda.get_device_name()
    title = f"{options.model}, {len(tokens)} x {length:,} tokens, {hardware}"
    columns = "skipped", "perplexity", "with random blocks", "attention, ms", "model, ms"
    table = Table(*columns, box=box.SIMPLE_HEAD)
    for ours, chance in zip((dense, *gated), (dense, *random), strict=True):
        perplexities = f"{ours.perplexity:.2f}", f"{chance.perplexity:.2f}"
        table.add_row(f"{ours.sparsity:.0%}", *perplexities, *[f"{1e3 * s:,.1f}" for s in ours[2:]])
    plot(dense, gated, random, title, options.out / "sparsity.png")
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(title, table, f"The gates and the plot are in {options.out}")


if __name__ == "__main__":
    main()
