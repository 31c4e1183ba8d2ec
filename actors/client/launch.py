"""`launch`: an engine in processes of its own, with a client for it."""

import os
import signal
import subprocess
import warnings
import weakref
from collections.abc import Sequence
from typing import IO, Any, cast

import msgspec

from chairlift.actors.client.clients import Client
from chairlift.actors.runtime.subprocesses import describe_exit, python_module
from chairlift.engine import vllm_flags
from chairlift.engine.errors import StartError
from chairlift.engine.settings import DEFAULT_MODEL, AllSettings

ModelName = str | os.PathLike[str]


class LaunchedClient(Client):
    """A client that owns its engine. Other clients can connect to `endpoint`, or `url`, until this one is closed."""

    def __init__(self, process: subprocess.Popen[bytes], private: str, public: str, url: str | None) -> None:
        # This client uses the engine's `private` ZeroMQ endpoint, which needs no API key. Others use the `public` one.
        super().__init__(private, key="")
        self.endpoint = public
        self.url = url
        self.pid = process.pid
        self._stop_engine = weakref.finalize(self, stop_engine_process, process, launcher_pid=os.getpid())
        self.info()  # Connect now, while the private socket's file is sure to exist.

    def close(self) -> None:
        super().close()
        self._stop_engine()


def launch(model: ModelName | Sequence[ModelName | dict[str, Any]] = DEFAULT_MODEL, **settings: Any) -> LaunchedClient:
    """Start an engine, and return when it is ready. The keywords are `chairlift serve`'s flags, or vLLM's.

    In a list of models, each is a name, or a dict with a `model` and settings of its own.
    """
    vllm_only_flags = vllm_flags.UnusedFlags()
    chairlift_settings = vllm_only_flags.keep_ours({"model": model, "log_requests": False} | settings)
    settings_line = msgspec.json.encode(AllSettings.checked(**chairlift_settings)) + b"\n"
    for note in vllm_only_flags.notes:
        warnings.warn(note, stacklevel=2)
    process = subprocess.Popen(
        python_module("chairlift.actors.frontend"),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        start_new_session=True,
        env=os.environ | vllm_only_flags.hub_variables,
    )
    pipe = cast(IO[bytes], process.stdin)
    # The engine ends when this pipe closes, so a forked child must not keep it open.
    os.register_at_fork(after_in_child=pipe.close)
    try:
        pipe.write(settings_line)
        with cast(IO[bytes], process.stdout) as output:
            reply = output.readline()
        if not reply:
            raise StartError(f"The engine {describe_exit(process.wait())} while starting.")
        outcome = msgspec.json.decode(reply)
        if "error" in outcome:
            raise StartError(outcome["error"])
    except BaseException:
        stop_engine_process(process, launcher_pid=os.getpid())
        raise
    return LaunchedClient(process, **outcome)


def stop_engine_process(process: subprocess.Popen[bytes], launcher_pid: int) -> None:
    if os.getpid() != launcher_pid:  # A forked child must not stop its parent's engine.
        return
    process.send_signal(signal.SIGINT)
    cast(IO[bytes], process.stdin).close()
    process.wait()
