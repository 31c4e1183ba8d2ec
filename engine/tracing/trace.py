"""Rebuilds what happened from the log's events: each step, and each request's phases.

Actors write in batches, so only each one's own events are in order. Any event may be missing.
"""

import enum
import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.events import LogEvent, parse_events

STEP_FIELDS = (
    "ended", "seconds", "idle_seconds", "decodes", "generated", "tokens", "context", "pairs", "waiting",
    "held_slots", "cached_slots", "empty_slots", "drafted",
)  # fmt: skip
STEP = np.dtype([(name, np.float64) for name in (*STEP_FIELDS, "rows")])
step_values = attrgetter(*STEP_FIELDS)


class Phase(enum.Enum):
    TOKENIZER = "tokenizer: checking and encoding"
    TO_SCHEDULER = "on its way to the scheduler"
    WAITING = "scheduler: waiting for a slot"
    PAUSED = "scheduler: in a slot, waiting for its next chunk"
    PROMPT = "executor: prompt chunks"
    DECODING = "executor: decoding"
    PREEMPTED = "scheduler: preempted"
    RECOVERY = "frontend: waiting for a restart"
    DETOKENIZER = "detokenizer: the last text"
    FRONTEND = "frontend: the last event"


class Span(NamedTuple):
    phase: Phase
    start: float
    end: float
    row: int  # Only for phases in a slot.


@dataclass(slots=True)
class Request:
    number: int
    marks: list[tuple[float, Phase, int]] = field(default_factory=list)  # When it entered each phase, in which row.
    row: int = 0
    tenant: int = 0
    priority: int = 0
    prompt_tokens: int = 0
    max_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    preemptions: int = 0
    received: float | None = None
    first_token: float | None = None
    ended: float | None = None
    reason: str = "unfinished"


