"""Trains a small model whose indexer learns which blocks of keys to attend to, as in MiniMax-M3.

Each token states a fact, a name with its colour, and asks for the colour of an earlier name. The
model starts with dense attention, which the indexer learns to imitate. Then it goes on with two
blocks for each query: its own, and the indexer's choice.
"""

import argparse
import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

import foveate

LENGTH, BATCH, COLOURS = 128, 4, 16
WIDTH, HEADS, GROUPS, SIZE = 96, 4, 2, 32  # A group is a key head, and has one index head.
BLOCK, TOPK = 8, 2


class Batch(NamedTuple):
    tokens: Tensor  # [batch, length, 3]: a name, its colour, and the name that is asked for.
    answers: Tensor


def draw(device: str) -> Batch:
    names = torch.rand(BATCH, LENGTH, device=device).argsort()
    colours = torch.randint(COLOURS, (BATCH, LENGTH), device=device)
    asked = (torch.rand(BATCH, LENGTH, device=device) * torch.arange(LENGTH, device=device)).long()
    tokens = torch.stack([names, colours, names.gather(1, asked)], -1)
    return Batch(tokens, colours.gather(1, asked))


class Indexer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k = nn.Linear(WIDTH, GROUPS * SIZE), nn.Linear(WIDTH, SIZE)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.q(x).unflatten(-1, (GROUPS, SIZE)), self.k(x)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LENGTH, WIDTH // 3)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * GROUPS) * SIZE)
        self.indexer = Indexer()
        self.out = nn.Linear(HEADS * SIZE, COLOURS)

    def forward(self, tokens: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
        """The logits, and the indexer's loss."""
        x = self.embedding(tokens).flatten(2)
        q, k, v = self.qkv(x).unflatten(-1, (-1, SIZE)).split([HEADS, GROUPS, GROUPS], 2)
        # Detached, so that the indexer follows attention, and does not pull at the model.
        index_q, index_k = self.indexer(x.detach())
        picks = None
        if sparse:
            picks = foveate.indexer_topk(
                index_q, index_k, None, TOPK,
                groups=GROUPS, block_size=BLOCK, activation="linear", local_blocks=1,
            )  # fmt: skip
        out, lse = foveate.selected_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), picks,
            block_size=BLOCK, return_lse=True,
        )  # fmt: skip
        index_loss = foveate.indexer_loss(
            index_q, index_k, SIZE**-0.5, picks, q, k,
            groups=GROUPS, block_size=BLOCK, activation="linear", lse=lse.transpose(1, 2),
        )  # fmt: skip
        return self.out(out.transpose(1, 2).flatten(2)), index_loss


def train(model: Model, device: str, steps: int, sparse: bool) -> None:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3 if sparse else 1e-2)
    for _ in range(steps):
        tokens, answers = draw(device)
        logits, index_loss = model(tokens, sparse)
        optimizer.zero_grad()
        (nn.functional.cross_entropy(logits.mT, answers) + index_loss).backward()
        optimizer.step()


@torch.no_grad()
def report(name: str, model: Model, tests: list[Batch], sparse: bool) -> None:
    right = [model(tokens, sparse)[0].argmax(-1) == answers for tokens, answers in tests]
    print(f"{name:<44}{torch.stack(right).float().mean():7.1%}")


def main() -> None:
    has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpu else "cpu")
    parser.add_argument("--steps", type=int, default=100, help="of each stage (default: 100)")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    model, tests = Model().to(options.device), [draw(options.device) for _ in range(4)]

    print(f"Right answers, where sparse attention keeps {TOPK} of {LENGTH // BLOCK} blocks:")
    train(model, options.device, options.steps, sparse=False)
    report("Dense", model, tests, sparse=False)
    blind = copy.deepcopy(model)
    blind.indexer = Indexer().to(options.device)
    report("Sparse, with an untrained indexer", blind, tests, sparse=True)
    report("Sparse, after the dense warm-up", model, tests, sparse=True)
    train(model, options.device, options.steps, sparse=True)
    report("Sparse, after sparse training", model, tests, sparse=True)


if __name__ == "__main__":
    main()
