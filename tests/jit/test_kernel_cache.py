import os

import pytest
import torch

import foveate

pytestmark = pytest.mark.xdist_group("ranks")  # They share `forks`.

KERNELS = 2  # From either of these functions.


def attention_and_utilities():
    q = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)
    assert foveate.explain(q, q, q, arch="sm_90a").registers > 0


def small_kernels():
    assert len(foveate._core.compile_sparse_kernels("sm_90a", ["merge", "quantize"])) == KERNELS


def work(folder, counts, build=small_kernels, source_file=None):
    os.environ["FOVEATE_CACHE_DIR"] = str(folder)
    if source_file:
        os.environ["FOVEATE_PRINT_SOURCE"] = "1"
        os.dup2(os.open(source_file, os.O_WRONLY | os.O_CREAT), 2)
    build()
    counts.put([foveate.stats().compiles, foveate.stats().disk_loads])


@pytest.fixture
def counts(forks):
    def run(folder, count=1, **options):
        """How many kernels each process compiled, and how many it read."""
        queue = forks.SimpleQueue()
        processes = [
            forks.Process(target=work, args=(folder, queue), kwargs=options) for _ in range(count)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
        assert not any(process.exitcode for process in processes)
        return [queue.get() for _ in processes]

    return run


def test_eight_processes_fill_it_and_damage_costs_a_recompile(counts, tmp_path):
    folder = tmp_path / "new földer" / "kernels"
    assert [sum(pair) for pair in counts(folder, 8)] == [KERNELS] * 8
    entries = sorted(folder.iterdir())
    assert [entry.suffix for entry in entries] == [".kernel"] * KERNELS
    assert counts(folder) == [[0, KERNELS]]

    entries[0].write_bytes(entries[0].read_bytes()[:-100])
    assert counts(folder) == [[1, KERNELS - 1]]
    assert counts(folder) == [[0, KERNELS]]


def test_a_folder_that_cannot_be_written(counts, tmp_path):
    # Unlike a missing permission, this stops root too.
    (tmp_path / "file").touch()
    assert counts(tmp_path / "file" / "kernels") == [[KERNELS, 0]]


def test_print_source(counts, tmp_path):
    counts(tmp_path, build=attention_and_utilities, source_file=tmp_path / "stderr")
    assert "struct Mask" in (tmp_path / "stderr").read_text()
    assert counts(tmp_path, build=attention_and_utilities) == [[0, KERNELS]]
