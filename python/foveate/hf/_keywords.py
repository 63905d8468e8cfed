"""Sees to it that no keyword which could change the result is dropped."""

from typing import Any

from foveate.hf._code import only_passes_through
from foveate.hf._refusal import refusal

_OBEYED = {
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "kernel_options",
    "position_ids",
    "precision",
    "sliding_window",
}
_HINTS = {"max_length_q", "max_length_k", "deterministic"}  # For FlashAttention's launches.
_FOR_OTHER_LAYERS = {
    "cache_position",
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "seq_idx",
    "use_cache",
}
_SELECTIONS = {"indices", "block_indices"}
_KNOWN = frozenset(_OBEYED | _SELECTIONS | _HINTS | _FOR_OTHER_LAYERS)
# Those that say nothing more to one query than its mask does.
IDLE_IN_DECODING = _KNOWN - _SELECTIONS - {"cu_seq_lens_q", "cu_seq_lens_k", "kernel_options"}


def check_keywords(owner: type, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if value is None or name in _KNOWN:
            continue
        if name == "output_attentions":
            if value:
                cause = "`output_attentions` asks for weights that are never stored"
                raise refusal(owner, cause, 'use "eager"')
        elif not only_passes_through(owner, name):
            raise refusal(owner, f"it passes `{name}`, which Foveate does not know")
