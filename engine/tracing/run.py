"""Rebuilds one run of an engine from its events: each step, and each request's phases.

Actors write in batches, so only each one's own events are in order. Any event may be missing.
"""

from array import array
from collections import defaultdict
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.tracing.events import LogEvent
from chairlift.engine.tracing.phases import Phase, Request, Span, Transition, spans_between

LOGGED_STEP_FIELDS = (
    "ended",
    "seconds",
    "idle_seconds",
    "decodes",
    "generated",
    "tokens",
    "context",
    "pairs",
    "waiting",
    "held_slots",
    "cached_slots",
    "empty_slots",
    "drafted",
)
STEP_FIELDS = (*LOGGED_STEP_FIELDS, "rows")
STEP = np.dtype([(name, np.float64) for name in STEP_FIELDS])
logged_step_values = attrgetter(*LOGGED_STEP_FIELDS)


class Decision(NamedTuple):
    """An admission or a preemption. The scheduler runs ahead, so it takes effect only when its step starts."""

    request: Request
    phase: Phase
    row: int


class Run:
    """One engine, from its start to its stop, across any restarts of its actors."""

    def __init__(self, first: LogEvent) -> None:
        self.engine = first  # The `engine_started` event, once it is seen.
        self.capacity = first  # The `engine_ready` event, once it is seen.
        self.requests: dict[int, Request] = {}
        self.restarts = 0
        self.end = first.ts  # The time of the latest step or request event.
        self._interruptions: list[float] = []  # When a death made the scheduler drop all its requests.
        self._steps = array("d")  # Flat, since a log can hold millions.
        self._last_step_end = 0.0
        self._decisions: defaultdict[int, list[Decision]] = defaultdict(list)  # By step.

    @property
    def steps(self) -> NDArray[np.void]:
        """A record for each step, with the fields of `STEP`."""
        return np.frombuffer(self._steps, STEP)

    @property
    def start(self) -> float:
        """When its first work came."""
        times = [request.transitions[0].time for request in self.requests.values() if request.transitions]
        if len(self.steps):
            first = self.steps[0]
            times.append(first["ended"] - first["seconds"])
        return min(times, default=self.end)

    @property
    def max_rows(self) -> int:
        """The most requests in a step. If the log does not say, it is the most that were seen."""
        return self.capacity.max_num_seqs or int(self.steps["rows"].max(initial=1))

    @property
    def kv_cache_tokens(self) -> int:
        return self.capacity.blocks * self.capacity.block_size

    def add(self, event: LogEvent) -> None:
        if event.event == "step":
            self._add_step(event)
        elif event.request:
            self._add_request_event(event)
        else:
            self._add_engine_event(event)
            return
        self.end = max(self.end, event.ts)

    def interval_of(self, request: Request) -> tuple[float, float]:
        """When it was first seen, and when it ended. An unfinished request lasts to the end of the run."""
        start = min((transition.time for transition in request.transitions), default=self.end)
        end = self.end if request.ended is None else request.ended
        return start, end

    def spans(self, request: Request) -> list[Span]:
        """The request's phases, end to end."""
        if not request.transitions:
            return []
        start, end = self.interval_of(request)
        recoveries = [Transition(time, Phase.RECOVERY, row=0) for time in self._interruptions if time > start]
        return spans_between(request.transitions + recoveries, end)

    def spans_by_start(self) -> list[tuple[Span, Request]]:
        """The spans of all requests."""
        spans = [(span, request) for request in self.requests.values() for span in self.spans(request)]
        return sorted(spans, key=lambda pair: pair[0].start)

    def _request(self, number: int) -> Request:
        if number not in self.requests:
            self.requests[number] = Request(number)
        return self.requests[number]

    def _add_engine_event(self, event: LogEvent) -> None:
        match event.event:
            case "engine_started":
                self.engine = event
            case "engine_ready":
                self.capacity = event
            case "actor_died":
                self.restarts += 1
                if not event.contained:
                    self._interruptions.append(event.ts)
            case "actor_ready" if event.actor == "scheduler":  # It numbers its steps afresh.
                self._decisions.clear()

    def _add_step(self, event: LogEvent) -> None:
        self._steps.extend(logged_step_values(event))
        self._steps.append(event.decodes + len(event.chunks))

        start = max(event.ended - event.seconds, self._last_step_end)  # Steps do not overlap.
        start = min(start, event.ended)
        self._last_step_end = event.ended
        for decision in self._decisions.pop(event.step, ()):
            decision.request.row = decision.row
            decision.request.enter(decision.phase, start)
        for number, _, ends_prompt in event.chunks:
            request = self._request(number)
            request.enter(Phase.PROMPT, start)
            request.enter(Phase.DECODING if ends_prompt else Phase.PAUSED, event.ended)

    def _add_request_event(self, event: LogEvent) -> None:
        request = self._request(event.request)
        match event.event:
            case "request_received":
                request.enter(Phase.TOKENIZER, event.ts)
                request.received = event.ts
                request.tenant = event.tenant
            case "request_encoded":
                request.enter(Phase.TO_SCHEDULER, event.ts)
                request.priority = event.priority
                request.prompt_tokens = event.prompt_tokens
                request.max_tokens = event.max_tokens
            case "request_queued":
                request.enter(Phase.WAITING, event.ts)
            case "request_admitted":
                self._decisions[event.step].append(Decision(request, Phase.PAUSED, event.row))
                if request.cached_at_admission is None:
                    request.cached_at_admission = event.cached_tokens or 0
            case "request_preempted":
                self._decisions[event.step].append(Decision(request, Phase.PREEMPTED, request.row))
                request.preemptions += 1
            case "request_finished":
                request.enter(Phase.DETOKENIZER, event.ts)
            case "request_decoded":
                request.enter(Phase.FRONTEND, event.ts)
            case "request_first_token":
                request.first_token = event.ts
                request.cached_at_first_token = event.cached_tokens
            case "request_ended":
                request.ended = event.ts
                request.reason = event.reason
                request.output_tokens = event.output_tokens
