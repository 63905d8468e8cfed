"""Context parallelism: attention over a sequence that is sharded among processes."""

from foveate.distributed._attention import context_parallel_attention
from foveate.distributed._balance import balanced_positions

__all__ = ["balanced_positions", "context_parallel_attention"]
