"""`chairlift cluster`: runs several engines behind one address, on Ray Serve."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from chairlift.actors.cluster.environment import default_state_folder, joining_environment, local_environment
from chairlift.actors.cluster.launch import ClusterReady, DriverConfig, Progress, run_cluster
from chairlift.bin.terminal import printable, say
from chairlift.engine.errors import ChairliftError

# Ray Serve needs all of these. A Ray that was installed without its `serve` extra has only the first.
RAY_SERVE_MODULES = ("ray", "fastapi", "grpc", "pydantic", "yaml")


def cluster(
    config: Annotated[Path, typer.Argument(help="A Ray Serve config, like docs/ray-serve.yaml.", show_default=False)],
    address: Annotated[
        str | None, typer.Option(help="Join the Ray cluster at HOST:PORT, or `auto`. Default: start Ray here.")
    ] = None,
    state_dir: Annotated[
        Path | None,
        typer.Option(help=f"Ray's HOME, for downloads, kernels and logs. Default: {default_state_folder()}."),
    ] = None,
) -> None:
    """Run several engines behind one address on Ray Serve, until Ctrl-C or SIGTERM."""
    if not all(map(importlib.util.find_spec, RAY_SERVE_MODULES)):
        raise ChairliftError("This command needs Ray Serve. In the clone, run: pip install '.[ray]'")
    if address and state_dir:
        raise ChairliftError("--state-dir is for a Ray that this command starts, so it does not go with --address.")

    from chairlift.actors.cluster.config import read_config  # This import needs the `ray` extra.

    serve_config = read_config(config, local=not address)
    environment = joining_environment() if address else local_environment(state_dir or default_state_folder())
    run_cluster(DriverConfig(serve_config, address), environment, show)


def show(report: Progress | ClusterReady) -> None:
    if isinstance(report, Progress):
        say(report.text)
    else:
        print(printable("Ready on " + " and ".join(f"{url}/v1" for url in report.urls)), flush=True)
