"""Apart from conftest.py, a name that other folders share: new processes import this by name."""

import gc
import pickle
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def serve(rank, count, store, connection):
    gc.freeze()  # A collection would copy every page of the imports.
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), count, rank)
    while job := connection.recv():
        try:
            torch.manual_seed(0)
            job[0](*job[1:])
            connection.send("")
        except BaseException:
            connection.send(f"Rank {rank}: {traceback.format_exc()}")
    dist.destroy_process_group()


class Ranks:
    """Real processes, which the tests share."""

    def __init__(self, context, count, folder):
        self.connections, theirs = zip(*[context.Pipe() for _ in range(count)], strict=True)
        self.processes = [
            context.Process(target=serve, args=(rank, count, folder / "store", end), daemon=True)
            for rank, end in enumerate(theirs)
        ]
        for process, end in zip(self.processes, theirs, strict=True):
            process.start()
            end.close()

    def send(self, job):
        for connection in self.connections:
            connection.send_bytes(pickle.dumps(job))  # With copies of any tensors.

    def run(self, *job):
        """Calls a function of the test's module on each rank."""
        self.send(job)
        if failures := "".join(connection.recv() for connection in self.connections):
            pytest.fail(failures, pytrace=False)
