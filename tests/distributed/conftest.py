import pytest
from rank_processes import Ranks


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
