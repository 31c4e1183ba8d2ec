"""What the cases that run Ray share. They run only inside the network namespace that `test_cluster.py` makes."""

import contextlib
import os
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import psutil
import yaml

from tests.support.processes import CHAIRLIFT, is_gone

SHIPPED_CONFIG = Path(__file__).parents[3] / "docs" / "ray-serve.yaml"
AUDIT = Path(__file__).with_name("network_audit")


@dataclass
class Machine:
    """A folder for everything that a case writes, with an empty HOME in it."""

    folder: Path
    environment: dict

    @property
    def home(self):
        return self.folder / "home"

    def write_config(self, config):
        path = self.folder / "config.yaml"
        path.write_text(yaml.safe_dump(config))
        return path

    def audit(self):
        """Pairs of a Python program, and a host that it looked up or connected to."""
        return {tuple(line.rsplit(" ", 1)) for line in (self.folder / "audit").read_text().splitlines()}

    def start(self, *command, **popen):
        return running(*command, env=self.environment, cwd=self.folder, **popen)

    def start_cluster(self, config, *flags):
        """In a process group of its own, as a shell would start it."""
        command = [*CHAIRLIFT, "cluster", self.write_config(config), *flags]
        return self.start(*command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, process_group=0)

    def processes(self):
        """All that were started with this environment, however they have been orphaned since."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if Path(process.cwd()).is_relative_to(self.folder) and not is_gone(process):
                    found.append(process)
        return found

    def engine_processes(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(word.startswith("chairlift.actors.") for word in process.cmdline()):
                    found.append(process)
        return found


@contextlib.contextmanager
def isolated_machine():
    interfaces = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    assert interfaces == ["lo"], "Ray may only be run through test_cluster.py"
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are too long for Ray's Unix sockets.
        folder = Path(name).resolve()
        inherited = {
            variable: value
            for variable, value in os.environ.items()
            if not variable.startswith(("XDG_", "HF_", "RAY_")) and not variable.lower().endswith("_proxy")
        }
        own = {
            "HOME": str(folder / "home"),
            "RAY_TMPDIR": str(folder),
            "NETWORK_AUDIT": str(folder / "audit"),
            "PYTHONPATH": os.pathsep.join([str(AUDIT), *filter(None, [os.environ.get("PYTHONPATH")])]),
        }
        machine = Machine(folder, inherited | own)
        machine.home.mkdir()
        try:
            yield machine
        finally:
            kill(machine.processes())


@contextlib.contextmanager
def running(*command, **popen):
    """Afterwards the process and all its descendants are gone."""
    popen.setdefault("stdout", subprocess.DEVNULL)
    with subprocess.Popen(list(map(str, command)), **popen) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                parent = psutil.Process(process.pid)
                kill([*parent.children(recursive=True), parent])


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def shipped_config(**args):
    """`docs/ray-serve.yaml`, on a free port and with these arguments for its application."""
    config = yaml.safe_load(SHIPPED_CONFIG.read_text())
    config["http_options"]["port"] = free_port()
    (application,) = config["applications"]
    application["args"] |= {"served_model_name": "m"} | args
    return config


def wait_until_ready(command):
    """The first URL that `chairlift cluster` announces."""
    line = command.stdout.readline()
    assert line.startswith("Ready on "), line + command.stderr.read()
    return line.split()[2]


def listening_sockets():
    """Every TCP listener and every unconnected UDP socket of the namespace."""
    return [each for each in psutil.net_connections("inet") if each.status == psutil.CONN_LISTEN or is_open_udp(each)]


def is_open_udp(connection):
    return connection.type == socket.SOCK_DGRAM and not connection.raddr


def host_of(connection):
    """gRPC binds an IPv4 address through an IPv6 socket."""
    return connection.laddr.ip.removeprefix("::ffff:")
