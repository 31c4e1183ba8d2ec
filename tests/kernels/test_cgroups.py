"""A container's limits, read from folders that are laid out as Linux lays them out."""

import functools
from types import SimpleNamespace

import psutil
import pytest

from chairlift.kernels import cgroups, topology
from chairlift.kernels.devices import Host, usable_cores

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
OTHER_MOUNT = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def join_v1(root, group, mounted="/"):
    mounts = (
        f"30 22 0:26 {mounted} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        f"31 22 0:27 {mounted} /sys/fs/cgroup/cpu,cpuacct ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        f"32 22 0:28 {mounted} /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "33 22 0:29 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    )
    groups = f"5:memory:{group}\n4:cpu,cpuacct:{group}\n3:cpuset:/\n0::/"
    write(root / "proc/self", {"cgroup": groups, "mountinfo": OTHER_MOUNT + mounts})


def limit_v1(root, folder, quota=-1, memory=V1_UNLIMITED, used=0, inherited=V1_UNLIMITED):
    write(root / "sys/fs/cgroup/cpu,cpuacct" / folder, {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000})
    statistics = f"rss 0\ntotal_rss {used}\ntotal_cache {GIB}\nhierarchical_memory_limit {min(memory, inherited)}"
    write(root / "sys/fs/cgroup/memory" / folder, {"memory.limit_in_bytes": memory, "memory.stat": statistics})


def join_v2(root, group):
    mount = "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
    write(root / "proc/self", {"cgroup": f"0::{group}", "mountinfo": OTHER_MOUNT + mount})


def limit_v2(root, folder, quota="max", memory="max", used=0):
    files = {"cpu.max": f"{quota} 100000", "memory.max": memory, "memory.stat": f"anon {used}\nfile {GIB}"}
    write(root / "sys/fs/cgroup" / folder, files)


def limits(root):
    return cgroups.cpu_limit(root), cgroups.memory_left(root)


@pytest.mark.parametrize("group", ["/docker/abc", "/"], ids=["the host's namespace", "its own namespace"])
def test_a_v1_container_on_a_large_host_gets_its_own_threads_and_memory(tmp_path, monkeypatch, group):
    join_v1(tmp_path, group, mounted="/docker/abc")
    limit_v1(tmp_path, ".", quota=400_000, memory=4 * GIB, used=GIB)
    monkeypatch.setattr(cgroups, "cpu_limit", functools.partial(cgroups.cpu_limit, tmp_path))
    monkeypatch.setattr(cgroups, "memory_left", functools.partial(cgroups.memory_left, tmp_path))
    monkeypatch.setattr(topology, "useful_cores", lambda: 64)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
    assert usable_cores() == 4
    assert Host().free_bytes() == 3 * GIB


@pytest.mark.parametrize(("join", "limit"), [(join_v1, limit_v1), (join_v2, limit_v2)], ids=["v1", "v2"])
def test_the_tightest_of_nested_groups_counts(tmp_path, join, limit):
    join(tmp_path, "/pods/pod/app")
    limit(tmp_path, "pods/pod/app")
    assert limits(tmp_path) == (None, None)
    limit(tmp_path, "pods/pod", quota=150_000, memory=4 * GIB, used=GIB)
    limit(tmp_path, "pods/neighbour", quota=10_000, memory=1)
    assert limits(tmp_path) == (1.5, 3 * GIB)
    limit(tmp_path, "pods", quota=800_000, memory=16 * GIB, used=14 * GIB)
    assert limits(tmp_path) == (1.5, 2 * GIB)


def test_a_v2_container_sees_its_group_as_the_root(tmp_path):
    join_v2(tmp_path, "/")
    limit_v2(tmp_path, ".", quota=200_000, memory=2 * GIB, used=GIB // 2)
    assert limits(tmp_path) == (2, 3 * GIB // 2)


def test_a_v1_memory_limit_above_what_is_mounted_counts(tmp_path):
    join_v1(tmp_path, "/pod/app", mounted="/pod/app")
    limit_v1(tmp_path, ".", inherited=4 * GIB, used=GIB)
    assert limits(tmp_path) == (None, 3 * GIB)


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert limits(tmp_path) == (None, None)
