"""A call is a named tuple of tensors, numbers, lists and tapes, which keeps that form throughout.

Its functions are the fields `score` and `mask`. It may extend another call, in the field `call`.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from foveate import _core
from foveate._functions import MaskMod, ScoreMod
from foveate._functions.record import record_mask, record_score
from foveate._functions.record.tape import Tape
from foveate._functions.serialize import Written, pack, text_of, unpack

Value = TypeVar("Value")

_SCALARS = frozenset((type(None), bool, int, float, str))


class Unrecorded(NamedTuple):
    """Stands for a tape while Dynamo traces, which it cannot do to the recorder."""

    function: Callable[..., Any] | None


def record_functions(
    score_mod: ScoreMod | None, mask_mod: MaskMod | None, device: torch.device
) -> tuple[Any, Any]:
    """A call's `score` and `mask`."""
    if is_dynamo_compiling():
        return Unrecorded(score_mod), Unrecorded(mask_mod)
    return (
        None if score_mod is None else record_score(score_mod, device),
        None if mask_mod is None else record_mask(mask_mod, device),
    )


# In any nesting of tuples, lists and tapes. Every call asks, so the binding does the walk.
tensors_in = _core.tensors_in


def replaced(value: Value, new: Callable[[Any], Any], kind: type = Tensor) -> Value:
    """With `new(old)` for each instance of `kind` in it."""
    result: Any = value
    if isinstance(value, (tuple, list)):
        # Every call that trains comes here twice, so the usual items skip the recursion.
        items = [
            old
            if (own := type(old)) in _SCALARS or (own is tuple and not old)
            else (new(old) if own is kind else replaced(old, new, kind))
            for old in value
        ]
        result = value._make(items) if hasattr(value, "_make") else items
    elif isinstance(value, kind):
        result = new(value)
    elif isinstance(value, Tape):
        held = value.tensors, value.numbers, value.bits
        if value.tensors or value.bits is not None or not _SCALARS.issuperset(map(type, held[1])):
            result = copy.copy(value)
            result.tensors, result.numbers, result.bits = replaced(held, new, kind)
    return result  # type: ignore[no-any-return]


def fields_of(call: Any) -> dict[str, Any]:
    """With those of the call that it extends."""
    fields = dict(zip(call._fields, call, strict=True))
    if "call" in fields:
        fields.update(fields_of(fields.pop("call")))
    return fields


def field_of(call: Any, name: str) -> Any:
    """`fields_of(call).get(name)`, but quicker."""
    if name in call._fields:
        return getattr(call, name)
    return field_of(call.call, name) if "call" in call._fields else None


def call_from(kind: Any, fields: dict[str, Any]) -> Any:
    """The reverse of `fields_of`. A missing field gets its default."""
    own = {name: fields[name] for name in kind._fields if name in fields}
    if "call" in kind._fields:
        own["call"] = call_from(kind.__annotations__["call"], fields)
    return kind(**own)


def written(call: Any) -> Any:
    """With its tapes in a form that Dynamo can hand to `arguments_of`."""
    fields = fields_of(call)
    tapes = {name: fields[name] for name in ("score", "mask") if fields.get(name) is not None}
    text = text_of([*tapes.values()])
    fields |= {name: Written(text, t.numbers, t.tensors, t.bits) for name, t in tapes.items()}
    return call_from(type(call), fields)


def arguments_of(call: Any, names: Sequence[str]) -> list[Any]:
    """Those of an operator, whose schema gives the names. Only here do tapes become text."""
    fields = fields_of(call)
    if "functions" in names:
        packed = pack([fields.get("score"), fields["mask"]])
        fields["functions"], fields["captured"], fields["integers"] = packed
    return [fields[name] for name in names]


def call_of(kind: Any, names: Sequence[str], arguments: Sequence[Any]) -> Any:
    """The reverse of `arguments_of`. The dispatcher leaves out last arguments with defaults."""
    fields = dict(zip(names, arguments, strict=False))
    if "functions" in fields:
        device = next(value for value in arguments if isinstance(value, Tensor)).device
        packed = fields["functions"], fields["captured"], fields["integers"], device
        fields["score"], fields["mask"] = unpack("score_mod", *packed), unpack("mask_mod", *packed)
    return call_from(kind, fields)
