"""Runs traffic through the real scheduler under a simulated clock, and logs what a real engine would."""

import itertools
import math
from collections import deque
from collections.abc import Callable
from typing import Any

from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.encoded import Encoded, PackedRequest
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Capacity, Step, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.fake_executor import FakeExecutor
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT, LogEvent


class Simulation:
    """One replica. Only the model's steps take time: each of the engine's other processes ("actors") is instant.

    `cost` predicts a step's seconds. With `run_ahead`, each step is planned before the previous step ends.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        capacity: Capacity,
        cost: Callable[[Work], float],
        record: Callable[[LogEvent], None],
        run_ahead: bool,
    ) -> None:
        self._name = name
        self._cost = cost
        self._record = record
        self._now = 0.0
        self._device_free_at = 0.0
        self._scheduler = Scheduler(capacity, settings, self._log, run_ahead)
        self._executor = FakeExecutor(token=0)
        self._results: deque[StepResult] = deque()
        self._log("engine_started", "frontend", format=LOG_FORMAT, policy=settings.policy)
        sizes = ("device", "blocks", "block_size", "max_num_seqs", "max_num_batched_tokens")
        self._log("engine_ready", "frontend", **{size: getattr(capacity, size) for size in sizes})

    def run(self, arrivals: list[Arrival]) -> None:
        future_arrivals = deque(arrivals)
        request_numbers = itertools.count(1)
        while (next_time := self._next_event_time(future_arrivals)) < math.inf:
            self._now = next_time
            while self._results and self._results[0].ended <= self._now:
                self._commit(self._results.popleft())
            while future_arrivals and future_arrivals[0].time <= self._now:
                self._add(next(request_numbers), future_arrivals.popleft())
            while step := self._scheduler.schedule(self._now):
                self._execute(step)

    def _next_event_time(self, future_arrivals: deque[Arrival]) -> float:
        due = self._scheduler.due  # When the scheduler next wants to plan a step.
        return min(
            future_arrivals[0].time if future_arrivals else math.inf,
            self._results[0].ended if self._results else math.inf,
            due if due > self._now else math.inf,
        )

    def _execute(self, step: Step) -> None:
        start = max(self._now, self._device_free_at)
        seconds = self._cost(self._scheduler.in_flight[-1].work)
        idle_seconds = start - self._device_free_at
        self._device_free_at = start + seconds
        self._results.append(self._executor.run(step, seconds, idle_seconds, ended=self._device_free_at))

    def _add(self, request: int, arrival: Arrival) -> None:
        _, prompt_tokens, max_tokens, tenant, priority = arrival
        self._log("request_received", "frontend", request=request, tenant=tenant)
        self._log(
            "request_encoded",
            "tokenizer",
            request=request,
            priority=priority,
            prompt_tokens=prompt_tokens,
            max_tokens=max_tokens,
        )
        encoded = Encoded(request, tenant, [request] * prompt_tokens, Options(max_tokens=max_tokens, priority=priority))
        try:
            self._scheduler.add(PackedRequest.pack(encoded), self._now)
        except RequestError as error:
            self._log("request_ended", "frontend", request=request, reason=error.code)

    def _commit(self, result: StepResult) -> None:
        generated = self._scheduler.commit(result, self._now)
        for request in sorted(generated.cached_tokens):  # Only requests with a first token in this step are listed.
            self._log("request_first_token", "frontend", request=request)
        for request, reason in generated.finished.items():
            index = generated.requests.index(request)
            output_tokens = generated.positions[index] + len(generated.tokens[index])
            self._log("request_ended", "frontend", request=request, reason=reason, output_tokens=output_tokens)

    def _log(self, event: str, actor: str = "scheduler", **fields: Any) -> None:
        self._record(LogEvent(self._now, actor, event, self._name, **fields))
