"""An operator cannot take a process group, so it takes the group's name."""

from typing import Any

import torch.distributed as dist


def group_named(name: str) -> Any:
    c10d: Any = dist.distributed_c10d
    return c10d._resolve_process_group(name) if name else None
