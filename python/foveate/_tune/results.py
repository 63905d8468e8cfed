"""The file of tuning results, which many processes share."""

import fcntl
import json
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from foveate import _core

Result = dict[str, Any]

_FORMAT, _VERSION = "foveate.tuning", 1
_IDENTITY = ("device", "kernels", "key")

_unsaved: list[Result] = []  # They still serve this process.


def path() -> Path:
    if chosen := os.environ.get("FOVEATE_TUNING_FILE"):
        return Path(chosen)
    if not (folder := _core.cache_folder()):
        raise FileNotFoundError("there is no cache folder: set FOVEATE_CACHE_DIR")
    return Path(folder, "tuning.json")


def read(file: Path) -> list[Result]:
    """Those of every device and kernel version. A ValueError names a file that is no such list."""
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is damaged: {error}") from None
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise ValueError(f"{file} holds no tuning results")
    if not isinstance(version := content.get("version"), int):
        raise ValueError(f"{file} is damaged: its version is {version!r} but must be an integer")
    if version != _VERSION:
        raise ValueError(f"{file} has format {version}, which needs a newer Foveate")
    found = content.get("results")
    if not isinstance(found, list) or not all(map(_is_result, found)):
        raise ValueError(
            f"{file} is damaged: each result must have a device, kernels, key and config"
        )
    return found


def _is_result(entry: object) -> bool:
    return isinstance(entry, dict) and all(
        isinstance(text := entry.get(name), str) and text.isprintable()
        for name in (*_IDENTITY, "config")
    )


def stored() -> list[Result]:
    try:
        return read(path())
    except (FileNotFoundError, NotADirectoryError):
        return []


def usable_on(device: str) -> dict[str, str]:
    """The configuration for each key."""
    try:
        found = stored()
    except (OSError, ValueError) as error:
        warnings.warn(f"{error}. Its results are not used, and it is left as it is", stacklevel=2)
        found = []
    own = device, _core.KERNEL_VERSION
    return {
        r["key"]: r["config"] for r in (*found, *_unsaved) if (r["device"], r["kernels"]) == own
    }


def update(change: Callable[[list[Result]], Iterable[Result]]) -> None:
    """One process at a time, and readers see the old file or the new. A later twin wins."""
    file = path().resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{file}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        merged = {tuple(r[name] for name in _IDENTITY): r for r in change(stored())}
        content = {
            "format": _FORMAT,
            "version": _VERSION,
            "results": [merged[k] for k in sorted(merged)],
        }
        draft = Path(f"{file}.draft")
        draft.write_text(json.dumps(content, indent=1) + "\n")
        draft.replace(file)


def store(result: Result) -> None:
    try:
        update(lambda others: [*others, result])
    except (OSError, ValueError) as error:
        _unsaved.append(result)
        warnings.warn(f"{error}. A tuning result is kept for this process alone", stacklevel=2)
