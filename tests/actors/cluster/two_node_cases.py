"""The shipped Ray Serve config, on a real cluster of two nodes. `test_cluster.py` runs these."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import openai
import psutil
import pytest
import yaml

from chairlift.actors.runtime.keys import add_key
from tests.support.engines import random_prompt
from tests.support.http import fetch
from tests.support.processes import eventually, logged

TOOLS = Path(sys.executable).parent
CONFIG = Path(__file__).parents[3] / "docs" / "ray-serve.yaml"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(*command, **popen):
    """Afterwards the process and all that it started are gone."""
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **popen) as process:
        try:
            yield process
        finally:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


def answers(url):
    time.sleep(0.3)  # Asking takes a core from those who are starting.
    with contextlib.suppress(OSError):
        return fetch(SimpleNamespace(url=url[0]), f"{url[1]}/health")[0] == 200
    return False


@pytest.fixture(scope="module")
def cluster(tiny):
    """Two applications: the shipped one, and one with Ray's own routing. Each has a replica on each node."""
    assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
    with contextlib.ExitStack() as stack:
        home, port, http = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port(), free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it, Ray asks clouds' metadata services.
        quiet = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ADDRESS": f"127.0.0.2:{port}",
        }
        caches = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        environment = os.environ | quiet | {"HOME": str(home), "XDG_CACHE_HOME": caches}
        config, key = yaml.safe_load(CONFIG.read_text()), add_key(home / "keys", "one")
        config["http_options"]["port"] = http
        (shipped,) = config["applications"]
        shipped["deployments"][0]["max_replicas_per_node"] = 1
        shipped["args"] |= {"model": str(tiny), "device": "cpu", "served_model_name": "m", "keys": str(home / "keys")}
        plain = shipped | {
            "name": "plain",
            "route_prefix": "/plain",
            "args": shipped["args"] | {"prefix_routing": False},
        }
        plain["args"] |= {"device": "none"}
        shipped["args"]["log"] = str(home / "log")
        (home / "config.yaml").write_text(yaml.safe_dump(config | {"applications": [shipped, plain]}))

        node = (
            TOOLS / "ray",
            "start",
            "--block",
            "--num-cpus=2",
            "--object-store-memory=100000000",
            "--disable-usage-stats",
        )
        node += "--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"
        head = (
            "--head",
            "--node-ip-address=127.0.0.2",
            f"--port={port}",
            "--include-dashboard=false",
            f"--temp-dir={home}/ray",
            f"--ray-client-server-port={free_port()}",
        )
        subprocess.run(
            [TOOLS / "ray", "get-auth-token", "--generate"], env=environment, check=True, capture_output=True
        )
        first = stack.enter_context(running(*node, *head, env=environment))
        eventually(lambda: (home / "ray" / "ray_current_cluster").exists() or first.poll(), seconds=60)
        assert first.poll() is None
        stack.enter_context(
            running(*node, f"--address=127.0.0.2:{port}", "--node-ip-address=127.0.0.3", env=environment)
        )
        stack.enter_context(running(TOOLS / "serve", "run", home / "config.yaml", env=environment, cwd=home))
        url = f"http://127.0.0.1:{http}"
        eventually(lambda: answers((url, "")) and answers((url, "/plain")), seconds=90)
        eventually(lambda: len(logged(home / "log", "engine_ready")) == 2, seconds=60)
        apis = [openai.OpenAI(base_url=f"{url}{path}/v1", api_key=key, max_retries=0) for path in ("", "/plain")]
        yield SimpleNamespace(
            url=url, log=home / "log", api=stack.enter_context(apis[0]), plain=stack.enter_context(apis[1])
        )


def test_both_replicas_serve_and_prefix_routing_finds_more_in_the_cache_than_rays_own(cluster):
    def cached_tokens(api):
        prompts = [random_prompt(200, group) + random_prompt(8, turn) for turn in range(2) for group in range(24)]
        replies = [api.completions.create(model="m", prompt=prompt, max_tokens=1) for prompt in prompts]
        return sum(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)

    assert cached_tokens(cluster.api) == 24 * 192 > cached_tokens(cluster.plain)
    assert eventually(lambda: len({event["run"] for event in logged(cluster.log, "step")}) == 2)


def test_the_key_rules_and_the_errors_are_those_of_one_server(cluster):
    assert fetch(cluster, "/v1/models")[0] == 401
    with pytest.raises(openai.BadRequestError, match="top_p"):
        cluster.api.completions.create(model="m", prompt="Hi", top_p=7, stream=True)


def test_streams_survive_a_killed_replica(cluster):
    def open_stream(seed):
        options = {
            "max_tokens": 4000,
            "seed": seed,
            "n": 2,
            "extra_body": {"ignore_eos": True, "return_token_ids": True},
        }
        return cluster.api.completions.create(model="m", prompt=f"Hi {seed}", stream=True, **options)

    def read(stream):
        choices = [chunk.choices[0] for chunk in stream]
        return [[token for each in choices if each.index == index for token in each.token_ids] for index in (0, 1)]

    with ThreadPoolExecutor(6) as pool:
        expected = list(pool.map(read, map(open_stream, range(6))))
        streams = list(map(open_stream, range(6)))
        eventually(lambda: len(logged(cluster.log, "request_encoded", max_tokens=4000)) == 24)
        busy = logged(cluster.log, "request_encoded", max_tokens=4000)[-1]["run"]
        (frontend,) = logged(cluster.log, "actor_started", actor="frontend", run=busy)
        psutil.Process(frontend["pid"]).parent().kill()
        assert list(pool.map(read, streams)) == expected
    assert eventually(lambda: logged(cluster.log, "request_ended", reason="unavailable"))  # Some were running there.
