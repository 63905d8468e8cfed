"""Fast sparse and programmable attention."""

from importlib.metadata import version as _version

from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from foveate import compat, distributed, hf, masks, scores, seer
from foveate._binding import nvrtc as _nvrtc  # noqa: F401
from foveate._binding.faults import raise_faults
from foveate._ops.append import append_to_cache
from foveate._ops.block_mask import create_block_mask
from foveate._ops.block_sparse import block_sparse_attention
from foveate._ops.deepseek.dense import mla_decode
from foveate._ops.deepseek.indexer import indexer_topk, topk
from foveate._ops.deepseek.loss import indexer_loss
from foveate._ops.deepseek.mla import (
    quantize_mla_cache,
    sparse_mla,
    sparse_mla_decode,
    sparse_mla_fwd,
)
from foveate._ops.flex.attention import flex_attention
from foveate._ops.flex.explain import Explanation, Stats, explain, stats
from foveate._ops.merge import merge_states
from foveate._ops.paged import paged_attention
from foveate._ops.sdpa.attention import scaled_dot_product_attention
from foveate._ops.selected.attention import explain_selected, selected_attention
from foveate._ops.varlen.attention import varlen_attention
from foveate._plot import plot_mask
from foveate._tune import autotune
from foveate.compat._activation import activate

__version__ = _version("foveate")

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Explanation",
    "FlexKernelOptions",
    "Stats",
    "activate",
    "and_masks",
    "append_to_cache",
    "autotune",
    "block_sparse_attention",
    "compat",
    "create_block_mask",
    "create_mask",
    "distributed",
    "explain",
    "explain_selected",
    "flex_attention",
    "hf",
    "indexer_loss",
    "indexer_topk",
    "masks",
    "merge_states",
    "mla_decode",
    "noop_mask",
    "or_masks",
    "paged_attention",
    "plot_mask",
    "quantize_mla_cache",
    "raise_faults",
    "scaled_dot_product_attention",
    "scores",
    "seer",
    "selected_attention",
    "sparse_mla",
    "sparse_mla_decode",
    "sparse_mla_fwd",
    "stats",
    "topk",
    "varlen_attention",
]
