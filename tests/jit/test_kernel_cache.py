import json
import os
import subprocess
import sys

PROGRAM = """
import json, torch, foveate
q = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)
registers = foveate.explain(q, q, q, arch="sm_90a").registers
print(json.dumps([foveate.stats().compiles, foveate.stats().disk_loads, registers]))
"""
KERNELS = 2  # The forward kernel and the utilities.


def start(folder, **environment):
    environment = {**os.environ, "FOVEATE_CACHE_DIR": str(folder), **environment}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", PROGRAM], env=environment, text=True, **pipes)


def finish(process):
    """How many kernels it compiled, and how many it read."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    compiles, disk_loads, registers = json.loads(output)
    assert registers > 0
    return compiles, disk_loads


def test_eight_processes_fill_it_and_damage_costs_a_recompile(tmp_path):
    folder = tmp_path / "new földer" / "kernels"
    assert all(sum(finish(process)) == KERNELS for process in [start(folder) for _ in range(8)])
    entries = sorted(folder.iterdir())
    assert [entry.suffix for entry in entries] == [".kernel"] * KERNELS
    assert finish(start(folder)) == (0, KERNELS)

    entries[0].write_bytes(entries[0].read_bytes()[:-100])
    assert finish(start(folder)) == (1, KERNELS - 1)
    assert finish(start(folder)) == (0, KERNELS)


def test_a_folder_that_cannot_be_written(tmp_path):
    # Unlike a missing permission, this stops root too.
    (tmp_path / "file").touch()
    assert finish(start(tmp_path / "file" / "kernels")) == (KERNELS, 0)


def test_print_source(tmp_path):
    assert "struct Mask" in start(tmp_path, FOVEATE_PRINT_SOURCE="1").communicate()[1]
