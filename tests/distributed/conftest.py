import multiprocessing
import traceback
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist


def serve(rank, count, store, connection):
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
    """Real processes, which the tests share because each takes seconds to start."""

    def __init__(self, count, folder):
        context = multiprocessing.get_context("spawn")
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
            connection.send(job)

    def run(self, *job):
        """Calls a function of the test's module on each rank."""
        self.send(job)
        if failures := "".join(connection.recv() for connection in self.connections):
            pytest.fail(failures, pytrace=False)


@pytest.fixture(scope="session")
def pools(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        started = {count: Ranks(count, tmp_path_factory.mktemp("ranks")) for count in (2, 4)}
    yield started
    for pool in started.values():
        pool.send(None)
        for process in pool.processes:
            process.join(20)


@pytest.fixture(params=[2, 4])
def ranks(pools, request):
    return pools[request.param]
