"""The project's tests that run Triton kernels."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from chairlift.kernels.devices import usable_cores
from tests.gpu_check import pytest_plugin
from tests.gpu_check.card import sized
from tests.gpu_check.cases import MAX_ERROR_LENGTH, Figure

ROOT = Path(__file__).parents[2]
IMPORT_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # For the plugin.
KERNEL_TESTS = ["tests/kernels"]
ENGINE_TESTS = ["tests/engine/disk_cache", "tests/engine/model", "tests/engine/runner", "tests/engine/weights/readers"]
MAX_PROCESSES = sized(16, toy=1)  # Compiling takes most of the time. Each process takes some of the card's memory.
MAX_RESTARTS = 8  # Of processes that a test has spoiled. More than that is one fault that all tests meet.


def run_tests(arguments, context):
    """Yields each failure and the counts as they come. No test runs twice."""
    outcomes = {}
    for test, outcome, message, details in results_of(arguments, context.time_limit):
        if outcomes.get(test) == "failed":  # Its process has ended since, which pytest reports as another failure.
            continue
        outcomes[test] = outcome
        if outcome == "failed":
            yield Figure(test, error=message[:MAX_ERROR_LENGTH], details=details)
        elif outcome == "skipped":
            yield Figure(test, remark=message)
        yield Figure(f"tests {outcome}", Counter(outcomes.values())[outcome])


def results_of(arguments, time_limit):
    """A test that hangs ends its own process, before the whole case runs past the time limit."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "triton", "-p", pytest_plugin.__name__]
    command += ["--continue-on-collection-errors", "-p", "no:benchmark"]  # That plugin warns about xdist.
    command += [f"--numprocesses={min(usable_cores(), MAX_PROCESSES)}", f"--max-worker-restart={MAX_RESTARTS}"]
    command += [f"--override-ini=faulthandler_{each}" for each in (f"timeout={0.8 * time_limit}", "exit_on_timeout=1")]
    reader, writer = os.pipe()
    environment = {"PYTHONPATH": IMPORT_PATH, "OMP_NUM_THREADS": "1", pytest_plugin.RESULTS_DESCRIPTOR: str(writer)}
    process = subprocess.Popen([*command, *arguments], cwd=ROOT, env=os.environ | environment, pass_fds=[writer])
    os.close(writer)
    with process, os.fdopen(reader) as lines:
        yield from map(json.loads, lines)
    if process.returncode:
        yield "pytest", "failed", f"it exited with status {process.returncode}", ""