class Run:
    """One engine, from its start to its stop, across any restarts of its actors."""

    def __init__(self, first: LogEvent) -> None:
        self.engine = self.capacity = first  # The `engine_started` and `engine_ready` events, once they are seen.
        self.requests: dict[int, Request] = {}
        self.deaths: list[float] = []
        self.last = first.ts
        self._steps = array("d")
        self._step_end = 0.0
        self._at_step: defaultdict[int, list[tuple[Request, Phase, int]]] = defaultdict(list)

    @property
    def steps(self) -> NDArray[np.void]:
        return np.frombuffer(self._steps, STEP)

    @property
    def start(self) -> float:
        """When its first work came."""
        arrivals = (mark[0] for request in self.requests.values() for mark in request.marks[:1])
        return min(itertools.chain(arrivals, (self.steps["ended"] - self.steps["seconds"])[:1]), default=self.last)

    @property
    def slots(self) -> int:
        return self.capacity.max_num_seqs or int(self.steps["rows"].max(initial=1))

    def add(self, event: LogEvent) -> None:
        if event.event == "step":
            self._add_step(event)
        elif event.request:
            self._add_to_request(self._request(event.request), event)
        else:
            match event.event:
                case "engine_started":
                    self.engine = event
                case "engine_ready":
                    self.capacity = event
                case "actor_died":
                    self.deaths.append(event.ts)
                case "actor_ready" if event.actor == "scheduler":  # Steps are numbered afresh.
                    self._at_step.clear()
            return
        if event.ts > self.last:
            self.last = event.ts

    def spans(self, request: Request) -> list[Span]:
        """The request's phases, end to end."""
        if not request.marks:
            return []
        begin, end = min(mark[0] for mark in request.marks), self.last if request.ended is None else request.ended
        marks = request.marks + [(death, Phase.RECOVERY, 0) for death in self.deaths if death > begin]
        marks = sorted((mark for mark in marks if mark[0] < end), key=lambda mark: mark[0])
        spans: list[Span] = []
        for (start, phase, row), until in zip(marks, [*(mark[0] for mark in marks[1:]), end], strict=False):
            if spans and spans[-1].phase is Phase.FRONTEND:  # After a stop string, the scheduler hears last.
                spans[-1] = spans[-1]._replace(end=until)
            elif until > start:
                spans.append(Span(phase, start, until, row))
        return spans

    def _request(self, number: int) -> Request:
        return self.requests.get(number) or self.requests.setdefault(number, Request(number))

    def _add_step(self, event: LogEvent) -> None:
        self._steps.extend(step_values(event))
        self._steps.append(event.decodes + len(event.chunks))
        start = min(max(event.ended - event.seconds, self._step_end), event.ended)
        self._step_end = event.ended
        for request, phase, row in self._at_step.pop(event.step, ()):
            request.marks.append((start, phase, row))
            request.row = row
        for number, _, last in event.chunks:
            request = self._request(number)
            request.marks.append((start, Phase.PROMPT, request.row))
            request.marks.append((event.ended, Phase.DECODING if last else Phase.PAUSED, request.row))

    def _add_to_request(self, request: Request, event: LogEvent) -> None:
        phase = None
        match event.event:
            case "request_received":
                phase, request.received, request.tenant = Phase.TOKENIZER, event.ts, event.tenant
            case "request_encoded":
                phase, request.priority = Phase.TO_SCHEDULER, event.priority
                request.prompt_tokens, request.max_tokens = event.prompt_tokens, event.max_tokens
            case "request_queued":
                phase = Phase.WAITING
            case "request_admitted":
                self._at_step[event.step].append((request, Phase.PAUSED, event.row))
                if request.cached_tokens is None:
                    request.cached_tokens = event.cached_tokens
            case "request_preempted":
                self._at_step[event.step].append((request, Phase.PREEMPTED, request.row))
                request.preemptions += 1
            case "request_finished":
                phase = Phase.DETOKENIZER
            case "request_decoded":
                phase = Phase.FRONTEND
            case "request_first_token":
                request.first_token = event.ts
            case "request_ended":
                request.ended, request.reason, request.output_tokens = event.ts, event.reason, event.output_tokens
        if phase:
            request.marks.append((event.ts, phase, request.row))


class Trace:
    """The runs in a log: several if an engine was started again on the same file, or replicas were simulated."""

    def __init__(self, events: Iterable[LogEvent | None] = ()) -> None:
        self._runs: dict[str, Run] = {}
        self.skipped_lines = 0
        for event in events:
            self.add(event)

    @classmethod
    def read(cls, path: Path) -> "Trace":
        """The part that was rotated out of the log is read too."""
        older = Path(f"{path}.1")
        try:
            trace = cls(parse_events(read_lines([older, path] if older.is_file() else [path])))
        except OSError as error:
            raise ChairliftError(f"Cannot read {error.filename}: {error.strerror}.") from None
        if not trace._runs:
            raise ChairliftError(f"{path} is not a Chairlift log: no line of it is a JSON event in UTF-8.")
        return trace

    @property
    def runs(self) -> list[Run]:
        """Those that had any work."""
        return [run for run in self._runs.values() if run.requests or len(run.steps)]

    def add(self, event: LogEvent | None) -> None:
        if event is None:
            self.skipped_lines += 1
        else:
            (self._runs.get(event.run) or self._runs.setdefault(event.run, Run(event))).add(event)

    def find(self, name: str) -> tuple[Run, Request]:
        """`7` is the latest request of that number, and `1:7` is the first run's."""
        place, _, number = name.rpartition(":")
        for index, run in reversed(list(enumerate(self.runs, 1))):
            if place in ("", str(index)) and number.isdecimal() and int(number) in run.requests:
                return run, run.requests[int(number)]
        raise ChairliftError(f"The log has no request {name}. Requests go by the engine's numbers, from 1.")


def read_lines(paths: list[Path]) -> Iterator[bytes]:
    for path in paths:
        with path.open("rb") as file:
            yield from file
