"""Rebuilds one run of an engine from its events: each step, and each request's phases.

Each actor (a process of the engine) writes its events in batches, so events of different actors may be out of order.
Any event may be missing. `LogEvent` describes the fields, and `Phase` the phases. The gateway is the HTTP process.
"""

import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.messages import NO_REQUEST
from chairlift.engine.scheduling.step_plan import Obstacle
from chairlift.engine.tracing.events import LogEvent
from chairlift.engine.tracing.phases import Phase, PhaseSpan, TokenCounts, TracedRequest, Transition, spans_between

LOGGED_STEP_FIELDS = (
    "ended",
    "seconds",
    "idle_seconds",
    "draft_seconds",
    "tower_seconds",  # The time in the vision tower.
    "decodes",
    "generated",
    "tokens",
    "context",  # The KV cache positions that were read.
    "pairs",  # The query-key pairs of attention.
    "held_slots",  # In these three names a slot is a KV cache position. These are held by running requests.
    "cached_slots",  # Kept only for the prefix cache.
    "empty_slots",  # Held, but not filled yet.
    "drafted",
    "accepted_tokens",
)
STEP_FIELDS = (*LOGGED_STEP_FIELDS, "began", "rows", "obstacle")
STEP_DTYPE = np.dtype([(name, np.float64) for name in STEP_FIELDS])
OBSTACLES = (*get_args(Obstacle), "unknown")  # What kept requests out of a step. `obstacle` is an index into this.
logged_step_values = attrgetter(*LOGGED_STEP_FIELDS)


@dataclass(slots=True)
class Outage:
    """A time in which requests could not be served: the start, or the restart after an actor's death."""

    phase: Phase
    start: float
    end: float = math.inf
    only_tokenizer: bool = False  # Only the tokenizer died, so requests that were already tokenized kept running.

    def delays(self, request: TracedRequest) -> bool:
        return not self.only_tokenizer or request.encoded is None or request.encoded > self.start


class SchedulingDecision(NamedTuple):
    """An admission or a preemption. The scheduler plans ahead, so a decision takes effect when its step starts."""

    request: TracedRequest
    phase: Phase
    row: int


