"""Runs the cases that need Ray, in a network that has only loopback. Whatever Ray does, it can reach nothing there."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ISOLATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def run_isolated(cases):
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], check=False).returncode:
        pytest.skip("needs a network namespace: unshare, and iproute2's ip")
    command = [*ISOLATE, sys.executable, "-m", "pytest", "-qx", Path(__file__).with_name(cases)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout


@pytest.mark.slow
def test_on_one_machine_the_cluster_command_is_safe_by_default_and_ends_cleanly():
    run_isolated("one_machine_cases.py")


@pytest.mark.slow
def test_two_ray_nodes_serve_route_by_prefix_and_survive_a_killed_replica():
    run_isolated("two_node_cases.py")
