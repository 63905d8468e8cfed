"""Draws the keys that each query uses under small versions of the sparse models' selections."""

import argparse
from pathlib import Path
from typing import Any

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import Tensor

import foveate

LENGTH = 96
COLOURS = {"unused": "#f4f4f4", "selected": "#0b63ce", "in the window": "#e69f00"}


def best_blocks(count: int, block: int, keys: int, own_first: bool) -> Tensor:
    """What an indexer might choose, where a query's neighbours mostly agree with it."""
    blocks, span = keys // block, block * LENGTH // keys
    age = torch.arange(LENGTH)[:, None] // span - torch.arange(blocks)
    scores = torch.randn(LENGTH // 8, blocks).repeat_interleave(8, 0) + torch.rand(LENGTH, blocks)
    scores += 100 * (age == 0) * own_first
    return scores.masked_fill(age < 0, -torch.inf).topk(count).indices[None, None]


def used(keys: int, indices: Tensor | None, window: int = 0, **options: Any) -> Tensor:
    """With equal scores and one-hot values, the output shows each query's keys."""
    local_keys = LENGTH if keys < LENGTH else 0
    values = torch.eye(keys + local_keys)[None, None].split([keys, local_keys], 2)
    selected, local = ((torch.zeros(1, 1, v.shape[2], 8), v) for v in values)
    options |= {"local": local if local_keys else None, "tokens_per_key": LENGTH // keys}
    query = torch.zeros(1, 1, LENGTH, 8)
    out: Tensor = foveate.selected_attention(query, *selected, indices, window=window, **options)
    return out[0, 0] > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write, such as selected.png")
    picture = parser.parse_args().picture

    torch.manual_seed(0)
    gallery = [  # The title, the keys, the block size, a list's length and the window.
        ("Large blocks\nMiniMax-M3, NSA, InfLLM-v2", LENGTH, 12, 3, 0),
        ("Small blocks\nQwen", LENGTH, 2, 10, 0),
        ("Selected entries, then a window\nDeepSeek V4", LENGTH // 4, 1, 5, 12),
        ("All entries, then a window\nDeepSeek V4", LENGTH // 16, 1, 0, 12),
    ]
    figure = Figure(figsize=(13, 3.9), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(gallery), sharey=True)
    for (title, keys, block, count, window), axes in zip(gallery, panels, strict=True):
        indices = best_blocks(count, block, keys, own_first=window == 0) if count else None
        near = used(keys, indices, window, block_size=block)
        kinds = 2 * near.int() - used(keys, indices, block_size=block).int()
        colours = ListedColormap(list(COLOURS.values()))
        axes.imshow(kinds.tolist(), colours, vmin=0, vmax=2, aspect="auto", interpolation="nearest")
        axes.set(title=title, xlabel="key, then local key" if window else "key", xticks=[])
        if window:
            axes.axvline(keys - 0.5, color="black", linewidth=0.8)
    panels[0].set(ylabel="query", yticks=[])
    panels[0].legend(handles=[Patch(color=c, label=name) for name, c in [*COLOURS.items()][1:]])
    figure.savefig(picture)


if __name__ == "__main__":
    main()
