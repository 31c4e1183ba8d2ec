"""Runs the Ray driver in a process of its own, and makes sure that none of the driver's descendants outlives it.

The driver needs its own process for two reasons. Ray reads its settings from the environment at import. And `ray.init`
leaves the terminal's process group, so if this process called `ray.init`, Ctrl-C would no longer reach it.
"""

import contextlib
import ctypes
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import IO, Any, cast

import msgspec
import psutil
from msgspec import Struct

from chairlift.actors.runtime.subprocesses import describe_exit, python_module
from chairlift.engine.errors import StartError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CONNECT_SECONDS = 10.0
DRIVER_STOP_SECONDS = 60.0  # Ray Serve gives a replica 20 s to finish its requests.
LEFTOVER_STOP_SECONDS = 5.0
PR_SET_CHILD_SUBREAPER = 36  # From <linux/prctl.h>.


class DriverConfig(Struct):
    """The one JSON line that the driver reads from its standard input. Closing that input tells the driver to stop."""

    serve_config: dict[str, Any]
    address: str | None  # The cluster to join. Without an address, the driver starts Ray on this machine.


class Progress(Struct, tag=True):
    text: str


class ClusterReady(Struct, tag=True):
    urls: list[str]  # One for each application.


class ClusterFailed(Struct, tag=True):
    message: str


Report = Progress | ClusterReady | ClusterFailed  # A line that the driver writes.
Show = Callable[[Progress | ClusterReady], None]


def run_cluster(config: DriverConfig, environment: dict[str, str], show: Show) -> None:
    """Serve until one of the stop signals arrives."""
    if config.address:
        check_address(config.address)
    adopt_orphans()
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.default_int_handler)
    driver = subprocess.Popen(
        python_module("chairlift.actors.cluster.driver"),
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    try:
        with contextlib.suppress(KeyboardInterrupt):
            relay_reports(driver, config, show)
    finally:
        stop_driver(driver)


def check_address(address: str) -> None:
    """Fails at once for a wrong address, which Ray would go on trying for minutes."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) >= 1 << 16:
        raise StartError(f"Cannot join {address}: --address is the head node's HOST:PORT, or auto.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise StartError(f"No Ray cluster answers at {address}: {error}.") from None


def adopt_orphans() -> None:
    """Makes orphaned descendants children of this process instead of init, so that `stop_driver` can find them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def relay_reports(driver: subprocess.Popen[bytes], config: DriverConfig, show: Show) -> None:
    """Give the driver its config, and pass on its reports. The driver exits only if something is wrong."""
    pipe = cast(IO[bytes], driver.stdin)
    with contextlib.suppress(BrokenPipeError):
        pipe.write(msgspec.json.encode(config) + b"\n")
        pipe.flush()
    for line in cast(IO[bytes], driver.stdout):
        report = msgspec.json.decode(line, type=Report)
        if isinstance(report, ClusterFailed):
            raise StartError(report.message)
        show(report)
    raise StartError(f"Ray's driver {describe_exit(driver.wait())}.")


def stop_driver(driver: subprocess.Popen[bytes]) -> None:
    """Asks the driver to stop, and then kills whatever is left. Another SIGINT or SIGTERM to us skips the wait."""
    with contextlib.suppress(KeyboardInterrupt):
        with contextlib.suppress(subprocess.TimeoutExpired, BrokenPipeError):
            cast(IO[bytes], driver.stdin).close()
            driver.wait(DRIVER_STOP_SECONDS)
        signal_descendants(signal.SIGTERM)
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    while psutil.Process().children():
        signal_descendants(signal.SIGKILL)


def signal_descendants(signal_number: signal.Signals) -> None:
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    psutil.wait_procs(descendants, LEFTOVER_STOP_SECONDS)
