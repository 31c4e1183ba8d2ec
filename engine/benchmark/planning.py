"""Capacity planning: how a deployment would serve some traffic, how much it can take, and what it needs."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from chairlift.engine.benchmark.simulation import Simulation
from chairlift.engine.benchmark.traffic import Arrival, at_rate, mean_rate
from chairlift.engine.errors import ChairliftError
from chairlift.engine.messages import Capacity
from chairlift.engine.scheduling.costs import Work
from chairlift.engine.settings import PolicyName, Settings
from chairlift.engine.tracing.events import LogEvent
from chairlift.engine.tracing.summary import summarise
from chairlift.engine.tracing.trace import Trace
from chairlift.kernels.paging import BLOCK_SIZE

UNBOUNDED = 1 << 40
RATE_PRECISION = 1.05  # The search for the highest rate stops when its bounds are within this factor.
MAX_RATE_FACTOR = 1024  # The search gives up at this factor above or below the traffic's own rate.


@dataclass(frozen=True)
class Deployment:
    policy: PolicyName
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None  # None is no limit.
    replicas: int
    target_gap_ms: float | None  # The latency target for the gap between a request's tokens.
    run_ahead: bool  # Whether each step is planned a little before the previous step ends.
    cost: Callable[[Work], float]  # Predicts how many seconds a step takes.

    def simulate(self, arrivals: list[Arrival], on_event: Callable[[LogEvent], object] | None = None) -> dict[str, Any]:
        """The summary statistics of the log that this traffic would make. Requests go to the replicas round-robin."""
        trace = Trace()

        def record(event: LogEvent) -> None:
            trace.add(event)
            if on_event:
                on_event(event)

        settings = Settings.checked(model="-", policy=self.policy, target_gap_ms=self.target_gap_ms, prefix_cache=False)
        capacity = Capacity(
            device="simulated",
            blocks=math.ceil((self.kv_cache_tokens or UNBOUNDED) / BLOCK_SIZE),
            block_size=BLOCK_SIZE,
            max_model_len=UNBOUNDED,
            max_num_seqs=min(self.max_num_seqs, self.max_num_batched_tokens),
            max_num_batched_tokens=self.max_num_batched_tokens,
        )
        for replica in range(self.replicas):
            simulation = Simulation(f"replica-{replica + 1}", settings, capacity, self.cost, record, self.run_ahead)
            simulation.run(arrivals[replica :: self.replicas])
        return summarise(trace)

    def highest_rate(self, arrivals: list[Arrival], p99_ms: dict[str, float]) -> float:
        """The most requests a second at which the 99th percentile of each named latency is within its target.

        `p99_ms` holds a target for `first_token_ms`, for `gap_ms` (the time between tokens), or for both.
        The rate is doubled or halved until one rate passes and another fails, and then bisected between them.
        """
        traffic_rate = mean_rate(arrivals) or 1.0
        rate = traffic_rate
        passing_rate = 0.0
        failing_rate = math.inf
        while failing_rate > passing_rate * RATE_PRECISION:
            missed = self._missed_targets(at_rate(arrivals, rate), p99_ms)
            if missed:
                failing_rate = rate
            else:
                passing_rate = rate

            if passing_rate == 0:
                rate = failing_rate / 2
            elif failing_rate == math.inf:
                rate = passing_rate * 2
            else:
                rate = math.sqrt(passing_rate * failing_rate)

            if rate < traffic_rate / MAX_RATE_FACTOR:
                raise unreachable_target_error("No rate", missed)
            if rate > traffic_rate * MAX_RATE_FACTOR:
                raise ChairliftError("Every rate meets this target: the traffic has too few requests to fill a queue.")
        return passing_rate

    def fewest_replicas(self, arrivals: list[Arrival], p99_ms: dict[str, float]) -> int:
        """The fewest replicas that meet the targets at the traffic's own rate, found by doubling and bisecting."""

        def is_enough(replicas: int) -> bool:
            return not replace(self, replicas=replicas)._missed_targets(arrivals, p99_ms)

        if is_enough(1):
            return 1
        # At best, each request has its own replica. If only `first_token_ms` has a target, one token will do.
        best_case = arrivals if "gap_ms" in p99_ms else [arrival._replace(output_tokens=1) for arrival in arrivals]
        if missed := replace(self, replicas=len(best_case))._missed_targets(best_case, p99_ms):
            raise unreachable_target_error("No number of replicas", missed)
        upper_bound = 2
        while not is_enough(upper_bound):
            upper_bound *= 2
        return bisect.bisect_left(range(upper_bound), True, lo=upper_bound // 2 + 1, key=is_enough)

    def _missed_targets(self, arrivals: list[Arrival], p99_ms: dict[str, float]) -> dict[str, float]:
        """The 99th percentiles that are above their targets."""
        summary = self.simulate(arrivals)
        measured_ms = {name: summary[name]["p99"] for name in p99_ms if summary[name]}
        return {name: ms for name, ms in measured_ms.items() if ms > p99_ms[name]}


def unreachable_target_error(what_was_tried: str, missed: dict[str, float]) -> ChairliftError:
    flags = " ".join(f"--p99-{name.replace('_', '-')} {math.floor(ms) + 1}" for name, ms in missed.items())
    return ChairliftError(f"{what_was_tried} meets this target. The best that can be met is {flags}.")
