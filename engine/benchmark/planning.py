"""Answers questions of capacity by simulation."""

from collections.abc import Callable
from dataclasses import dataclass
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

BLOCK_SIZE = 32
UNBOUNDED = 1 << 40
RATE_PRECISION = 1.05
WIDEST_SEARCH = 1024  # Times the traffic's own rate, either way.


@dataclass(frozen=True)
class Deployment:
    policy: PolicyName
    max_num_seqs: int
    max_num_batched_tokens: int
    kv_cache_tokens: int | None
    replicas: int
    target_gap_ms: float | None
    run_ahead: bool
    cost: Callable[[Work], float]

    def simulate(self, arrivals: list[Arrival], also: Callable[[LogEvent], object] | None = None) -> dict[str, Any]:
        """Requests go to the replicas in turn. `also` gets every event."""
        trace = Trace()

        def record(event: LogEvent) -> None:
            trace.add(event)
            if also:
                also(event)

        settings = Settings.checked(model="-", policy=self.policy, target_gap_ms=self.target_gap_ms, prefix_cache=False)
        blocks, tokens = -(-(self.kv_cache_tokens or UNBOUNDED) // BLOCK_SIZE), self.max_num_batched_tokens
        capacity = Capacity("simulated", blocks, BLOCK_SIZE, UNBOUNDED, min(self.max_num_seqs, tokens), tokens)
        for replica in range(self.replicas):
            simulation = Simulation(f"replica-{replica + 1}", settings, capacity, self.cost, record, self.run_ahead)
            simulation.run(arrivals[replica :: self.replicas])
        return summarise(trace)

    def highest_rate(self, arrivals: list[Arrival], p99_ms: dict[str, float]) -> float:
        """The most requests a second at which each named latency's 99th percentile is inside its target."""

        def passes(rate: float) -> bool:
            summary = self.simulate(at_rate(arrivals, rate))
            return all(not summary[name] or summary[name]["p99"] <= target for name, target in p99_ms.items())

        own = rate = mean_rate(arrivals) or 1.0
        low, high = 0.0, float("inf")
        while high > low * RATE_PRECISION:
            low, high = (rate, high) if passes(rate) else (low, rate)
            rate = high / 2 if not low else low * 2 if high == float("inf") else (low * high) ** 0.5
            if rate < own / WIDEST_SEARCH:
                raise ChairliftError("No rate meets this target: even a request that is alone misses it.")
            if rate > own * WIDEST_SEARCH:
                raise ChairliftError("Every rate meets this target: the traffic is too short to fill a queue.")
        return low
