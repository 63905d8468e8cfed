"""Causal masks and windows whose diagonal is moved."""

import functools
from dataclasses import dataclass

from torch import Tensor
from torch.compiler import is_compiling

from foveate.masks import ReadyMask, causal


@dataclass(frozen=True, eq=False, repr=False)
class Band(ReadyMask):
    """Keeps the keys from `q + first` to `q + last`. One of the two ends may be open."""

    first: int | None
    last: int | None

    def __call__(self, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        if self.last is None:
            return kv >= q + self.first  # type: ignore[operator]
        below = kv <= q if type(self.last) is int and self.last == 0 else kv <= q + self.last
        return below if self.first is None else below & (kv >= q + self.first)


@functools.lru_cache(maxsize=64)
def _kept_band(first: int | None, last: int | None) -> ReadyMask:
    return causal if first is None and last == 0 else Band(first, last)


def band(before: int | None, after: int | None, lead: int = 0) -> ReadyMask | None:
    """So many keys on either side of `q + lead`. Equal masks are one object, recorded once."""
    if before is None and after is None:
        return None
    first, last = None if before is None else lead - before, None if after is None else lead + after
    is_symbolic = is_compiling() or type(lead) is not int
    return Band(first, last) if is_symbolic else _kept_band(first, last)
