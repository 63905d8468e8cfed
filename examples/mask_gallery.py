"""Draws the ready masks, with their tiles."""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import foveate
from foveate import masks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="the file to write, such as masks.png")
    picture = parser.parse_args().picture

    ends = torch.tensor([0, 450, 600, 1300, 2048])
    lengths = torch.randint(1000, 150_000, (40,), generator=torch.Generator().manual_seed(0))
    long_ids = torch.repeat_interleave(lengths)[: 10**6]
    gallery = [
        ("causal", masks.causal, 2048, 2048),
        ("sliding_window(500)", masks.sliding_window(500), 2048, 2048),
        ("prefix_lm(600)", masks.prefix_lm(600), 2048, 2048),
        ("streaming(64, 400)", masks.streaming(64, 400), 2048, 2048),
        ("documents(cu_seqlens=...)", masks.documents(cu_seqlens=ends), 2048, 2048),
        ("neighbourhood((16, 32), (5, 9))", masks.neighbourhood((16, 32), (5, 9)), 512, 512),
        ("shifted(causal, 1024)", masks.shifted(masks.causal, 1024), 1024, 2048),
        ("documents(ids), a million tokens", masks.documents(long_ids), 10**6, 10**6),
    ]
    figure = Figure(figsize=(16, 8.6), dpi=80, layout="constrained")
    for (title, mask, queries, keys), axes in zip(gallery, figure.subplots(2, 4).flat, strict=True):
        foveate.plot_mask(mask, queries, keys, title=title, axes=axes)
    figure.savefig(picture)


if __name__ == "__main__":
    main()
