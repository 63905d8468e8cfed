"""What the back end supports. vLLM asks at start-up, and refuses the rest."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.attention.backends.utils import get_kv_cache_layout

from foveate.vllm._layer import E4M3_NAMES, FoveateImpl
from foveate.vllm._metadata import FoveateMetadataBuilder

_LARGEST_HEAD = 512
_ROW_ALIGNMENT = 16  # Bytes. A GPU would copy any other cache at each call.
_NAMED_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class FoveateBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", *_NAMED_DTYPES, *E4M3_NAMES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up among its own names.

    @staticmethod
    def get_impl_cls() -> type[FoveateImpl]:
        return FoveateImpl

    @staticmethod
    def get_builder_cls() -> type[FoveateMetadataBuilder]:
        return FoveateMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes() -> list[MultipleOf]:
        return [MultipleOf(1)]

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        # With pages first, layers of different kinds can share an allocation.
        return num_blocks, 2, block_size, num_kv_heads, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """The layouts that vLLM's cache connectors ask for. The kernels take any strides."""
        is_by_head = get_kv_cache_layout() == "HND"
        if include_num_layers_dimension:
            return (1, 2, 4, 0, 3, 5) if is_by_head else (1, 0, 2, 3, 4, 5)
        return (0, 1, 3, 2, 4) if is_by_head else (0, 1, 2, 3, 4)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _LARGEST_HEAD

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        is_e4m3 = kv_cache_dtype in E4M3_NAMES
        if is_e4m3 and dtype == torch.float32:
            return "an FP8 cache needs a model in bfloat16 or float16"
        if _NAMED_DTYPES.get(kv_cache_dtype or "auto", dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that dtype, not {dtype}"
        multiple = _ROW_ALIGNMENT // (1 if is_e4m3 else dtype.itemsize)
        if head_size % multiple:
            return f"head_size is {head_size} but must be divisible by {multiple}"
        return None
