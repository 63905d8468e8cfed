"""`balanced_positions`."""

import torch
from torch import Tensor

from foveate._binding.arguments import size_of
from foveate._functions import MaskMod
from foveate._functions.record import record_mask
from foveate._ops.block_mask import create_block_mask
from foveate.distributed._shards import BLOCK
from foveate.masks import shifted

_EVEN_ENOUGH = 1.01  # The busiest rank's work over the mean.
_BLOCKS_AT_ONCE = 2**22

Device = torch.device | str | int | None


def balanced_positions(
    mask_mod: MaskMod,
    length: int,
    ranks: int,
    *,
    B: int | None = None,
    H: int | None = None,
    device: Device = None,
) -> list[Tensor]:
    """Each rank's tokens, in order, so that all have as many and about as much work under the mask.

    It deals out the longest runs that are even enough, since then the fewest keys travel.
    `B`, `H` and `device` are as for `create_block_mask`. It waits for the device.
    """
    length, ranks = size_of(length, "length", 0), size_of(ranks, "ranks", 1)
    uses = record_mask(mask_mod, torch.device("cpu")).uses_batch_and_head()
    for name, size, used in zip("BH", (B, H), uses, strict=True):
        if used and size is None:
            raise ValueError(f"{name} is None but must be given: mask_mod uses {name.lower()}")
    work, device = _work_of_rows(mask_mod, length, B, H, device)

    per_rank = length // (ranks * BLOCK)
    whole = per_rank * ranks
    best, least = torch.empty(ranks, 0, dtype=torch.int64), torch.inf
    for runs in (n for n in range(1, per_rank + 1) if per_rank % n == 0):
        hands, loads = _deal(work[:whole].view(ranks * runs, -1).sum(1), ranks)
        if loads.max() < least:
            best, least = hands, float(loads.max())
        if least <= _EVEN_ENOUGH * loads.double().mean():
            break
    tokens = torch.arange(length)
    dealt = tokens[: whole * BLOCK].view(best.numel(), -1)[best].flatten(1) if whole else best
    rests = tokens[whole * BLOCK :].tensor_split(ranks)
    return [torch.cat(parts).to(device) for parts in zip(dealt, rests, strict=True)]


def _work_of_rows(
    mask_mod: MaskMod, length: int, B: int | None, H: int | None, device: Device
) -> tuple[Tensor, torch.device]:
    """The blocks that each row of blocks keeps, and the device that found them."""
    columns = max(1, -(-length // BLOCK) * (B or 1) * (H or 1))
    band = BLOCK * max(1, _BLOCKS_AT_ONCE // columns)
    counts = [
        create_block_mask(
            shifted(mask_mod, start), B, H, min(band, length - start), length, device, BLOCK,
            separate_full_blocks=False,
        ).kv_num_blocks.sum((0, 1))
        for start in range(0, max(length, 1), band)
    ]  # fmt: skip
    return torch.cat(counts).cpu(), counts[0].device


def _deal(work: Tensor, ranks: int) -> tuple[Tensor, Tensor]:
    """Each rank's runs and load. In each round, the heaviest run goes to the idlest rank."""
    rounds = work.argsort(descending=True, stable=True).view(-1, ranks)
    loads = work.new_zeros(ranks)
    for runs in rounds:
        runs[loads.argsort(stable=True)] = runs.clone()
        loads += work[runs]
    return rounds.T.sort().values, loads
