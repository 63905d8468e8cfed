"""Multimodal prefixes: the tokens of one image see each other both ways."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveate._functions import MaskMod

Ranges = dict[int, list[tuple[int, int]]]  # For each request, its spans' first and last positions.


class Spans:
    """How far each query's span reaches behind it and ahead of it, in memory that a graph reads."""

    def __init__(self, most_tokens: int, device: torch.device) -> None:
        self._reach = torch.zeros((2, most_tokens), dtype=torch.int32, device=device)
        self._is_clear = True

    def update(self, ranges: Ranges, starts: NDArray[np.int32], lengths: NDArray[np.int32]) -> None:
        """`lengths` may be too high only where a request has left its prompt."""
        reach = None
        for request, spans in ranges.items():
            end = int(lengths[request])
            row_of_zero = int(starts[request + 1]) - end
            for first, last in spans:
                positions = np.arange(max(first, starts[request] - row_of_zero), min(last + 1, end))
                if len(positions):
                    reach = np.zeros(self._reach.shape, np.int32) if reach is None else reach
                    rows = positions + row_of_zero
                    wanted = positions - first, last - positions
                    reach[:, rows] = np.maximum(reach[:, rows], wanted)
        if reach is not None:
            host = torch.from_numpy(reach)
            self._reach.copy_(host.pin_memory() if self._reach.is_cuda else host, non_blocking=True)
        elif not self._is_clear:
            self._reach.zero_()
        self._is_clear = reach is None

    def mask(self, starts: Tensor, lengths: Tensor, window: int | None) -> MaskMod:
        """Causal within `window`, or within one span."""
        reach = self._reach

        def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            row = q - lengths[b] + starts[b + 1]
            keep = kv <= q + reach[1, row]
            if window is None:
                return keep
            return keep & (kv >= q - reach[0, row].clamp(min=window - 1))

        return mask_mod
