"""Runs traffic through the real scheduler under a simulated clock, and logs what a real engine would."""

import math
from collections import deque
from collections.abc import Callable

from chairlift.engine.benchmark.traffic import Arrival
from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Capacity, Encoded, PackedRequest, StepResult
from chairlift.engine.protocol import Options
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.scheduling.fake_executor import FakeExecutor
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings
from chairlift.engine.tracing.events import LOG_FORMAT, LogEvent


class Simulation:
    """One replica. Messages take no time, and every actor but the executor is instant."""

    def __init__(
        self,
        name: str,
        settings: Settings,
        capacity: Capacity,
        cost: Callable[[Work], float],
        record: Callable[[LogEvent], None],
        run_ahead: bool = True,
    ) -> None:
        self._name, self._cost, self._record = name, cost, record
        self._now = self._device_free = 0.0
        self._scheduler = Scheduler(capacity, settings, self._log, run_ahead)
        self._executor = FakeExecutor(token=0)
        self._results: deque[StepResult] = deque()
        self._limits: dict[int, int] = {}  # The output that each live request will have,
        self._silent: set[int] = set()  # and those that have none yet.
        self._longest = capacity.longest_sequence
        self._log("engine_started", "frontend", format=LOG_FORMAT, policy=settings.policy)
        sizes = ("device", "blocks", "block_size", "max_num_seqs", "max_num_batched_tokens")
        self._log("engine_ready", "frontend", **{size: getattr(capacity, size) for size in sizes})

    def run(self, arrivals: list[Arrival]) -> None:
        coming = deque(enumerate(arrivals, 1))
        while coming or self._results or self._now < self._scheduler.due < math.inf:
            due = self._scheduler.due
            self._now = min(
                coming[0][1].time if coming else math.inf,
                self._results[0].ended if self._results else math.inf,
                due if due > self._now else math.inf,
            )
            while self._results and self._results[0].ended <= self._now:
                self._commit(self._results.popleft())
            while coming and coming[0][1].time <= self._now:
                self._add(*coming.popleft())
            while step := self._scheduler.schedule(self._now):
                start, seconds = max(self._now, self._device_free), self._cost(self._scheduler.in_flight[-1].work)
                idle, self._device_free = start - self._device_free, start + seconds
                self._results.append(self._executor.run(step, seconds, idle, self._device_free))

    def _add(self, request: int, arrival: Arrival) -> None:
        _, prompt, output, tenant, priority = arrival
        self._log("request_received", "frontend", request=request, tenant=tenant)
        sizes = {"prompt_tokens": prompt, "max_tokens": output}
        self._log("request_encoded", "tokenizer", request=request, priority=priority, **sizes)
        options = Options(max_tokens=output, priority=priority)
        try:
            self._scheduler.add(PackedRequest.pack(Encoded(request, tenant, [request] * prompt, options)), self._now)
        except RequestError as error:
            self._log("request_ended", "frontend", request=request, reason=error.code)
        else:
            self._limits[request] = min(output, self._longest - prompt)
            self._silent.add(request)

    def _commit(self, result: StepResult) -> None:
        generated = self._scheduler.commit(result, self._now)
        for request in sorted(self._silent.intersection(generated.requests)):
            self._silent.remove(request)
            self._log("request_first_token", "frontend", request=request)
        for request, reason in generated.finished.items():
            tokens = self._limits.pop(request)
            self._log("request_ended", "frontend", request=request, reason=reason, output_tokens=tokens)

    def _log(self, event: str, actor: str = "scheduler", **fields: object) -> None:
        self._record(LogEvent(self._now, actor, event, self._name, **fields))  # type: ignore[arg-type]
