"""Trains a small byte-level language model on packed documents, with a learned relative bias.

The text is Python's language reference. On a GPU the same run is repeated on PyTorch's compiled
FlexAttention, which has no backward pass on a CPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor, nn
from torch.nn.attention import flex_attention as pytorch

import foveate

WIDTH, HEADS, LAYERS, REACH = 256, 4, 2, 127
Attend = Callable[..., Any]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )
        # This is all that the model knows of positions. It starts by favouring near bytes.
        distance = torch.arange(-REACH, REACH + 1).abs()
        self.bias = nn.Parameter(-foveate.scores.alibi_slopes(HEADS)[:, None] * 4 * distance)

    def forward(self, x: Tensor, attend: Attend, mask: foveate.BlockMask) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        out = attend(q, k, v, foveate.scores.relative_bias(self.bias), mask)
        x = x + self.mix(out.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


def train(
    attend: Attend, name: str, device: str, steps: int, length: int
) -> tuple[list[float], float]:
    """Each step's loss, and the median time of a step."""
    documents = [torch.tensor(list(text.encode()), device=device) for text in topics.values()]
    text = torch.cat(documents)
    ids = torch.cat(
        [torch.full_like(d, number, dtype=torch.int32) for number, d in enumerate(documents)]
    )
    torch.manual_seed(0)
    embed, head = (
        nn.Embedding(256, WIDTH),
        nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)),
    )
    blocks = [Block() for _ in range(LAYERS)]
    optimizer = torch.optim.AdamW(
        nn.ModuleList([embed, *blocks, head]).to(device).parameters(), 2e-3
    )

    losses, seconds = [], []
    starts = torch.randint(len(text) - length, (steps, 2, 1)).to(device)
    for start in track(starts, name, console=Console(stderr=True), transient=True):
        begun = time.perf_counter()
        at = start + torch.arange(length, device=device)
        mask = foveate.create_block_mask(
            foveate.masks.documents(ids[at]), len(at), None, length, length, device
        )
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            x = embed(text[at])
            for block in blocks:
                x = block(x, attend, mask)
            loss = nn.functional.cross_entropy(head(x).flatten(0, 1), text[at + 1].flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - begun)
    return losses, statistics.median(seconds)


def main() -> None:
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")

    rivals: dict[str, Attend] = {"Foveate": foveate.flex_attention}
    if options.device == "cuda":
        compiled: Attend = torch.compile(pytorch.flex_attention, dynamic=False)
        # With its default stages, this bias needs more shared memory than there is.
        rivals["FlexAttention"] = partial(compiled, kernel_options={"num_stages": 1})
    length = 512 if options.device == "cpu" else 8192
    runs = [
        train(attend, name, options.device, options.steps, length)
        for name, attend in rivals.items()
    ]

    table = Table("step", *rivals, title=f"Loss on 2 x {length} bytes", box=box.SIMPLE_HEAD)
    for step in sorted({*range(0, options.steps, max(1, options.steps // 10)), options.steps - 1}):
        table.add_row(str(step + 1), *[f"{losses[step]:.3f}" for losses, _ in runs])
    table.add_row("ms a step", *[f"{seconds * 1e3:.1f}" for _, seconds in runs])
    Console().print(table)


if __name__ == "__main__":
    main()
