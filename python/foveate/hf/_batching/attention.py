"""The function that Transformers calls for each layer of a continuous batch."""

from typing import Any

from torch import Tensor
from torch.nn import Module

from foveate import scores
from foveate.hf._batching.cache import LayerCache, layer_cache
from foveate.hf._batching.steps import Batch, Layer, step_of
from foveate.hf._keywords import check_keywords
from foveate.hf._refusal import refusal

_ONLY_IN_GENERATE = ("position_bias", "indices", "block_indices", "kernel_options", "precision")
_FOR_SAMPLING = ("logits_indices", "logits_processor_args")
_USE_GENERATE = "use `generate`"


def attend(
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    cache: Any = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    owner = type(module)
    if cache is None or "read_index" not in options:
        cause = "it got no paged cache, though its model is batching continuously"
        raise refusal(owner, cause, "use `generate`, once no manager is running")
    index: Any = module.layer_idx
    stored = layer_cache(owner, cache, index)
    batch = _take_batch(options, stored)
    _check_keywords(module, attention_mask, dropout, stored.window, options)
    _check_rows(owner, stored, key, value)

    steps = vars(cache).setdefault("_foveate_steps", {})
    if stored.leads_group:
        step = step_of(batch, stored, query.shape[2])
    else:
        step, earlier = steps[stored.group]
        if index <= earlier:
            cause = "it attends twice with a layer's place in the paged cache"
            raise refusal(owner, cause, _USE_GENERATE)
    steps[stored.group] = step, index

    # Some models keep the rotary embedding in fp32.
    query, key, value = (t[0].transpose(0, 1).to(stored.keys.dtype) for t in (query, key, value))
    score_mod = scores.soft_cap(softcap) if softcap else None
    out = step.run(Layer(query, key, value, stored, scaling, score_mod, s_aux))
    return out.contiguous()[None], None


def _take_batch(options: dict[str, Any], stored: LayerCache) -> Batch:
    kind = "full_attention" if stored.window is None else "sliding_attention"

    def of_kind(given: Any) -> Any:
        return given[kind] if isinstance(given, dict) else given

    longest = "max_seqlen" if "max_seqlen_q" in options else "max_length"
    tables = options.pop("block_table")
    return Batch(
        options.pop("cu_seq_lens_q"),
        of_kind(options.pop("cu_seq_lens_k")),
        options.pop(f"{longest}_q"),
        of_kind(options.pop(f"{longest}_k")),
        options.pop("read_index")[stored.group],
        options.pop("write_index")[stored.group],
        None if tables is None else tables[stored.group],
    )


def _check_keywords(
    module: Module, mask: Tensor | None, dropout: float, window: int | None, options: dict[str, Any]
) -> None:
    cause = None
    if mask is not None:
        cause = "it makes a mask of its own"
    elif options.pop("is_causal", None) is False or not getattr(module, "is_causal", True):
        cause = "it is not causal"
    elif dropout and module.training:
        cause = "it asks for dropout"
    elif (stated := options.get("sliding_window")) and stated != window:
        cause = f"its window is {stated}, but that of its paged cache is {window}"
    for name in _ONLY_IN_GENERATE:
        if options.get(name) is not None:
            cause = f"it passes `{name}`"
    if cause is not None:
        raise refusal(type(module), f"{cause}, in continuous batching", _USE_GENERATE)
    check_keywords(type(module), options | dict.fromkeys(_FOR_SAMPLING))


def _check_rows(owner: type, stored: LayerCache, key: Tensor, value: Tensor) -> None:
    for name, rows, pages in (("keys", key, stored.keys), ("values", value, stored.values)):
        if (rows.shape[0], rows.shape[1], rows.shape[3]) != (1, *pages.shape[2:]):
            cause = f"its {name} of shape {list(rows.shape)} do not fit Transformers' paged cache"
            raise refusal(owner, cause, _USE_GENERATE)
