"""Runs the linear part of a module's own code: its projections, rotary embedding and cache."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from foveate.hf._refusal import refusal

Arguments = dict[str, Any]


class _ScoresReachedError(Exception):
    pass


class _UntilScores(TorchFunctionMode):
    operands: tuple[Tensor, ...] = ()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.matmul and len(args) == 2 and args[0].dim() == args[1].dim() == 4:
            self.operands = args
            raise _ScoresReachedError
        return func(*args, **(kwargs or {}))


def queries_and_keys(indexer: Module, given: Arguments) -> tuple[Tensor, Tensor]:
    """`[B, L, H, size]` and `[B, S, size]`. The indexer is stopped as it multiplies them."""
    mode = _UntilScores()
    try:
        with mode:
            type(indexer).forward(indexer, **given)
    except _ScoresReachedError:
        (q, k), dtype = mode.operands, given["hidden_states"].dtype  # It widens them for that.
        return q.to(dtype), k[:, 0].transpose(1, 2).to(dtype)
    raise refusal(type(indexer), "it does not score its keys with `torch.matmul`")


class WithParts:
    """Stands for `self` in a module's own code, with other parts under some names."""

    def __init__(self, module: Module, **parts: Any) -> None:
        self._module, self._parts = module, parts

    def __getattr__(self, name: str) -> Any:
        return self._parts[name] if name in self._parts else getattr(self._module, name)


def rotary_function(module: Module) -> Callable[..., Any]:
    function: Callable[..., Any] = sys.modules[type(module).__module__].apply_rotary_pos_emb
    return function


def cache_in(given: Arguments) -> Any:
    return given.get("cache", given.get("past_key_values"))
