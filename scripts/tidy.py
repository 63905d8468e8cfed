"""Runs clang-tidy on every source of ours in a build: python scripts/tidy.py BUILD_FOLDER

Most of a file's time goes to the headers, so files with the same flags are checked as one. They are
joined as text, since some checks ignore what is included. A group that fails is halved: a finding
is then reported with its own file and line, and two files may use one private name.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCES = {file for top in ("python", "src", "tests") for file in (ROOT / top).rglob("*.cpp")}
# Another file's use of the name would hide that one of these is unused.
IMPORTS_A_NAME = re.compile(r"^(using [\w:]+;| *namespace \w+ =)", re.MULTILINE)
# The build's outputs, and its precompiled header, which only its own compiler can read.
UNWANTED = re.compile(r" (-o \S+|-c .*|(-Xclang )?-include(-pch)? (-Xclang )?\S*cmake_pch\S*)")

Flags = tuple[str, ...]


def our_sources(unit: Path) -> list[Path]:
    names = [str(unit)]
    if unit.parent.name == "Unity":
        names = re.findall(r'#include "(.*)"', unit.read_text("utf-8"))
    return [file for name in names if (file := Path(name).resolve()) in SOURCES]


def groups(build: Path) -> list[tuple[Flags, list[Path]]]:
    """The largest comes first."""
    found = defaultdict(list)
    for entry in json.loads((build / "compile_commands.json").read_text("utf-8")):
        flags = tuple(shlex.split(UNWANTED.sub("", entry["command"]))[1:])
        for file in our_sources(Path(entry["file"])):
            alone = IMPORTS_A_NAME.search(file.read_text("utf-8"))
            found[flags, file if alone else None].append(file)
    return sorted(
        ((key[0], sorted(files)) for key, files in found.items()), key=lambda g: -len(g[1])
    )


def tidy(flags: Flags, file: Path) -> str:
    command = [
        "clang-tidy",
        "--quiet",
        f"--config-file={ROOT}/.clang-tidy",
        str(file),
        "--",
        *flags,
    ]
    run = subprocess.run(command, capture_output=True, text=True)
    return f"{run.stdout}{run.stderr}{file} failed\n" if run.returncode else ""


def findings(flags: Flags, files: list[Path]) -> str:
    if len(files) == 1:
        return tidy(flags, files[0])
    with tempfile.NamedTemporaryFile(suffix=".cpp", buffering=0) as joined:
        joined.write(b"\n".join(file.read_bytes() for file in files))
        if not tidy(flags, Path(joined.name)):
            return ""
    half = len(files) // 2
    return findings(flags, files[:half]) + findings(flags, files[half:])


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        report = "".join(pool.map(lambda group: findings(*group), groups(Path(sys.argv[1]))))
    sys.exit(report or 0)
