"""The default number of threads and the NUMA nodes, on folders that are laid out as Linux lays out /sys."""

import os
from pathlib import Path

import pytest
import torch

from chairlift.kernels import topology
from chairlift.kernels.devices import lazy_zeros


class Machine:
    def __init__(self, root, monkeypatch):
        self.root = root
        self.allowed = set()
        monkeypatch.setattr(os, "sched_getaffinity", lambda process: self.allowed)

    def write(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(f"{content}\n")

    def add_cores(self, count, hyperthreads=1, megahertz=None, capacity=1024, node=0, intel_efficient=False):
        """A core's hyperthreads get consecutive numbers."""
        first = len(self.allowed)
        cpus = range(first, first + count * hyperthreads)
        for cpu in cpus:
            lowest = cpu - (cpu - first) % hyperthreads
            siblings = f"{lowest}-{lowest + hyperthreads - 1}" if hyperthreads > 1 else cpu
            self.add_cpu(cpu, siblings, node)
            self.write(f"{topology.CPUS_FOLDER}/cpu{cpu}/cpu_capacity", capacity)
            if megahertz:
                self.write(f"{topology.CPUS_FOLDER}/cpu{cpu}/cpufreq/cpuinfo_max_freq", 1000 * megahertz)
        if intel_efficient:
            self.write(topology.INTEL_EFFICIENT_CPUS_FILE, f"{cpus[0]}-{cpus[-1]}")

    def add_cpu(self, cpu, siblings, node=0):
        self.allowed.add(cpu)
        self.write(f"{topology.CPUS_FOLDER}/cpu{cpu}/topology/thread_siblings_list", siblings)
        (self.root / f"{topology.CPUS_FOLDER}/cpu{cpu}/node{node}").mkdir()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return Machine(tmp_path, monkeypatch)


FAST = {"hyperthreads": 2, "megahertz": 5000}
EFFICIENT = {"megahertz": 3800, "intel_efficient": True}
PROCESSORS = {  # The groups of cores, and the expected number of threads.
    "hyperthreads": ([(16, FAST)], 16),
    "a virtual machine without clocks": ([(4, {"hyperthreads": 2})], 4),
    "two favoured cores": ([(2, FAST), (6, FAST | {"megahertz": 4700})], 8),
    "Intel with few efficient cores": ([(8, FAST), (4, EFFICIENT)], 8),
    "Intel with many efficient cores": ([(8, FAST), (16, EFFICIENT)], 24),
    "Intel with few fast cores": ([(2, FAST), (8, EFFICIENT)], 10),
    "AMD with compact cores": ([(4, FAST), (8, FAST | {"megahertz": 3300})], 12),
    "Arm with little cores": ([(4, {"megahertz": 2400}), (4, {"megahertz": 1800, "capacity": 400})], 4),
    "Arm with three kinds": ([(2, {}), (6, {"capacity": 800}), (4, {"capacity": 280})], 8),
}


@pytest.mark.parametrize(("groups", "threads"), PROCESSORS.values(), ids=PROCESSORS)
def test_a_core_counts_once_and_a_slow_core_only_if_it_helps(machine, groups, threads):
    for count, kind in groups:
        machine.add_cores(count, **kind)
    assert topology.useful_cores(machine.root) == threads


@pytest.mark.parametrize(("allowed", "threads"), [({0, 1, 8, 9}, 2), ({0, 1, 2, 3}, 4), ({9}, 1)])
def test_only_the_cores_of_the_allowed_cpus_count(machine, allowed, threads):
    for cpu in range(16):
        machine.add_cpu(cpu, siblings=f"{cpu % 8},{cpu % 8 + 8}")
    machine.allowed = allowed
    assert topology.useful_cores(machine.root) == threads


def test_without_sys_every_cpu_is_a_core_and_nothing_is_interleaved(machine):
    machine.allowed = {0, 1, 5}
    assert topology.useful_cores(machine.root) == 3
    assert topology.nodes_to_interleave(machine.root) == set()


@pytest.mark.parametrize(
    ("allowed", "policy", "nodes"),
    [
        (range(6), "default", {0, 1, 12}),
        ((1, 2), "default", {0, 1}),
        ((2, 3), "default", set()),
        (range(6), "bind:1", set()),
    ],
)
def test_pages_go_to_the_nodes_of_the_allowed_cpus_unless_the_user_has_a_policy(machine, allowed, policy, nodes):
    for node in (0, 1, 12):
        machine.add_cores(2, node=node)
    machine.allowed = set(allowed)
    machine.write("proc/self/numa_maps", f"55d0c0000000 {policy} file=/usr/bin/python3 mapped=2 N0=2")
    assert topology.nodes_to_interleave(machine.root) == nodes


def policy_of(tensor):
    """The memory policy that Linux reports for the mapping that holds the tensor."""
    mappings = [line.split()[:2] for line in Path("/proc/self/numa_maps").read_text().splitlines()]
    return [policy for start, policy in mappings if int(start, 16) <= tensor.data_ptr()][-1]


def test_linux_interleaves_the_memory_of_weights_and_no_other(monkeypatch):
    """Linux leaves out the nodes that this machine lacks."""
    monkeypatch.setattr(topology, "nodes_to_interleave", lambda: {0, 63})
    assert policy_of(lazy_zeros((1 << 22,), torch.uint8, huge_pages=True)) == "interleave:0"
    assert policy_of(lazy_zeros((1 << 22,), torch.uint8)) == "default"


def test_memory_is_usable_when_linux_refuses_to_interleave_it(monkeypatch):
    monkeypatch.setattr(topology, "nodes_to_interleave", lambda: {1000})
    memory = lazy_zeros((1 << 22,), torch.uint8, huge_pages=True)
    assert policy_of(memory) == "default"
    assert memory.add_(1).all()
