"""The limits that a container sets on this process through Linux's control groups, cgroup v1 and v2.

A group is also held to the limits of its ancestors, so every visible ancestor is read too.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

FILE_SYSTEM_ROOT = Path("/")
V2_CONTROLLER = ""  # Stands in for a controller's name, because v2 has one hierarchy for all controllers.
NO_V1_MEMORY_LIMIT = 1 << 62  # v1 writes "no limit" as a number above this.


class Mount(NamedTuple):
    controllers: list[str]
    top_group: PurePosixPath  # The group that is mounted. In a container it is often the container's own.
    folder: Path


def cpu_limit(root: Path = FILE_SYSTEM_ROOT) -> float | None:
    """How many CPUs' worth of time this process may use, or None without a limit."""
    limits = []
    for group in _group_folders(root, V2_CONTROLLER):
        with contextlib.suppress(OSError, ValueError):  # The controller is off here, or the quota is "max".
            quota, period = (group / "cpu.max").read_text().split()
            limits.append(int(quota) / int(period))
    for group in _group_folders(root, "cpu"):
        with contextlib.suppress(OSError, ValueError):
            limit = _read_number(group / "cpu.cfs_quota_us") / _read_number(group / "cpu.cfs_period_us")
            if limit > 0:  # A quota of -1 is no limit.
                limits.append(limit)
    return min(limits, default=None)


def memory_left(root: Path = FILE_SYSTEM_ROOT) -> int | None:
    """The bytes left under the tightest limit, or None without a limit. Cached files count as free memory."""
    bytes_left = []
    for group in _group_folders(root, V2_CONTROLLER):
        with contextlib.suppress(OSError, ValueError, KeyError):  # The controller is off here, or the limit is "max".
            bytes_left.append(_read_number(group / "memory.max") - _memory_statistics(group)["anon"])
    for group in _group_folders(root, "memory"):
        with contextlib.suppress(OSError, ValueError, KeyError):
            statistics = _memory_statistics(group)
            limit = _read_number(group / "memory.limit_in_bytes")
            limit = min(limit, statistics.get("hierarchical_memory_limit", limit))  # Includes unmounted ancestors.
            if limit < NO_V1_MEMORY_LIMIT:
                bytes_left.append(limit - statistics["total_rss"])
    return max(0, min(bytes_left)) if bytes_left else None


def _group_folders(root: Path, controller: str) -> list[Path]:
    """The folder of this process's group, and those of the groups above it."""
    try:
        group = _own_groups(root)[controller]
        mounts = [mount for mount in _mounts(root) if controller in mount.controllers]
    except (OSError, ValueError, KeyError):  # This is not Linux, or it has no such hierarchy.
        return []
    for mount in mounts:
        if group.is_relative_to(mount.top_group):
            below_top = group.relative_to(mount.top_group)
            return [mount.folder / each for each in (below_top, *below_top.parents)]
    # `group` is under no mount, so it was named in another cgroup namespace. The mounted group is the container's own.
    return [mount.folder for mount in mounts]


def _own_groups(root: Path) -> dict[str, PurePosixPath]:
    """The path of this process's group under each controller."""
    groups = {}
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, group = line.split(":", maxsplit=2)
        for controller in controllers.split(","):
            groups[controller] = PurePosixPath(group)
    return groups


def _mounts(root: Path) -> Iterator[Mount]:
    """The mounted cgroup hierarchies. The file's format is in the manual page proc_pid_mountinfo(5)."""
    for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount_fields, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split()
        if kind in ("cgroup", "cgroup2"):
            top_group, folder = mount_fields.split()[3:5]
            controllers = [V2_CONTROLLER] if kind == "cgroup2" else options.split(",")
            yield Mount(controllers, PurePosixPath(top_group), root / folder.lstrip("/"))


def _read_number(file: Path) -> int:
    return int(file.read_text())


def _memory_statistics(group: Path) -> dict[str, int]:
    lines = (group / "memory.stat").read_text().splitlines()
    return {name: int(value) for name, value in map(str.split, lines)}
