"""The process that `launch.py` starts. It starts or joins Ray, deploys the Serve config, and removes it on exit."""

import contextlib
import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import pydantic
import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.constants import SERVE_NAMESPACE
from ray.serve.context import _get_global_client
from ray.serve.schema import ApplicationStatus, ApplicationStatusOverview, ServeDeploySchema

from chairlift.actors.cluster.launch import ClusterFailed, ClusterReady, DriverConfig, Progress, Report
from chairlift.actors.runtime.subprocesses import interrupt_when_input_ends
from chairlift.engine.errors import StartError, first_line

POLL_SECONDS = 0.5

Send = Callable[[Report], None]


def run(config: DriverConfig, send: Send) -> None:
    """Serve until interrupted."""
    schema = check_schema(config.serve_config)
    names = [application.name for application in schema.applications]
    with contextlib.ExitStack() as stack:
        if not config.address:
            check_http_port(schema.http_options.host, schema.http_options.port)
        ray_logs = stack.enter_context(connected_to_ray(config.address))
        send(Progress(f"Starting the replicas. Ray's logs are in {ray_logs}."))
        if config.address:
            refuse_to_replace_applications()
            stack.callback(remove_applications, names)
        client = deploy(schema)
        wait_until_running(names, send)
        client.wait_for_proxies_serving()
        root = client.root_url.rstrip("/")
        urls = [root + (application.route_prefix or "").rstrip("/") for application in schema.applications]
        send(ClusterReady(urls))
        while True:
            time.sleep(60)


def check_schema(serve_config: dict[str, Any]) -> ServeDeploySchema:
    try:
        return ServeDeploySchema.model_validate(serve_config)
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        place = ".".join(map(str, first_error["loc"])) or "the top level"
        raise StartError(f"Ray Serve refuses the config, at {place}: {first_error['msg']}") from None


def check_http_port(host: str, port: int) -> None:
    """Ray's proxy shares its port (SO_REUSEPORT), so a second cluster would silently take half of the requests."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, OverflowError) as error:
        raise StartError(f"Cannot listen on {host}:{port}: {error}. Change http_options in the config.") from None


@contextlib.contextmanager
def connected_to_ray(address: str | None) -> Iterator[str]:
    """Join the cluster, or start a local Ray that ends with the block. Gives the folder of Ray's logs."""
    try:
        context: Any = ray.init(
            address=address or "local",
            namespace=SERVE_NAMESPACE,
            include_dashboard=False,
            logging_level=logging.WARNING,
            log_to_driver=False,
        )
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        yield f"{context.address_info['session_dir']}/logs"
    finally:
        ray.shutdown()


def refuse_to_replace_applications() -> None:
    """Raise if Ray Serve already runs applications, because deploying our config could delete them."""
    running = serve.status().applications
    if running:
        problem = f"This cluster's Ray Serve already runs {', '.join(running)}, which the config could replace."
        raise StartError(f"{problem} Stop that first, or put all the applications in one config for `serve deploy`.")


def deploy(schema: ServeDeploySchema) -> ServeControllerClient:
    """Deploys as `serve run` does, since Ray has no public function that deploys a config."""
    serve.start(
        proxy_location=schema.proxy_location,
        http_options=schema.http_options.model_dump(),
        tracing_config=schema.tracing_config,
        controller_options=schema.controller_options,
    )
    client = _get_global_client()
    assert client is not None
    client.deploy_apps(schema)
    return client


def wait_until_running(names: list[str], send: Send) -> None:
    """There is no time limit, since a model's download can take hours. Ray's status is shown meanwhile."""
    shown: set[str] = set()
    while True:
        statuses = serve.status().applications
        for name in names:
            messages = status_messages(statuses[name])
            if statuses[name].status == ApplicationStatus.DEPLOY_FAILED:
                raise StartError(f"{name} cannot start: {failure_cause(messages)}")
            for message in messages:
                if first_line(message) not in shown:
                    shown.add(first_line(message))
                    send(Progress(first_line(message)))
        if all(statuses[name].status == ApplicationStatus.RUNNING for name in names):
            return
        time.sleep(POLL_SECONDS)


def status_messages(application: ApplicationStatusOverview) -> list[str]:
    messages = [application.message, *(deployment.message for deployment in application.deployments.values())]
    return [message for message in messages if message.strip()]


def failure_cause(messages: list[str]) -> str:
    """Picks one line from Ray's tracebacks: our own StartError if there is one, or else the last line."""
    lines = "\n".join(messages).strip().splitlines() or ["Ray gives no reason."]
    start_errors = [line for line in lines if "StartError: " in line]
    return (start_errors or lines)[-1].rpartition("StartError: ")[2]


def remove_applications(names: list[str]) -> None:
    """The cluster keeps running. Ray Serve is shut down too, unless others have deployed to it meanwhile."""
    running = serve.status().applications
    if running.keys() <= set(names):
        serve.shutdown()  # type: ignore[no-untyped-call]
        return
    for name in names:
        serve.delete(name)


def main() -> None:
    report_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Whatever Ray prints must not mix with the reports.

    def send(report: Report) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(report_descriptor, msgspec.json.encode(report) + b"\n")

    line = sys.stdin.buffer.readline()
    if not line:  # The launcher was stopped before it sent the config.
        return
    watcher = threading.Thread(target=interrupt_when_input_ends, daemon=True)
    with contextlib.suppress(KeyboardInterrupt):
        try:
            watcher.start()
            run(msgspec.json.decode(line, type=DriverConfig), send)
        except StartError as error:
            send(ClusterFailed(str(error)))
        except (RayError, OSError, RuntimeError, ValueError) as error:
            send(ClusterFailed(f"Ray failed: {first_line(error)}"))
        time.sleep(60)  # `launch.py` stops this process once it has read the failure.


if __name__ == "__main__":
    main()
