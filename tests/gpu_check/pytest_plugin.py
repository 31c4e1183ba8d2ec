"""The pytest plugin of the part `correct`. The tests run in xdist's worker processes."""

import json
import os
import re

import pytest

from tests.gpu_check.card import Card

RESULTS_DESCRIPTOR = "GPU_CHECK_RESULTS_DESCRIPTOR"  # The variable that names the pipe for the results.
MISSING = re.compile(r"No module named '(compressed_tensors|gguf|peft|sentence_transformers)[.']")
IS_WORKER = "PYTEST_XDIST_WORKER" in os.environ


def skip_if_missing(report):
    """Many GPU machines lack the libraries that some tests compare with. That must not stop the other tests."""
    if report.failed and (missing := MISSING.search(str(report.longrepr))):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 0, f"Skipped: {missing[1]} is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return skip_if_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_missing((yield))


def pytest_collectreport(report):
    if not IS_WORKER and not report.passed:
        send_result(report)


@pytest.hookimpl(trylast=True)  # After a worker has sent its report to the main process.
def pytest_runtest_logreport(report):
    if not IS_WORKER and (report.when == "call" or not report.passed):
        send_result(report)
    if IS_WORKER and report.failed:
        exit_if_spoiled()


def exit_if_spoiled():
    """One bad kernel would fail every later test in its process. xdist replaces a process that has ended."""
    try:
        Card().raise_if_spoiled()
    except Exception:
        os._exit(1)


def send_result(report):
    if report.skipped:
        message = report.longrepr[2]
    elif crash := getattr(report.longrepr, "reprcrash", None):
        message = crash.message
    else:
        message = report.longreprtext.strip().rpartition("\n")[2]
    result = [report.nodeid, report.outcome, " ".join(message.split()), report.longreprtext]
    with os.fdopen(int(os.environ[RESULTS_DESCRIPTOR]), "w", closefd=False) as pipe:
        print(json.dumps(result), file=pipe)
