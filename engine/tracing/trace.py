"""Reads a whole JSON log, and groups its events into runs. A run is one engine, from its start to its stop."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from chairlift.engine.errors import ChairliftError
from chairlift.engine.messages import NO_REQUEST
from chairlift.engine.tracing.events import LogEvent, parse_events
from chairlift.engine.tracing.phases import TracedRequest
from chairlift.engine.tracing.run import EngineRun

RUN_AND_NUMBER = re.compile(r"((?P<run>\d{1,9}):)?(?P<number>\d{1,18})")
RESPONSE_ID = re.compile(r"(\w+[-_])?(?P<number>\d{1,18})-[0-9a-f]{16}")


class ShownRun(NamedTuple):
    """A run as a timeline draws it."""

    title: str
    run: EngineRun
    origin: float  # The Unix time that the timeline shows as zero for this run.


class Trace:
    """A log's runs. There are several if an engine was restarted or reloaded, or if engines share the log file."""

    def __init__(self, events: Iterable[LogEvent | None] = ()) -> None:
        self._runs: dict[str, EngineRun] = {}
        self.skipped_lines = 0
        for event in events:
            if event is None:
                self.skipped_lines += 1
            else:
                self.add(event)

    @classmethod
    def read(cls, path: Path) -> "Trace":
        """The part that was rotated out of the log, `PATH.1`, is read too."""
        older = Path(f"{path}.1")
        try:
            parts = [older, path] if older.is_file() else [path]
            trace = cls(parse_events(read_lines(parts)))
        except OSError as error:
            raise ChairliftError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not trace._runs and not trace.skipped_lines:
            raise ChairliftError(f"{path} is empty. No engine has written to it yet.")
        if not trace._runs:
            raise ChairliftError(f"{path} is not a Chairlift log: no line of it is a JSON event in UTF-8.")
        return trace

    @property
    def runs(self) -> list[EngineRun]:
        """The runs that had any work."""
        return [run for run in self._runs.values() if run.requests or run.refusals or len(run.steps)]

    def by_model(self) -> dict[str, "Trace"]:
        """The runs of each model that had any work."""
        traces: dict[str, Trace] = {}
        for run in self.runs:
            if run.model:
                traces.setdefault(run.model, Trace())._runs[run.engine.run] = run
        return traces

    def add(self, event: LogEvent) -> None:
        if event.run not in self._runs:
            self._runs[event.run] = EngineRun(event)
        self._runs[event.run].add(event)

    @property
    def requests(self) -> list[tuple[EngineRun, TracedRequest]]:
        return [(run, request) for run in self.runs for request in run.requests.values()]

    def find(self, name: str) -> list[tuple[EngineRun, TracedRequest]]:
        """Find requests by the request id that the client gave, by the response's id, or by the request's number.

        An id can match several requests, because each of an API call's prompts and `n` outputs is a request here.
        """
        found = [
            (run, request)
            for run in self.runs
            for request in (*run.requests.values(), *run.refusals)
            if name == request.request_id or (request.response_id and name.endswith(request.response_id))
        ]
        return found or self._find_by_number(name)

    def _find_by_number(self, name: str) -> list[tuple[EngineRun, TracedRequest]]:
        """`7` is request 7 of the latest run that has such a request. `1:7` is request 7 of the first run."""
        runs = self.runs
        if match := RESPONSE_ID.fullmatch(name):  # Older logs omit response ids, so use the number inside `name`.
            runs = [run for run in runs if not any(request.response_id for request in run.requests.values())]
        elif (match := RUN_AND_NUMBER.fullmatch(name)) and match["run"]:
            runs = [run for position, run in enumerate(runs, 1) if position == int(match["run"])]
        number = int(match["number"]) if match else NO_REQUEST
        return [(run, run.requests[number]) for run in runs if number in run.requests][-1:]

    def shown_runs(self, title: str) -> list[ShownRun]:
        """Each run is drawn from its own time zero. Engines that were up together, such as replicas, share a zero."""
        runs = self.runs
        groups: list[list[EngineRun]] = []
        for run in sorted(runs, key=lambda run: run.first_event_time):
            if not groups or run.first_event_time > max(each.last_event_time for each in groups[-1]):
                groups.append([])
            groups[-1].append(run)
        origins: dict[EngineRun, float] = {}
        for group in groups:
            origins |= dict.fromkeys(group, min(run.extent[0] for run in group))
        return [
            ShownRun(f"{title}, run {position}" if len(runs) > 1 else title, run, origins[run])
            for position, run in enumerate(runs, 1)
        ]

    def notices(self) -> list[str]:
        """Warnings for the user about what is missing from the log."""
        notices = []
        if not self.runs:
            notices.append("The log has no requests yet.")
        elif idle_runs := sum(run.has_start_event for run in self._runs.values() if run not in self.runs):
            notices.append(f"Engines that had no requests, and are left out: {idle_runs:,}.")
        if not all(run.has_start_event for run in self.runs):
            notices.append("The log's start is missing, so its earliest requests may be incomplete.")
        if unfinished := sum(request.ended is None for _, request in self.requests):
            notices.append(f"Unfinished requests: {unfinished:,}. The log is still growing, or was cut short.")
        if self.skipped_lines:
            notices.append(f"Skipped lines: {self.skipped_lines:,}. They are cut short, or are not events.")
        return notices


def read_lines(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from file
