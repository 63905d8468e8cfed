"""Both passes. At step s a rank works on keys from s ranks back, while the next ones arrive."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from foveate._functions.record.rewrite import lowered
from foveate._ops.flex import call as flex
from foveate._ops.flex.call import BackwardCall, Call, Gradients
from foveate._ops.merge import merge_states
from foveate.distributed._shards import Shards

_KEYS, _GRADIENTS = 0, 2  # Tags: both may be under way between two ranks.
_FAR = 256  # As `is_far` in kernels/params/row_terms.h.


class _Transfer:
    """Sends two tensors `distance` ranks on, and receives `count` tokens from as far back."""

    def __init__(
        self, shards: Shards, distance: int, outgoing: Sequence[Tensor], count: int, tag: int
    ) -> None:
        self._outgoing = [tensor.contiguous() for tensor in outgoing]
        self._incoming = [t.new_empty(*t.shape[:2], count, t.shape[3]) for t in outgoing]
        operations = [
            dist.P2POp(move, tensor, None, shards.group, tag + at, group_peer=peer % shards.ranks)
            for move, tensors, peer in (
                (dist.isend, self._outgoing, shards.rank + distance),
                (dist.irecv, self._incoming, shards.rank - distance),
            )
            for at, tensor in enumerate(tensors)
            if tensor.numel() > 0
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        for request in self._requests:
            request.wait()
        return self._incoming


def _steps(shards: Shards) -> Iterator[Call]:
    """Each rank's keys in turn, starting with its own. Those of a step may be none."""
    own = held = list(shards.call[1:3])
    for step in range(1, shards.ranks + 1):
        next_keys = None
        if step < shards.ranks:
            owed = shards.owed[(shards.rank + step) % shards.ranks]
            outgoing = [tensor.index_select(2, owed) for tensor in own]
            count = len(shards.wanted[shards.rank - step])
            next_keys = _Transfer(shards, step, outgoing, count, _KEYS)
        yield shards.call_on((shards.rank - step + 1) % shards.ranks, *held)
        if next_keys is not None:
            held = next_keys.wait()


def _merged(calls: Iterable[Call], own: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The results of all the calls' keys without the sinks. The output is in fp32."""
    total = torch.zeros_like(flex.empty_output(own.query, own.value), dtype=torch.float32)
    lse = flex.empty_statistic(own.query).fill_(-torch.inf)
    largest = lse.clone() if own.max_scores else lse.new_empty(0)
    for call in calls:
        if call.key.shape[2] == 0:
            continue
        part, part_lse, scores = flex.attend(call._replace(sinks=None))
        assert part_lse is not None
        total, lse = merge_states(torch.stack([total, part]), torch.stack([lse, part_lse]))
        if scores is not None:
            largest = torch.maximum(largest, scores)
    return total, lse, largest


def attend(shards: Shards) -> tuple[Tensor, Tensor, Tensor]:
    own = shards.call
    total, lse, largest = _merged(_steps(shards), own)
    base = lse.where((lse.abs() > _FAR) & lse.isfinite(), 0)
    above = lse
    if shards.anywhere(base):  # The parts' lse were rounded too coarsely to weigh them.
        del total
        calls = (call._replace(score=lowered(call.score, base)) for call in _steps(shards))
        total, above, _ = _merged(calls, own)
        lse = base + above
    if own.sinks is not None:
        lses = torch.stack([above, own.sinks.float()[:, None] - base])
        total, _ = merge_states(torch.stack([total, torch.zeros_like(total)]), lses)
    return flex.empty_output(own.query, own.value).copy_(total), lse, largest


def _row_sums(shards: Shards, backward: BackwardCall) -> Tensor:
    """Of the rows for which `out` and `lse` are too coarse, over all keys. The others' are zero."""
    query = shards.call.query
    sums = query.new_zeros(*query.shape[:3], 3, dtype=torch.float32)
    own = shards.call_on(shards.rank, *shards.call[1:3])  # Empty only if there are no rows.
    flex.differentiate(backward._replace(call=own), sums, only_row_sums=True)
    if shards.anywhere(sums):
        for call in itertools.islice(_steps(shards), 1, None):
            flex.differentiate(backward._replace(call=call), sums, only_row_sums=True)
    return sums


def differentiate(shards: Shards, backward: BackwardCall) -> Gradients:
    """Given the whole sequence's `out`, `lse` and row sums, the steps' gradients just add up."""
    sums = _row_sums(shards, backward)
    parts = (flex.differentiate(backward._replace(call=call), sums) for call in _steps(shards))
    own = next(parts)  # The sinks' gradient is whole already.
    d_query, d_key, d_value = (gradient.float() for gradient in own[:3])

    def add_returned(transfer: _Transfer, keys: Tensor) -> None:
        for total, part in zip((d_key, d_value), transfer.wait(), strict=True):
            total.index_add_(2, keys, part.float())

    returning = None
    for step, part in enumerate(parts, 1):
        keys = shards.owed[(shards.rank + step) % shards.ranks]
        earlier, returning = (
            returning,
            (_Transfer(shards, -step, part[1:3], len(keys), _GRADIENTS), keys),
        )
        d_query += part[0]
        if own[4] is not None and part[4] is not None:
            own[4].add_(part[4])
        if earlier is not None:
            add_returned(*earlier)
    if returning is not None:
        add_returned(*returning)
    for gradient, total in zip(own[:3], (d_query, d_key, d_value), strict=True):
        gradient.copy_(total)
    return own
