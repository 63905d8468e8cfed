"""An operation's keywords are obeyed or refused, under any of PyTorch's names for them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

_SYNONYMS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "x2": "other",
    **dict.fromkeys(("input", "self", "x", "x1", "a", "A"), "x"),
}
# With these values they ask for nothing.
_IDLE = {
    "out": (None,),
    "layout": (None, torch.strided),
    "requires_grad": (False,),
    "pin_memory": (None, False),
}


def in_usual_form(keywords: Mapping[str, Any]) -> dict[str, Any]:
    usual = {}
    for name, value in keywords.items():
        if not any(value is idle for idle in _IDLE.get(name, ())):
            usual[_SYNONYMS.get(name, name)] = value
    return usual


def mismatch_of(
    function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
) -> str:
    """Why the function cannot be called so, or nothing if it can."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        return str(error)
    return ""
