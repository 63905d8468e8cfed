"""The file of tuning results, which many processes share."""

import contextlib
import fcntl
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from foveate import _core
from foveate._files import replace_file

Result = dict[str, Any]

_FORMAT, _VERSION = "foveate.tuning", 1
_IDENTITY = ("device", "kernels", "key")

_unsaved: list[Result] = []  # They still serve this process.


def path() -> Path:
    if not (file := _core.tuning_file()):
        raise FileNotFoundError("there is no cache folder: set FOVEATE_CACHE_DIR")
    return Path(file)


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
    except ValueError as error:
        raise ValueError(f"{error} (`foveate cache forget` sets it aside)") from None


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


@contextlib.contextmanager
def _locked() -> Iterator[Path]:
    """One process changes the file at a time."""
    file = Path(os.path.realpath(path()))
    if file.exists() and not file.is_file():
        raise ValueError(f"{file} is a folder or a device, but must be a file of tuning results")
    file.parent.mkdir(parents=True, exist_ok=True)
    with Path(f"{file}.lock").open("a") as lock:
        with contextlib.suppress(OSError):  # Whoever shares the file must get the lock too.
            os.chmod(lock.fileno(), file.stat().st_mode & 0o666 | 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield file


def _write(file: Path, found: Iterable[Result]) -> None:
    merged = {tuple(r[name] for name in _IDENTITY): r for r in found}
    content = {
        "format": _FORMAT,
        "version": _VERSION,
        "results": [merged[k] for k in sorted(merged)],
    }
    text = (json.dumps(content, indent=1) + "\n").encode()
    replace_file(file, text)
    # C++ programs read this in its place.
    table = _core.tuning_table(text, [[*k, merged[k]["config"]] for k in sorted(merged)])
    replace_file(f"{file}{_core.TABLE_SUFFIX}", table.encode(), permissions_of=file)


def add(new: Iterable[Result]) -> None:
    """Each replaces an earlier twin."""
    with _locked() as file:
        _write(file, [*stored(), *new])


def forget() -> int | Path:
    """How many results there were or, if the file could not be read, where its copy is."""
    with _locked() as file:
        try:
            removed: int | Path = len(stored())
        except ValueError:
            removed = Path(shutil.copy(file, f"{file}.damaged"))
        _write(file, [])
    return removed


def store(result: Result) -> None:
    try:
        add([result])
    except (OSError, ValueError) as error:
        _unsaved.append(result)
        warnings.warn(f"{error}. A tuning result is kept for this process alone", stacklevel=2)
