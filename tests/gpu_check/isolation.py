"""Runs the cases in a worker process, within the deadline, and replaces that process after any failure.

An illegal address spoils a process's CUDA context for good, and a kernel that hangs cannot be interrupted.
"""

import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter

import psutil

from chairlift.bin.terminal import printable
from chairlift.engine.disk_cache.location import FOLDER_VARIABLE, SECRET_VARIABLE
from tests.gpu_check.card import Card, release_memory
from tests.gpu_check.cases import Context, Figure
from tests.gpu_check.report import Outcome

START_SECONDS = 120  # For a worker's imports.
MAX_RECURRENCES = 2  # When this many cases of one subject have had the same error, its other cases are skipped.
HUNG = "it gave no figure within the time limit"
DIED = "its process died"
CASE_FAILURE = "the case"  # The name of the figure for a failure that ends its case.


class DeadlinePassed(Exception):
    pass


class Supervisor:
    """`deadline` is a time by `time.monotonic`. `save` is called after each change of the report."""

    def __init__(self, report, save, scratch, deadline):
        self._report = report
        self._save = save
        self._scratch = scratch
        self.deadline = deadline
        self._worker = None

    def run(self, cases):
        """Runs the cases that have not passed in the report. Those that have already had their turn go last."""
        outcomes = self._report.cases
        pending = [case for case in cases if outcomes.setdefault(case.name, Outcome()).status != "passed"]
        pending.sort(key=lambda case: outcomes[case.name].status in ("failed", "unavailable"))
        errors = Counter()
        try:
            while pending and time.monotonic() < self.deadline:
                case = pending.pop(0)
                error = self._run_case(case).first_error
                errors[case.subject, error] += 1
                related = [other for other in pending if other.subject == case.subject]
                others = [other for other in pending if other.subject != case.subject]
                if error and errors[case.subject, error] == MAX_RECURRENCES:
                    pending = others
                    self._skip(related)
                elif error == HUNG:  # Another hang would cost the time of many cases.
                    pending = others + related
        except (DeadlinePassed, KeyboardInterrupt):
            pass
        finally:
            self._stop_worker()
            self._save()

    def _run_case(self, case):
        began = time.monotonic()
        outcome = self._report.cases[case.name] = Outcome("unfinished")
        self._save()
        for figure in self._figures_of(case):
            outcome.figures[figure.name] = figure.excused() if case.is_baseline else figure
            outcome.seconds = time.monotonic() - began
            self._save()
        outcome.seconds = time.monotonic() - began
        outcome.finish()
        progress = f"{case.name}: {outcome.status} in {outcome.seconds:.0f} s. {outcome.first_error}"
        print(printable(progress), file=sys.stderr, flush=True)
        if case.is_baseline or any(figure.is_from_fault for figure in outcome.figures.values()):
            self._stop_worker()
        return outcome

    def _skip(self, cases):
        for case in cases:
            if self._report.cases[case.name].status != "failed":
                self._report.cases[case.name].status = "skipped"

    def _figures_of(self, case):
        try:
            if not self._worker:
                self._start_worker()
            self._connection.send((case, self._report.values()))
            while figure := self._receive(case.time_limit):
                yield figure
        except TimeoutError:
            yield Figure(CASE_FAILURE, error=HUNG)
        except (EOFError, ConnectionError):
            yield Figure(CASE_FAILURE, error=DIED)

    def _receive(self, seconds):
        left = self.deadline - time.monotonic()
        if left > 0 and self._connection.poll(min(seconds, left)):
            return self._connection.recv()
        raise DeadlinePassed if left < seconds else TimeoutError

    def _start_worker(self):
        context = multiprocessing.get_context("spawn")
        self._connection, other_end = context.Pipe()
        self._worker = context.Process(target=work, args=(other_end, self._scratch))
        self._worker.start()
        other_end.close()
        self._receive(START_SECONDS)

    def _stop_worker(self):
        """With the engines and the tests that it has started, which would otherwise keep the card's memory."""
        if not self._worker:
            return
        children = []
        with contextlib.suppress(psutil.NoSuchProcess):
            children = psutil.Process(self._worker.pid).children(recursive=True)
        self._worker.kill()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self._worker.join()
        self._worker = None


def work(connection, scratch):
    """It sends None whenever it is ready for a case."""
    os.set_inheritable(connection.fileno(), False)  # Or a case's own processes would hide this one's death.
    card = Card()
    while True:
        connection.send(None)
        case, earlier = connection.recv()
        try:
            with tempfile.TemporaryDirectory(dir=scratch) as prefixes:  # No case may find another's prompts on disk.
                os.environ.update({FOLDER_VARIABLE: prefixes, SECRET_VARIABLE: f"{prefixes}/secret"})
                for figure in case.measure(Context(card, scratch, case.time_limit, earlier)):
                    connection.send(figure)
            release_memory()
        except Exception as error:
            connection.send(Figure.of_failure(CASE_FAILURE, error))
