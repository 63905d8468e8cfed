"""The user's functions, which are named so that every worker can import them."""

import pkgutil
from typing import Any, NamedTuple

import torch

from foveate._functions import MaskMod, ScoreMod
from foveate._functions.ready import Ready, check_function
from foveate._machinery.calls import record_functions

_WHERE = 'additional_config["foveate"]'


class Functions(NamedTuple):
    score_mod: ScoreMod | None = None
    mask_mod: MaskMod | None = None


def user_functions(config: Any) -> Functions:
    """Recording them here makes a bad one stop the start-up, and not the first request."""
    extras = config.additional_config
    names = extras.get("foveate", {}) if isinstance(extras, dict) else {}
    if not isinstance(names, dict):
        raise TypeError(f"{_WHERE} is {type(names).__name__} but must be a dict")
    for key in names:
        if key not in Functions._fields:
            raise ValueError(f"{_WHERE} has {key!r} but may have only score_mod and mask_mod")
    device = torch.empty(0, device=config.device_config.device).device
    functions = Functions(**{key: _imported(key, name, device) for key, name in names.items()})
    record_functions(*functions, device)
    return functions


def _imported(key: str, name: Any, device: torch.device) -> Any:
    if not isinstance(name, str):
        raise TypeError(f'{key} is {type(name).__name__} but must be a name, "module:function"')
    try:
        function = check_function(pkgutil.resolve_name(name), key)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"{key} is {name!r}, which cannot be imported: {error}") from error
    return function.to(device) if isinstance(function, Ready) else function