class EngineRun:
    """One engine, from its start to its stop, across any restarts of its actors."""

    def __init__(self, first_event: LogEvent) -> None:
        self.engine = first_event  # The `engine_started` event. Until that is seen, the first event stands in.
        self.capacity = first_event  # Likewise for the `engine_ready` event.
        self.requests: dict[int, TracedRequest] = {}
        self.refusals: list[TracedRequest] = []  # Requests that were refused before the engine had numbered them.
        self.actor_restarts = 0
        self.first_event_time = first_event.ts
        self.last_event_time = first_event.ts
        self.end = first_event.ts  # The time of the latest step or request event.
        self._outages: list[Outage] = []
        self._steps = array("d")  # A flat array, because a log can hold millions of steps.
        self._last_step_end = 0.0
        self._decisions: defaultdict[int, list[SchedulingDecision]] = defaultdict(list)  # By step.

    @property
    def steps(self) -> NDArray[np.void]:
        """A record for each step, with the fields of `STEP_DTYPE`."""
        return np.frombuffer(self._steps, STEP_DTYPE)

    @property
    def start(self) -> float:
        """The time of the run's first request or step."""
        times = [request.transitions[0].time for request in self.requests.values() if request.transitions]
        if len(self.steps):
            times.append(self.steps[0]["began"])
        return min(times, default=self.end)

    @property
    def extent(self) -> tuple[float, float]:
        """The times of the run's first and last request, step or refusal."""
        times = [self.interval_of(refusal)[0] for refusal in self.refusals]
        if self.requests or len(self.steps):
            times += [self.start, self.end]
        return min(times), max(times)

    @property
    def client_usage(self) -> TokenCounts:
        """The sum of the responses' `usage` fields. The steps' own counts also include tokens after a stop string."""
        computed = TokenCounts(*(int(self.steps[name].sum()) for name in ("generated", "drafted", "accepted_tokens")))
        requests = self.requests.values()
        if not requests or any(request.delivered_drafts is None for request in requests):
            return computed
        totals = map(sum, zip(*(request.client_usage for request in requests), strict=True))
        # A client may resume a stream that an earlier engine began. Its usage then has tokens that this run never made.
        return TokenCounts(*map(min, computed, totals))

    @property
    def max_rows(self) -> int:
        """The limit on requests in a step. If the log does not give it, the largest batch in the log stands in."""
        return self.capacity.max_num_seqs or int(self.steps["rows"].max(initial=1))

    @property
    def kv_cache_tokens(self) -> int:
        return self.capacity.blocks * self.capacity.block_size

    @property
    def model(self) -> str:
        """The served model's name, or an empty string if the log's start is missing."""
        return (self.engine.served_name or self.engine.model) if self.has_start_event else ""

    @property
    def has_start_event(self) -> bool:
        return self.engine.event == "engine_started"

    def add(self, event: LogEvent) -> None:
        self.last_event_time = max(self.last_event_time, event.ts)
        if event.event == "step":
            self._add_step(event)
        elif event.request:
            self._add_request_event(event)
        else:
            self._add_engine_event(event)
            return
        self.end = max(self.end, event.ts)

    def interval_of(self, request: TracedRequest) -> tuple[float, float]:
        """When the request was first seen, and when it ended. An unfinished request lasts to the end of the run."""
        end = self.end if request.ended is None else request.ended
        return min((transition.time for transition in request.transitions), default=end), end

    def spans(self, request: TracedRequest) -> list[PhaseSpan]:
        """The request's phases, in order and without gaps."""
        if not request.transitions:
            return []
        _, end = self.interval_of(request)
        # An outage delays a request only once the gateway has passed the request on.
        start = min(each.time for each in request.transitions if each.phase is not Phase.GATEWAY)
        outages = [
            Transition(max(start, outage.start), outage.phase, row=0)
            for outage in self._outages
            if outage.end > start and outage.delays(request)
        ]
        return spans_between(request.transitions + outages, end)

    def spans_by_start(self) -> list[tuple[PhaseSpan, TracedRequest]]:
        spans = [(span, request) for request in self.requests.values() for span in self.spans(request)]
        return sorted(spans, key=lambda pair: pair[0].start)

    def _request(self, number: int) -> TracedRequest:
        if number not in self.requests:
            self.requests[number] = TracedRequest(number)
        return self.requests[number]

    def _add_engine_event(self, event: LogEvent) -> None:
        match event.event:
            case "engine_started":
                self.engine = event
                self._outages.append(Outage(Phase.LOADING, event.ts))
            case "engine_ready":
                self.capacity = event
                self._end_outages(self._outages, event.ts)
            case "actor_died":
                self.actor_restarts += 1
                running_requests_went_on = event.contained
                if not running_requests_went_on or event.name == "tokenizer":
                    self._outages.append(Outage(Phase.RECOVERY, event.ts, only_tokenizer=running_requests_went_on))
            case "actor_ready" if event.actor == "tokenizer":
                self._end_outages([outage for outage in self._outages if outage.only_tokenizer], event.ts)
            case "actor_ready" if event.actor == "scheduler":  # A new scheduler numbers its steps afresh.
                self._decisions.clear()
            case "request_refused":
                refusal = TracedRequest(NO_REQUEST, key=event.key, request_id=event.request_id, reason=event.reason)
                refusal.ended = event.ts
                self.refusals.append(refusal)

    @staticmethod
    def _end_outages(outages: list[Outage], time: float) -> None:
        for outage in outages:
            if outage.start <= time < outage.end:
                outage.end = time

    def _obstacle_of(self, step: LogEvent) -> str:
        """Older logs do not say what kept requests out of a step, so it is inferred from the step's sizes."""
        if step.blocked_by in OBSTACLES:
            return step.blocked_by
        if step.running >= self.capacity.max_num_seqs > 0:
            return "slots"  # The batch already had `max_num_seqs` sequences.
        if not step.waiting or self.engine.policy == "static":  # Static batching admits only between batches.
            return "nothing"  # No limit of the step was reached.
        # An unfinished prompt shows that the step's token budget, "step_size", ran out.
        return "unknown" if all(ends_prompt for _, _, ends_prompt in step.chunks) else "step_size"

    def _add_step(self, event: LogEvent) -> None:
        start = max(event.ended - event.seconds, self._last_step_end)  # Steps do not overlap.
        start = min(start, event.ended)
        self._last_step_end = event.ended
        self._steps.extend(logged_step_values(event))
        self._steps.extend((start, event.decodes + len(event.chunks), OBSTACLES.index(self._obstacle_of(event))))

        for request, phase, row in self._decisions.pop(event.step, ()):
            request.row = row
            request.enter(phase, start)
            if request.admitted is None:
                request.admitted = start
        tower_end = min(start + event.tower_seconds, event.ended)  # The vision tower runs first in a step.
        for number in event.tower_requests:
            self._request(number).enter(Phase.TOWER, start)
            self._request(number).enter(Phase.PAUSED, tower_end)
        for number, _, ends_prompt in event.chunks:
            request = self._request(number)
            request.enter(Phase.PROMPT, tower_end)
            request.enter(Phase.DECODING if ends_prompt else Phase.PAUSED, event.ended)

    def _add_request_event(self, event: LogEvent) -> None:
        request = self._request(event.request)
        match event.event:
            case "request_received":
                request.received = event.ts - event.gateway_seconds
                if event.gateway_seconds:
                    request.enter(Phase.GATEWAY, request.received)
                request.enter(Phase.TOKENIZER, event.ts)
                request.tenant = event.tenant
                request.key = event.key
                request.request_id = event.request_id
                request.response_id = event.response_id
            case "request_encoded":
                request.enter(Phase.TO_SCHEDULER, event.ts)
                request.encoded = event.ts
                request.priority = event.priority
                request.prompt_tokens = event.prompt_tokens
                request.max_tokens = event.max_tokens
            case "request_queued":
                request.enter(Phase.WAITING, event.ts)
                if request.admissible_at is None:
                    request.admissible_at = event.ts
            case "grammar_loaded" if request.cached_at_admission is None:  # A token count, None until admission.
                request.admissible_at = event.ts
            case "disk_read":
                request.disk_waits += ((event.ts - event.seconds, event.ts),)
            case "request_admitted":  # PAUSED means in the batch, and waiting for a chunk of its prompt to run.
                self._decisions[event.step].append(SchedulingDecision(request, Phase.PAUSED, event.row))
                if request.cached_at_admission is None:
                    request.cached_at_admission = event.cached_tokens or 0
            case "request_preempted":
                self._decisions[event.step].append(SchedulingDecision(request, Phase.PREEMPTED, request.row))
                request.preemptions += 1
            case "request_finished":  # The scheduler has its last token.
                request.enter(Phase.DETOKENIZER, event.ts)
                request.computed = TokenCounts(event.output_tokens, event.drafted, event.accepted_tokens)
            case "request_decoded":  # The request's last token has been detokenized.
                request.enter(Phase.FRONTEND, event.ts)
            case "request_first_token":
                request.first_token = event.ts
                request.cached_at_first_token = event.cached_tokens
                request.disk_cached_tokens = event.disk_cached_tokens
            case "request_ended":  # The frontend has sent the end of the response.
                request.ended = event.ts
                request.reason = event.reason
                request.output_tokens = event.output_tokens
                request.delivered_drafts = event.drafts  # The drafted and accepted counts in the response's usage.
