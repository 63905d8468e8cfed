"""One layer's attention, and its writes to the cache.

The host bounds a small model's steps, and vLLM's own tensors need none of the public functions'
checks for aliases and tracing. So both go straight to the core, which still checks the rest.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from foveate import _core
from foveate._binding.tensors import context_of
from foveate._functions import MaskMod
from foveate._machinery.calls import record_functions
from foveate._ops.append import AppendCall
from foveate._ops.paged import PagedCall, _attend
from foveate._ops.varlen.attention import varlen_attention
from foveate.vllm._functions import band, narrowed, score_function
from foveate.vllm._metadata import FoveateMetadata
from foveate.vllm._options import user_functions

E4M3_NAMES = ("fp8", "fp8_e4m3")


class FoveateImpl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | Tensor | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **unknown: Any,
    ) -> None:
        config = get_current_vllm_config()
        user = user_functions(config)
        lacking = [name for name, value in unknown.items() if value is not None]
        if attn_type == AttentionType.ENCODER_DECODER and any(user):
            lacking.append("a mask_mod or score_mod in a model with cross-attention")
        if self.total_cp_world_size > 1:
            lacking.append("context parallelism")
        if lacking:
            raise NotImplementedError(f"Foveate's back end does not support {', '.join(lacking)}")

        # vLLM reads these.
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.attn_type = attn_type

        slopes = None
        if alibi_slopes is not None:
            device = config.device_config.device
            slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device)
        self._score = score_function(logits_soft_cap, slopes, use_alibi_sqrt, user.score_mod)
        self._window, self._user_mask = sliding_window, user.mask_mod
        self._masks = {
            causal: narrowed(band(causal, sliding_window), user.mask_mod)
            for causal in (False, True)
        }
        # vLLM drops the spans that are longer than the model's window.
        longest_span = getattr(config.model_config.hf_text_config, "sliding_window", None)
        self._window_holds_spans = sliding_window in (None, longest_span)
        self._sinks = sinks  # The model loads their values later.
        self._is_cached = attn_type in (AttentionType.DECODER, AttentionType.ENCODER_DECODER)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self._is_cached or not kv_cache.numel():  # There is none while memory is measured.
            return
        tokens = min(key.shape[0], slot_mapping.shape[0])
        key, value, slots = _first(tokens, key, value, slot_mapping)
        of_keys, of_values = self._scales(layer)
        call = AppendCall(key, value, *self._pages(kv_cache), slots, None, of_keys, None, of_values)
        _core.append_to_cache(context_of(kv_cache), call)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FoveateMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Foveate's back end does not quantise its output")
        batch = attn_metadata
        if batch is None:  # vLLM is measuring memory.
            return output.zero_()
        query, out = _first(batch.num_actual_tokens, query, output)
        if self._is_cached:
            self._attend_paged(layer, query, kv_cache, batch, out)
            return output
        key, value = _first(len(query), key, value)
        found = varlen_attention(
            query, key, value, score_mod=self._score, mask_mod=self._mask(batch), scale=self.scale,
            sinks=self._sinks, cu_seqlens_q=batch.query_start_loc,
        )  # fmt: skip
        out.copy_(found)
        return output

    def _attend_paged(
        self, layer: Any, query: Tensor, kv_cache: Tensor, batch: FoveateMetadata, out: Tensor
    ) -> None:
        keys, values = self._pages(kv_cache)
        score, mask = record_functions(self._score, self._mask(batch), query.device)
        of_keys, of_values = self._scales(layer)
        call = PagedCall(
            query, keys, values, batch.block_table, batch.seq_lens, self._sinks, self.scale,
            batch.query_start_loc, int(batch.max_query_len), score, mask, with_lse=False,
            key_scales=of_keys, value_scales=of_values,
        )  # fmt: skip
        _attend.run(call, out, batch.plans_for(self))

    def _mask(self, batch: FoveateMetadata) -> MaskMod | None:
        if not self._is_cached:
            return self._masks[False]
        if batch.spans is None or batch.ranges is None or not batch.causal:
            return self._masks[batch.causal]
        if batch.max_query_len == 1 and self._window_holds_spans:
            return self._masks[True]
        in_reach = batch.spans.mask(batch.query_start_loc, batch.seq_lens, self._window)
        return narrowed(in_reach, self._user_mask)

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        if self.kv_cache_dtype in E4M3_NAMES:  # vLLM allocates bytes.
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
        keys, values = kv_cache.unbind(1)
        return keys, values

    def _scales(self, layer: Any) -> tuple[Tensor | None, Tensor | None]:
        if self.kv_cache_dtype not in E4M3_NAMES:
            return None, None
        return layer._k_scale, layer._v_scale


def _first(count: int, *tensors: Tensor) -> list[Tensor]:
    """Without the rows that pad a batch to its graph's size."""
    return [tensor if tensor.shape[0] == count else tensor[:count] for tensor in tensors]
