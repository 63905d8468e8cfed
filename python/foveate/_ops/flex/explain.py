"""`explain` and `stats`."""

from dataclasses import dataclass, field
from typing import Any

import torch

from foveate import _core
from foveate._ops.flex.attention import checked_call
from foveate._tune import steered_context


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """How a call runs. Registers and shared memory are 0 on the CPU."""

    backend: str
    route: str = ""  # Which kernels take a call of selected_attention.
    precision: str | None = None  # "fp8" if its matmuls really run in 8 bits.
    config: str
    why_config: str = ""  # Whether it is pinned, tuned or the rules' choice.
    configs: tuple[str, ...] = field(repr=False)  # Kernels that kernel_options could pin.
    tile: tuple[int, int]  # Queries, and consecutive keys. A step may gather several.
    grid_line: int = 0  # If a tile's queries are a patch of a grid, the length of its lines.
    packed_heads: int  # That share one tile.
    splits: int  # Of each row's keys among thread blocks. Backward: of a key tile's work, at most.
    why_unsplit: str = ""  # In the backward pass on a GPU, if splits is 1.
    registers: int  # For each thread that computes.
    spilled_bytes: int
    shared_bytes: int
    serialized_matmuls: bool  # Whether the compiler kept the matmuls from overlapping the softmax.
    wide_integers: bool  # Whether sizes or numbers forced 64 bits on the functions.
    empty_tiles: int  # These three are over all batches and heads.
    partial_tiles: int
    full_tiles: int
    source: str = field(repr=False)

    def __str__(self) -> str:
        lines = [
            f"back end: {self.backend}{self.route and ', ' + self.route}, "
            f"configuration {self.config} ({self.why_config})",
            f"matmuls: {'int8 and e4m3' if self.precision else '16 bits or more'}",
            f"tiles of {self.tile[0]} x {self.tile[1]}: {self.full_tiles:,} full, "
            f"{self.partial_tiles:,} partial, {self.empty_tiles:,} empty",
            f"heads in a tile: {self.packed_heads}; splits of the keys: {self.splits}"
            + (f" ({self.why_unsplit})" if self.why_unsplit else ""),
        ]
        if self.registers:
            lines.append(
                f"registers: {self.registers} ({self.spilled_bytes} bytes spilled); "
                f"shared memory: {self.shared_bytes:,} bytes"
            )
        return "\n".join(lines)


def check_arch(arch: str | None) -> None:
    if arch is not None and not isinstance(arch, str):
        raise TypeError(f'arch is {type(arch).__name__} but must be a string, such as "sm_90a"')


def explain(
    *args: Any, arch: str | None = None, backward: bool = False, jvp: bool = False, **kwargs: Any
) -> Explanation:
    """Takes `flex_attention`'s arguments, and reports what it would do. It waits for the device.

    With `arch="sm_90a"` it compiles for an H100, also from CPU tensors on a machine without one.
    With `backward`, it reports on the backward pass, and on the worst of its kernels. With `jvp`,
    it reports on forward mode, with tangents for the captured tensors that require gradients.
    """
    check_arch(arch)
    if backward and jvp:
        raise ValueError("backward and jvp are both true, but one must be false")
    call = checked_call(*args, **kwargs)
    if call.dropout_p > 0:
        call = call._replace(seed=call.query.new_zeros(2, dtype=torch.int32))
    captured = [] if call.score is None else call.score.tensors
    trainable = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad]
    deterministic = torch.are_deterministic_algorithms_enabled()
    fields = _core.explain(
        steered_context(call.query), call, trainable, arch or "", backward, deterministic, jvp
    )
    return Explanation(**fields)


@dataclass(frozen=True, kw_only=True)
class Stats:
    compiles: int  # GPU kernels compiled.
    disk_loads: int  # GPU kernels read from the cache folder instead.
    compile_seconds: float


def stats() -> Stats:
    """The counters of this process."""
    compiles, disk_loads, seconds = _core.stats()
    return Stats(compiles=compiles, disk_loads=disk_loads, compile_seconds=seconds)
