"""How much memory this process may still take, on the host or on a GPU."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil
import torch


@dataclass(frozen=True)
class FreeMemory:
    size: int
    is_limited: bool = False  # by a job's or a container's limit, and not by the hardware


@dataclass(frozen=True)
class _Controller:
    """The names that one version of cgroups gives to its files, and to the lines of `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]


# By the type of their file system. Shared memory is on neither list of file pages, so it counts as used.
_CONTROLLERS = {
    "cgroup": _Controller(
        ("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
    "cgroup2": _Controller(
        ("memory.max", "memory.high"), "memory.current", ("active_file", "inactive_file", "slab_reclaimable")
    ),
}


def free_memory(device: torch.device) -> FreeMemory:
    """What PyTorch has cached on a GPU is free to us, though the driver counts it as used."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return FreeMemory(torch.cuda.mem_get_info(device)[0] + cached)
    if device.type == "mps":
        # Apple's GPU shares the host's memory, and may use only a part of it.
        used = torch.mps.current_allocated_memory()
        cached = torch.mps.driver_allocated_memory() - used
        return FreeMemory(min(free_host_memory().size + cached, torch.mps.recommended_max_memory() - used))
    return free_host_memory()


def free_host_memory(root: Path = Path("/")) -> FreeMemory:
    """The least that the machine, or any cgroup around this process, has left. `root` holds `proc` and `sys`."""
    available = psutil.virtual_memory().available
    least = min((room for group in _cgroups(root) for room in _rooms(*group)), default=available)
    return FreeMemory(max(0, min(least, available)), is_limited=least < available)


def _cgroups(root: Path) -> Iterator[tuple[Path, _Controller]]:
    """The folder of this process's cgroup and of each one above it, since Slurm limits a job and not its tasks."""
    memberships = {}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            memberships["cgroup2"] = PurePosixPath(path)
        elif "memory" in controllers.split(","):
            memberships["cgroup"] = PurePosixPath(path)
    for line in _text(root / "proc/self/mountinfo").splitlines():
        mount, _, described = line.partition(" - ")
        file_system = described.split()[0]
        if file_system not in memberships:
            continue
        # A container has only its own part of the tree mounted, while its path may start at the host's root.
        mounted_part, mount_point = mount.split()[3:5]
        if memberships[file_system].is_relative_to(mounted_part):
            own = memberships[file_system].relative_to(mounted_part)
            for group in (own, *own.parents):
                yield root / mount_point.lstrip("/") / group, _CONTROLLERS[file_system]


def _rooms(folder: Path, controller: _Controller) -> list[int]:
    """The bytes left under each of a cgroup's limits. The kernel drops its page cache before it kills anything."""
    if not (usage := _text(folder / controller.usage)):
        return []
    statistics = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
    used = int(usage) - sum(int(statistics.get(name, 0)) for name in controller.reclaimable)
    limits = [_text(folder / name) for name in controller.limits]
    # Version 1 also reports the limits above a container, whose folders cannot be seen from inside it.
    limits.append(statistics.get("hierarchical_memory_limit", ""))
    return [int(limit) - used for limit in limits if limit.isdigit()]


def _text(path: Path) -> str:
    """Empty for a file that is absent, as all of these are outside Linux."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
