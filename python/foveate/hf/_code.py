"""What a model's code mentions. Transformers declares neither its keywords nor their readers."""

import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers import AttentionInterface, PreTrainedModel

_INTERFACE_NAMES = ("ALL_ATTENTION_FUNCTIONS", "AttentionInterface")


def _words(item: object) -> Iterator[str]:
    if isinstance(item, str):
        yield item
    elif isinstance(item, CodeType):
        yield from _words((item.co_names, item.co_consts))
    elif isinstance(item, tuple):
        for part in item:
            yield from _words(part)


def _own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in PreTrainedModel.__mro__]


def defined_beside(kind: type) -> Iterator[tuple[str, Any]]:
    """The globals of the files that define this class and its bases."""
    for base in _own_classes(kind):
        yield from list(getattr(sys.modules.get(base.__module__), "__dict__", {}).items())


def _methods(kind: type) -> list[Any]:
    members = (member for base in _own_classes(kind) for member in vars(base).values())
    functions = (inspect.unwrap(member) for member in members if inspect.isfunction(member))
    return [function for function in functions if inspect.isfunction(function)]


@functools.cache
def calls_interface(kind: type) -> bool:
    """Whether a method of this class, or a function that it names, looks up an implementation."""
    waiting, seen = _methods(kind), set()
    while waiting:
        function = waiting.pop()
        for word in _words(function.__code__):
            meant = function.__globals__.get(word)
            if word in _INTERFACE_NAMES or isinstance(meant, AttentionInterface):
                return True
            if inspect.isfunction(meant) and meant not in seen:
                seen.add(meant)
                waiting.append(meant)
    return False


@functools.cache
def _meant_for_attention(kind: type) -> frozenset[str] | None:
    """The words of this class and of its eager attention, if it has one."""
    eager = [
        inspect.unwrap(function).__code__
        for name, function in defined_beside(kind)
        if "eager" in name and inspect.isfunction(function)
    ]
    if not eager:
        return None
    written = tuple(method.__code__.co_consts for method in _methods(kind))
    return frozenset(_words((written, *eager, *(code.co_varnames for code in eager))))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def only_passes_through(kind: type, keyword: str) -> bool:
    """Models hand every keyword of their caller's down to attention, `labels` and all.

    One that neither the attention module nor its eager function mentions cannot change the result.
    """
    words = _meant_for_attention(kind)
    return words is not None and keyword not in words


@functools.cache
def _words_of(kind: type) -> frozenset[str]:
    return frozenset(_words(tuple(method.__code__ for method in _methods(kind))))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def mentions(kind: type, word: str) -> bool:
    return word in _words_of(kind)


@functools.cache
def _builds_bidirectional_masks(kind: type) -> bool:
    return any(name.startswith("create_bidirectional") for name, _ in defined_beside(kind))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_skip_masks(kind: type) -> bool:
    """Whether None may stand for a mask that keeps every key, as it does for eager attention."""
    return _builds_bidirectional_masks(kind)
