"""Refuses the models and calls that would never reach Foveate.

Transformers accepts a registered name for any model and has no hook to object, so a few of its
methods are wrapped. They act only where "foveate" was asked for.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from torch.nn import Module
from transformers import PreTrainedModel

from foveate.hf._accelerate.installing import install_where_needed
from foveate.hf._code import calls_interface, defined_beside
from foveate.hf._refusal import refusal

_NO_CALL = "it has no attention that goes through Transformers' AttentionInterface"


@functools.cache
def install_checks() -> None:
    _precede(PreTrainedModel, "get_correct_attn_implementation", _refuse_in_class_tables)
    _precede(PreTrainedModel, "post_init", _refuse_calls_if_unused)
    _precede(PreTrainedModel, "set_attn_implementation", _refuse_switch_if_unused)
    for name in ("post_init", "set_attn_implementation"):
        _precede(PreTrainedModel, name, _keep_padding_of_selections)


def _precede(owner: type, name: str, check: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def checked(*arguments: Any, **options: Any) -> Any:
        check(*arguments, **options)
        return method(*arguments, **options)

    setattr(owner, name, checked)


def _asks_for_foveate(model: Any) -> bool:
    return bool(model.config._attn_implementation == "foveate")


def _can_call_foveate(model: Module) -> bool:
    kinds: set[type] = {type(module) for module in model.modules()}
    return any(map(calls_interface, kinds))


def _refuse_in_class_tables(model: Module, *_: Any, **__: Any) -> None:
    """Older models pick an attention class from a table, by the implementation's name."""
    if not _asks_for_foveate(model):
        return
    for name, table in defined_beside(type(model)):
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault("foveate", functools.partial(_refuse_own_attention, table["eager"]))


def _refuse_own_attention(kind: type, *_: Any, **__: Any) -> NoReturn:
    raise refusal(
        kind,
        "it does not go through Transformers' AttentionInterface",
        'use "eager", or name only the parts that do, as in {"text_config": "foveate"}',
    )


def _refuse_calls_if_unused(model: Module) -> None:
    """Waits for the first call, as this may yet become a part of a model that does use Foveate."""
    if not _asks_for_foveate(model):
        return
    for part in model.modules():
        hooks = part._forward_pre_hooks
        for key in [key for key, hook in hooks.items() if hook is _refuse_call]:
            del hooks[key]
    if not _can_call_foveate(model):
        model.register_forward_pre_hook(_refuse_call)


def _refuse_call(model: Module, _: Any) -> None:
    if _asks_for_foveate(model) and not _can_call_foveate(model):
        raise refusal(type(model), _NO_CALL, "load it without `attn_implementation`")


def _refuse_switch_if_unused(model: Module, attn_implementation: Any, *_: Any, **__: Any) -> None:
    if attn_implementation == "foveate" and not _can_call_foveate(model):
        raise refusal(type(model), _NO_CALL, "leave it as it is")


def _keep_padding_of_selections(
    model: Module, attn_implementation: Any = None, *_: Any, **__: Any
) -> None:
    is_by_part = isinstance(attn_implementation, dict)
    names = attn_implementation.values() if is_by_part else [attn_implementation]
    if "foveate" in names or _asks_for_foveate(model):
        install_where_needed(model)
