import json
import os
import subprocess
import sys

PROGRAM = """
import json, multiprocessing, sys, torch, foveate

def work():
    q = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)
    assert foveate.explain(q, q, q, arch="sm_90a").registers > 0
    counts.put([foveate.stats().compiles, foveate.stats().disk_loads])

context = multiprocessing.get_context("fork")  # One import of PyTorch serves them all.
counts = context.SimpleQueue()
processes = [context.Process(target=work) for _ in range(int(sys.argv[1]))]
for process in processes:
    process.start()
for process in processes:
    process.join()
assert not any(process.exitcode for process in processes)
print(json.dumps([counts.get() for _ in processes]))
"""
KERNELS = 2  # The forward kernel and the utilities.


def run(folder, processes=1, **environment):
    environment = {**os.environ, "FOVEATE_CACHE_DIR": str(folder), **environment}
    command = [sys.executable, "-c", PROGRAM, str(processes)]
    result = subprocess.run(command, env=environment, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
    return result


def counts(folder, processes=1):
    """How many kernels each process compiled, and how many it read."""
    return json.loads(run(folder, processes).stdout)


def test_eight_processes_fill_it_and_damage_costs_a_recompile(tmp_path):
    folder = tmp_path / "new földer" / "kernels"
    assert [sum(pair) for pair in counts(folder, 8)] == [KERNELS] * 8
    entries = sorted(folder.iterdir())
    assert [entry.suffix for entry in entries] == [".kernel"] * KERNELS
    assert counts(folder) == [[0, KERNELS]]

    entries[0].write_bytes(entries[0].read_bytes()[:-100])
    assert counts(folder) == [[1, KERNELS - 1]]
    assert counts(folder) == [[0, KERNELS]]


def test_a_folder_that_cannot_be_written(tmp_path):
    # Unlike a missing permission, this stops root too.
    (tmp_path / "file").touch()
    assert counts(tmp_path / "file" / "kernels") == [[KERNELS, 0]]


def test_print_source(tmp_path):
    assert "struct Mask" in run(tmp_path, FOVEATE_PRINT_SOURCE="1").stderr
