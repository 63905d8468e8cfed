"""Fast sparse and programmable attention."""

from importlib.metadata import version as _version

from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    noop_mask,
    or_masks,
)

from foveate import hf, masks, scores
from foveate._attention import flex_attention
from foveate._block_mask import create_block_mask
from foveate._explain import Explanation, Stats, explain, stats

__version__ = _version("foveate")

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Explanation",
    "Stats",
    "and_masks",
    "create_block_mask",
    "explain",
    "flex_attention",
    "hf",
    "masks",
    "noop_mask",
    "or_masks",
    "scores",
    "stats",
]
