"""DTensors that are sharded by batch or by head."""

import copy
import math
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import Placement

from foveate._functions.record.rewrite import moved
from foveate._functions.record.tape import Tape

BATCH, HEADS = 0, 1


class Layout:
    """Where this rank's part of the query lies."""

    def __init__(self, query: DTensor) -> None:
        self.query, self.mesh = query, query.device_mesh
        self.axes = [_axis_of(placement, "query") for placement in query.placements]
        self.starts, self.sizes = [0, 0], list(query.shape[:2])
        for dim, axis in enumerate(self.axes):
            if axis is not None:
                chunk = -(-self.sizes[axis] // self.mesh.size(dim))
                skipped = min(chunk * self.mesh.get_local_rank(dim), self.sizes[axis])
                self.starts[axis] += skipped
                self.sizes[axis] = min(chunk, self.sizes[axis] - skipped)

    def keys(self, tensor: Tensor, name: str) -> Tensor:
        """Sharded like the query, except that an axis of size 1 is shared."""
        if not isinstance(tensor, DTensor) or tensor.device_mesh != self.mesh:
            raise TypeError(f"{name} must be a DTensor on query's mesh, since query is one")
        shared = [a is not None and tensor.shape[a] == 1 < self.query.shape[a] for a in self.axes]
        wanted = [None if one else axis for one, axis in zip(shared, self.axes, strict=True)]
        if [_axis_of(placement, name) for placement in tensor.placements] != wanted:
            placements = tuple(Replicate() if axis is None else Shard(axis) for axis in wanted)
            raise ValueError(
                f"{name} has placements {tensor.placements} but must have {placements}"
            )
        batches, heads = tensor.shape[:2]
        if batches not in (1, self.query.shape[BATCH]) or self.query.shape[HEADS] % max(heads, 1):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but must have query's batch size or 1, and "
                f"query's {self.query.shape[HEADS]} heads must be divisible by its own"
            )
        parts = math.prod(self.mesh.size(dim) for dim, axis in enumerate(wanted) if axis == HEADS)
        if heads != self.query.shape[HEADS] and heads % parts:
            raise ValueError(f"{name}'s {heads} grouped heads must be divisible by {parts} shards")
        summed = [Partial() if one else p for one, p in zip(shared, tensor.placements, strict=True)]
        return tensor.to_local(grad_placements=summed)

    def whole(self, tensor: Tensor, name: str) -> Tensor:
        """Of a tensor that is indexed by global positions. Each shard adds to its gradient."""
        if isinstance(tensor, DTensor) and tensor.device_mesh == self.mesh:
            summed = [Replicate() if axis is None else Partial() for axis in self.axes]
            return tensor.full_tensor(grad_placements=summed)
        if tensor.requires_grad:
            raise TypeError(f"{name} needs a gradient, so it must be a DTensor on query's mesh")
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def function(self, tape: Tape | None) -> Tape | None:
        if tape is not None:
            tape = copy.copy(tape)
            tape.tensors = [self.whole(t, f"a tensor that {tape.name} reads") for t in tape.tensors]
        batch, head = self.starts
        return moved(tape, lambda b, h, q, kv: (b + batch, h + head, q, kv))

    def part(self, tensor: Tensor, name: str, *axes: int) -> Tensor:
        """Of a tensor whose first axes are those, or have size 1."""
        tensor = self.whole(tensor, name)
        for at, axis in enumerate(axes):
            if tensor.shape[at : at + 1] == (self.query.shape[axis],):
                tensor = tensor.narrow(at, self.starts[axis], self.sizes[axis])
            elif len(axes) == 1 or tensor.shape[at : at + 1] != (1,):
                raise ValueError(
                    f"{name} has shape {list(tensor.shape)} but must fit the whole query's, "
                    f"{list(self.query.shape)}"
                )
        return tensor

    def result(self, local: Tensor | None) -> Any:
        if local is None or local.dim() == 1:  # It was not asked for.
            return None
        shape = self.query.shape[:2] + local.shape[2:]
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        placements = self.query.placements
        return DTensor.from_local(
            local.contiguous(), self.mesh, placements, shape=shape, stride=strides
        )


def _axis_of(placement: Placement, name: str) -> int | None:
    if type(placement) is Replicate:
        return None
    if type(placement) is Shard and placement.dim in (BATCH, HEADS):
        return placement.dim
    raise ValueError(
        f"{name} has the placement {placement!r} but must be replicated, or sharded by batch or "
        "head. For a sharded sequence, use foveate.distributed.context_parallel_attention"
    )
