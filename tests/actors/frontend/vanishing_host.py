"""Run by a test in a network namespace, with a model and a folder. One client has a second one, behind a veth pair."""

import signal
import subprocess
import sys
from pathlib import Path

from chairlift import launch
from chairlift.actors.runtime.keys import add_key
from tests.support.neighbour import healthy_streams
from tests.support.processes import eventually, logged

CLIENT = """
import sys, chairlift
print(flush=True)
endpoint, key = input().split()
client = chairlift.Client(endpoint, key=key)
for count, delta in enumerate(client.stream("Hi", n=16, max_tokens=30_000, ignore_eos=True)):
    if count == 0:
        print(flush=True)
"""


def start_client(*prefix):
    command = [*prefix, sys.executable, "-P", "-c", CLIENT]
    client = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    client.stdout.readline()
    return client


def run(command):
    subprocess.run(command.split(), check=True)


def main(model, folder):
    key = add_key(folder / "keys.json", "one")
    paused = start_client()
    remote = start_client("unshare", "--net")
    try:
        on_remote = f"nsenter --target {remote.pid} --net"
        run(f"ip link add here type veth peer name there netns {remote.pid}")
        run("ip address add 192.0.2.1/24 dev here")
        run("ip link set here up")
        run(f"{on_remote} ip address add 192.0.2.2/24 dev there")
        run(f"{on_remote} ip link set there up")
        with launch(model, device="cpu", threads=1, bind="tcp://192.0.2.1:5555", keys=folder / "keys.json") as engine:
            for client in (paused, remote):
                print(engine.endpoint, key, file=client.stdin, flush=True)
                client.stdout.readline()
            with healthy_streams(engine, key):
                paused.send_signal(signal.SIGSTOP)
                run(f"{on_remote} ip address flush dev there")  # It now ignores every packet.
                log = engine.info().log
                eventually(lambda: len(logged(log, "request_finished", reason="abort")) >= 16, 30)
            run(f"{on_remote} ip address add 192.0.2.2/24 dev there")
            assert remote.wait(60) == 1  # Its stream raises.
            assert [event["request"] for event in logged(log, "request_finished", reason="abort")] == [*range(17, 33)]
    finally:
        for client in (paused, remote):
            client.kill()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
