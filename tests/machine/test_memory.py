"""Free memory, on made-up cgroup trees and with made-up readings of the hardware."""

from types import SimpleNamespace

import pytest
import torch

from worldprobe import InputError
from worldprobe.machine.devices import require_memory
from worldprobe.machine.memory import FreeMemory, free_host_memory, free_memory

GIB = 2**30
NO_LIMIT = 9223372036854771712


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500 * GIB))


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def version_2(root, path):
    mounts = "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 23 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
    write(root / "proc/self", {"cgroup": f"0::{path}", "mountinfo": mounts})
    return root / "sys/fs/cgroup"


def version_1(root, path, mounted="/"):
    mounts = f"40 36 0:36 {mounted} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
    write(root / "proc/self", {"cgroup": f"5:cpu,cpuacct:/other\n4:memory:{path}\n0::/", "mountinfo": mounts})
    return root / "sys/fs/cgroup/memory"


def test_slurm_limits_the_job_above_the_task_and_page_cache_is_free(tmp_path):
    job = version_2(tmp_path, "/slurm/job_7/step_0/task_0") / "slurm/job_7"
    statistics = f"anon {2 * GIB}\nfile {13 * GIB}\nshmem {GIB}\nactive_file {4 * GIB}\ninactive_file {8 * GIB}"
    write(job, {"memory.max": 16 * GIB, "memory.current": 15 * GIB, "memory.stat": statistics})
    write(job / "step_0/task_0", {"memory.max": "max", "memory.current": GIB})
    assert free_host_memory(tmp_path) == FreeMemory(13 * GIB, is_limited=True)


def test_slurm_on_version_1(tmp_path):
    job = version_1(tmp_path, "/slurm/uid_1/job_7/step_0") / "slurm/uid_1/job_7"
    statistics = f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {2 * GIB}"
    write(job, {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 7 * GIB, "memory.stat": statistics})
    write(job / "step_0", {"memory.limit_in_bytes": NO_LIMIT, "memory.usage_in_bytes": GIB})
    assert free_host_memory(tmp_path).size == 4 * GIB


def test_a_container_sees_its_own_cgroup_as_the_root(tmp_path):
    write(version_2(tmp_path / "new", "/"), {"memory.max": 4 * GIB, "memory.current": GIB})
    old = version_1(tmp_path / "old", "/docker/abc", mounted="/docker/abc")
    write(old, {"memory.limit_in_bytes": 4 * GIB, "memory.usage_in_bytes": GIB})
    assert free_host_memory(tmp_path / "new").size == free_host_memory(tmp_path / "old").size == 3 * GIB
    write(old, {"memory.limit_in_bytes": NO_LIMIT, "memory.stat": f"hierarchical_memory_limit {2 * GIB}"})
    assert free_host_memory(tmp_path / "old").size == GIB


def test_without_a_tighter_limit_the_machine_decides(tmp_path):
    assert free_host_memory(tmp_path) == FreeMemory(500 * GIB)
    write(version_2(tmp_path, "/"), {"memory.max": 900 * GIB, "memory.current": GIB})
    assert free_host_memory(tmp_path) == FreeMemory(500 * GIB)


def test_pytorchs_own_gpu_cache_is_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2 * GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 20 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 5 * GIB)
    require_memory(17 * GIB, "The study", "Free some.", torch.device("cuda"))
    with pytest.raises(InputError, match=r"18\.0 GiB of memory on cuda, and 17\.0 is free\. Free some"):
        require_memory(18 * GIB, "The study", "Free some.", torch.device("cuda"))


def test_apples_gpu_has_only_its_part_of_the_memory(monkeypatch):
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 12 * GIB)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: 10 * GIB)
    monkeypatch.setattr(torch.mps, "current_allocated_memory", lambda: 4 * GIB)
    assert free_memory(torch.device("mps")).size == pytest.approx(8 * GIB)
