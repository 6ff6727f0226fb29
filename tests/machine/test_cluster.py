"""What is reported about workers, with a real Dask scheduler on loopback and its workers in this process."""

import operator
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from dask.system import CPU_COUNT
from distributed import LocalCluster
from distributed.system import MEMORY_LIMIT

from worldprobe.machine.cluster import on_workers


def local_cluster(memory_limit):
    return LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        memory_limit=memory_limit,
        protocol="tcp://",
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
    )


@pytest.mark.skipif(CPU_COUNT == 1, reason="one thread's share of one core is all the memory")
@pytest.mark.parametrize(("limit", "warnings"), [(int(MEMORY_LIMIT / CPU_COUNT), 1), (0, 0), (MEMORY_LIMIT, 0)])
def test_only_the_default_share_of_memory_gets_a_warning(limit, warnings, caplog):
    with local_cluster(limit) as cluster:
        assert dict(on_workers(cluster.scheduler_address, operator.add, {"sum": (1, 2)})) == {"sum": 3}
    assert caplog.text.count("Dask's default limit") == warnings


def wait_until_exists(path):
    while not path.exists():
        time.sleep(0.05)
    return "done"


def test_waiting_is_reported_when_every_worker_has_gone(caplog, tmp_path):
    def wait_for(message, running):
        while message not in caplog.text:
            assert not running.done(), running.result()
            time.sleep(0.05)

    caplog.set_level("INFO", "worldprobe")
    with local_cluster(0) as cluster, ThreadPoolExecutor(1) as pool:
        running = pool.submit(
            dict, on_workers(cluster.scheduler_address, wait_until_exists, {"job": (tmp_path / "go",)})
        )
        wait_for("Workers that have joined", running)
        cluster.scale(0)
        wait_for("Every worker has gone. Waiting for one to join, with 1 of the jobs left", running)
        (tmp_path / "go").touch()
        cluster.scale(1)
        assert running.result() == {"job": "done"}
    assert caplog.text.count("Every worker has gone") == 1
