import atexit
import gc
import multiprocessing.forkserver
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import foveate
from rank_processes import Ranks

CAPABILITY = torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)
RUNS_HOPPER = CAPABILITY == (9, 0) and os.environ.get("FOVEATE_PORTABLE", "0") in ("", "0")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests must not see the results of whoever runs them.
os.environ["FOVEATE_TUNING_FILE"] = os.path.join(os.devnull, "tuning.json")

# Inductor would start more interpreters, to probe the compiler and to share out a few kernels.
os.environ.update(TORCHINDUCTOR_VEC_ISA_OK="1", TORCHINDUCTOR_COMPILE_THREADS="1")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    torch.set_num_threads(max(1, torch.get_num_threads() // int(workers)))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make millions of objects, which the collector would walk again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # Or nanobind would report the frozen objects as leaks.


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and CAPABILITY < (8, 0):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("hopper") and not RUNS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs Hopper's own kernels"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def released_gpu_memory():
    """The workers share one card, and PyTorch would hold each one's peak to the end."""
    yield
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def without_faults():
    """A fault that a GPU flags fails the test that caused it."""
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        foveate.raise_faults()


@pytest.fixture(scope="session")
def forks():
    """Makes processes that have just imported Foveate, which takes seconds, and done no more."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["foveate", "networkx", "pytest", "torch._inductor.compile_fx", "torch.distributed.tensor"]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")  # CUDA does not survive a fork.
        multiprocessing.forkserver.ensure_running()
    return context


@pytest.fixture(scope="session")
def pools(forks, tmp_path_factory):
    started = {count: Ranks(forks, count, tmp_path_factory.mktemp("ranks")) for count in (2, 4)}
    yield started
    for pool in started.values():
        pool.send(None)
        for process in pool.processes:
            process.join(20)


@pytest.fixture(params=[2, 4])
def ranks(pools, request):
    return pools[request.param]
