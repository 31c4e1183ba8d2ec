import os

import pytest

SOAKING = bool(os.environ.get("CHAIRLIFT_SOAK"))  # Under `bin/soak`.
TIMINGS = pytest.StashKey[list[tuple[str, float, float]]]()  # What was timed, its seconds, and its limit.


def slow_unless_soaking(test):
    """`bin/soak` runs the tests that are not marked."""
    return test if SOAKING else pytest.mark.slow(test)


@pytest.fixture
def size():
    """Chooses the short version, or under `bin/soak` the long one."""
    return lambda short, long: long if SOAKING else short


@pytest.fixture
def report_time(request):
    """Adds a time to the soak's report. Only `bin/soak` judges times, because only it has the machine to itself."""
    timings = request.config.stash.setdefault(TIMINGS, [])
    return lambda what, seconds, limit: timings.append((what, seconds, limit))


def pytest_sessionfinish(session):
    if SOAKING and any(seconds > limit for _, seconds, limit in session.config.stash.get(TIMINGS, [])):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if SOAKING:
        for what, seconds, limit in config.stash.get(TIMINGS, []):
            verdict = "MISSED" if seconds > limit else "Met"
            terminalreporter.write_line(f"{verdict}: {what} was {seconds:.3f} s, and the limit is {limit:g} s.")
