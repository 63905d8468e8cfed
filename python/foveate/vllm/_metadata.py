"""A step's batch. It is vLLM's own tensors, which stay in place, so any batch suits a graph."""

import math
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import ChunkedLocalAttentionSpec

from foveate._core import StepPlans
from foveate.vllm._options import user_functions
from foveate.vllm._spans import Ranges, Spans


class _Pass(NamedTuple):
    """One run of the model's layers on a batch."""

    context: weakref.ref[Any]  # It holds the batch.
    first_layer: object
    plans: StepPlans


@dataclass
class FoveateMetadata:
    """vLLM's own code reads and writes some of these, by these names."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    common: Any
    spans: Spans | None
    ranges: Ranges | None = None
    latest_pass: _Pass | None = None

    def plans_for(self, layer: object) -> StepPlans:
        """They last for one pass: vLLM may change a batch for the next, or capture that one."""
        context, latest = get_forward_context(), self.latest_pass
        if latest is None or latest.context() is not context or latest.first_layer is layer:
            latest = _Pass(weakref.ref(context), layer, StepPlans(self.seq_lens))
            self.latest_pass = latest
        return latest.plans

    @property
    def mm_prefix_range(self) -> Ranges | None:
        return self.ranges

    @mm_prefix_range.setter
    def mm_prefix_range(self, ranges: Ranges | None) -> None:
        """vLLM sets this once for each layer, after `build`. No later code runs before a replay."""
        if ranges is not None and ranges is not self.ranges:
            assert self.spans is not None
            starts, lengths = self.common.query_start_loc_cpu, self.common.seq_lens_cpu_upper_bound
            self.spans.update(ranges, starts.numpy(), lengths.numpy())
        self.ranges = ranges


class FoveateMetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        _check_configuration(kv_cache_spec, vllm_config)
        self._spans = None
        if vllm_config.model_config.is_mm_prefix_lm:
            self._spans = Spans(vllm_config.scheduler_config.max_num_batched_tokens, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> FoveateMetadata:
        common = common_attn_metadata
        _clear_stale_requests(common)
        table, page = common.block_table_tensor, self.kv_cache_spec.block_size
        capacity = table.shape[1] * page
        if common.max_seq_len > capacity and common.causal:  # As in a warm-up.
            common.seq_lens.clamp_(max=capacity)
        if common.max_query_len > 1:  # Long requests are planned over the table's whole width.
            table = table[:, : max(math.ceil(common.max_seq_len / page), 1)]
        return FoveateMetadata(
            common.num_actual_tokens, common.max_query_len, common.query_start_loc,
            common.seq_lens, table, common.slot_mapping, common.causal, common, self._spans,
        )  # fmt: skip

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> FoveateMetadata:
        metadata = self.build(0, common_attn_metadata)
        metadata.block_table = common_attn_metadata.block_table_tensor  # A replay may fill it.
        if self.vllm_config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL:
            metadata.max_query_len = metadata.num_actual_tokens  # A replay may be one request.
        return metadata


def _check_configuration(spec: Any, config: Any) -> None:
    cause = None
    if getattr(spec, "head_size_v", spec.head_size) != spec.head_size:
        cause = "values whose head size is not the keys'"
    elif config.model_config.is_mm_prefix_lm and (
        config.parallel_config.use_ubatching or config.cache_config.kv_sharing_fast_prefill
    ):
        cause = "multimodal prefixes with micro-batches or kv_sharing_fast_prefill"
    elif isinstance(spec, ChunkedLocalAttentionSpec) and any(user_functions(config)):
        cause = "a mask_mod or score_mod under chunked attention, where vLLM renumbers positions"
    if cause is not None:
        raise NotImplementedError(f"Foveate's back end does not support {cause}")


def _clear_stale_requests(common: Any) -> None:
    """An idle rank pads its dummy batch with requests that have no keys, and any query starts."""
    lengths = common.seq_lens_cpu_upper_bound
    if lengths is None or not len(lengths) or (lengths := lengths.numpy())[-1]:
        return
    used = len(np.trim_zeros(lengths, "b"))
    starts = common.query_start_loc_cpu.numpy()
    if (starts[used:] != starts[used]).any():
        common.query_start_loc[used:] = int(starts[used])
