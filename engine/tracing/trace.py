"""A whole log, read into its runs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.events import LogEvent, parse_events
from chairlift.engine.tracing.phases import Request
from chairlift.engine.tracing.run import Run


class Trace:
    """A log has several runs if an engine was started again on the same file, or if replicas share it."""

    def __init__(self, events: Iterable[LogEvent | None] = ()) -> None:
        self._runs: dict[str, Run] = {}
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
        if not trace._runs:
            raise ChairliftError(f"{path} is not a Chairlift log: no line of it is a JSON event in UTF-8.")
        return trace

    @property
    def runs(self) -> list[Run]:
        """The runs that had any work."""
        return [run for run in self._runs.values() if run.requests or len(run.steps)]

    def add(self, event: LogEvent) -> None:
        if event.run not in self._runs:
            self._runs[event.run] = Run(event)
        self._runs[event.run].add(event)

    def find(self, name: str) -> tuple[Run, Request]:
        """`7` is request 7 of the latest run that has one, and `1:7` is that of the first run."""
        wanted_run, _, number = name.rpartition(":")
        if number.isdecimal():
            for position, run in reversed(list(enumerate(self.runs, 1))):
                if wanted_run in ("", str(position)) and int(number) in run.requests:
                    return run, run.requests[int(number)]
        raise ChairliftError(f"The log has no request {name}. Requests go by the engine's numbers, from 1.")


def read_lines(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from file
