"""`foveate tune` and `foveate cache`."""

import contextlib
import logging
import runpy
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table

import foveate
from foveate import _core
from foveate._functions import MaskMod
from foveate._tune import results


def _show(found: Sequence[results.Result]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for heading in ("call", "configuration", "us", "default, us", "device"):
        table.add_column(heading, overflow="fold")
    for result in found:
        stale = "" if result["kernels"] == _core.KERNEL_VERSION else " (other kernels: not used)"
        times = [str(result.get(name, "")) for name in ("microseconds", "default_microseconds")]
        table.add_row(result["key"], result["config"], *times, result["device"] + stale)
    Console(markup=False, emoji=False, highlight=False).print(table)


@contextlib.contextmanager
def _progress() -> Iterator[None]:
    log, handler = (
        logging.getLogger("foveate"),
        RichHandler(console=Console(stderr=True), show_path=False),
    )
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)


def _attend(shape: Sequence[int], options: Namespace) -> None:
    batch, heads, key_heads, queries, keys, size = shape
    q, k, v = (
        torch.randn(
            batch,
            *sizes,
            size,
            device="cuda",
            dtype=getattr(torch, options.dtype),
            requires_grad=options.backward,
        )
        for sizes in ((heads, queries), (key_heads, keys), (key_heads, keys))
    )
    mask_mod: MaskMod | None = foveate.masks.causal if options.causal else None
    if options.window is not None:
        mask_mod = foveate.masks.sliding_window(options.window)
    if mask_mod is not None and queries != keys:
        mask_mod = foveate.masks.shifted(mask_mod, keys - queries)
    out = foveate.flex_attention(q, k, v, enable_gqa=True, mask_mod=mask_mod)
    if options.backward:
        out.backward(torch.randn_like(out))


def _run_script(script: str, arguments: Sequence[str]) -> None:
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def tune(options: Namespace) -> None:
    if not options.shape and options.script is None:
        raise ValueError("tune must be given a script or a --shape")
    if any(size < 1 for shape in options.shape for size in shape):
        raise ValueError("each size of --shape must be at least 1")
    if not torch.cuda.is_available():
        raise ValueError("PyTorch finds no GPU, and the CPU's kernels have nothing to tune")
    before = results.stored()  # A damaged file is refused now, not after minutes of tuning.
    with _progress(), foveate.autotune():
        for shape in options.shape:
            _attend(shape, options)
        if options.script is not None:
            _run_script(options.script, options.arguments)
    new = [result for result in results.stored() if result not in before]
    if new:
        _show(new)
    print(f"{len(new)} new results are in {results.path()}")


def _kernel_files() -> list[Path]:
    folder = _core.cache_folder()
    return list(Path(folder).glob("*.kernel")) if folder else []


def show_cache(_: Namespace) -> None:
    files = _kernel_files()
    size = sum(file.stat().st_size for file in files) / 2**20
    print(f"{len(files)} compiled kernels, {size:.1f} MiB, in {_core.cache_folder()}")
    found = results.stored()
    print(f"{len(found)} tuning results in {results.path()}")
    if found:
        _show(found)


def clear_kernels(_: Namespace) -> None:
    files = _kernel_files()
    for file in files:
        file.unlink(missing_ok=True)
    print(f"Removed {len(files)} compiled kernels. The tuning results stay")


def forget_results(_: Namespace) -> None:
    if isinstance(removed := results.forget(), int):
        print(f"Removed {removed} tuning results from {results.path()}")
    else:
        print(f"Emptied {results.path()}, which could not be read. What it held is in {removed}")


def merge_results(options: Namespace) -> None:
    theirs = results.read(options.file)
    results.add(theirs)
    print(f"Merged {len(theirs)} tuning results into {results.path()}")
