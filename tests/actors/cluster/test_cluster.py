import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from chairlift.engine.requests.affinity import Affinity

ISOLATE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


@pytest.mark.slow
def test_two_ray_nodes_serve_route_by_prefix_and_survive_a_killed_replica():
    """Ray's replicas listen on every interface whatever they are told, so they get a network with only loopback."""
    if not shutil.which("unshare") or subprocess.run([*ISOLATE, "true"], check=False).returncode:
        pytest.skip("needs a network namespace: unshare, and iproute2's ip")
    cases = Path(__file__).with_name("two_node_cases.py")
    result = subprocess.run(
        [*ISOLATE, sys.executable, "-m", "pytest", "-qx", cases], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0, result.stdout


def test_a_prefix_keeps_its_replica_unless_that_is_much_busier():
    affinity = Affinity()
    affinity.remember([1, 2], "a")
    affinity.remember([1], "b")
    assert [affinity.choose(marks, {"a": 5, "b": 2}) for marks in ([1, 2, 3], [1, 9], [8])] == ["a", "b", None]
    assert affinity.choose([1, 2], {"a": 20, "b": 2}) == "b"
