"""Runs cases in a worker process, which is replaced after any failure.

An illegal address spoils a process's CUDA context for good, and a kernel that hangs cannot be interrupted.
"""

import contextlib
import multiprocessing
import os
import time
import traceback

import psutil

from tests.gpu_check.figures import Figure

START_SECONDS = 300  # For importing, and for whatever else happens between cases.


def run_isolated(cases, options):
    """Yields the figures of `cases(options)`, which yields each case's name and a function that yields its figures."""
    started = set()
    finished = False
    while not finished:
        finished = yield from supervise(cases, options, started)


def supervise(cases, options, started):
    """Runs one worker. Returns whether there is nothing left to try."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=work, args=(cases, options, started, sender))
    worker.start()
    sender.close()
    case = None
    deadline = time.monotonic() + START_SECONDS
    try:
        while True:
            event, value = receive(receiver, deadline)
            if event == "began":
                case = value
                started.add(case)
                deadline = time.monotonic() + options.time_limit
            elif event == "figure":
                yield value._replace(case=f"{case} {value.case}".strip())
            elif event == "ended":
                case = None
                deadline = time.monotonic() + START_SECONDS
            elif event == "failed":
                yield Figure(case or "between cases", error=value)
                return case is None  # Another worker would only fail in the same place.
            else:
                return True
    finally:
        kill_with_children(worker)


def receive(receiver, deadline):
    if not receiver.poll(max(0, deadline - time.monotonic())):
        return "failed", "it ran past the time limit"
    try:
        return receiver.recv()
    except EOFError:
        return "failed", "its process died"


def kill_with_children(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        for child in psutil.Process(worker.pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    worker.kill()
    worker.join()


def work(cases, options, skipped, sender):
    os.set_inheritable(sender.fileno(), False)  # Or a case's own processes would hide this one's death.
    try:
        for name, measure in cases(options):
            if name not in skipped and options.filter in name:
                sender.send(("began", name))
                for figure in measure():
                    sender.send(("figure", figure))
                sender.send(("ended", None))
        sender.send(("finished", None))
    except Exception as error:
        traceback.print_exc()
        sender.send(("failed", repr(error)[:200]))
