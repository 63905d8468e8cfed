"""The manual's whole programs, which are the blocks that start with `import torch`."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PROGRAMS = {
    f"{page.stem}{number}": program
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, program in enumerate(
        re.findall(r"```python\n(import torch\n.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
}


def saved(name, folder):
    (folder / "program.py").write_text(PROGRAMS[name], "utf-8")
    return str(folder / "program.py")


@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.startswith("distributed")])
def test_a_program_attends(name, tmp_path):
    out = runpy.run_path(saved(name, tmp_path))["out"]
    assert torch.isfinite(out).all()
    assert out.any()


def test_the_program_for_two_ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--standalone", "--local-addr=127.0.0.1"]
    run = subprocess.run(
        [*torchrun, *local, saved("distributed0", tmp_path)], capture_output=True, timeout=300
    )
    assert run.returncode == 0, run.stderr.decode()
