"""Why requests waited. Each step logs its obstacle: the reason that it admitted no more requests.

A wait is split among those causes. A run is one engine's lifetime, and a span is a request's stretch in one phase.
"""

import bisect
import enum
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.tracing.phases import QUEUED, Phase, PhaseSpan, TracedRequest
from chairlift.engine.tracing.run import OBSTACLES, EngineRun

Times = NDArray[np.float64]


class Cause(enum.Enum):
    """Each value is a label, which says what a request waited for, and advice on how to shorten that wait."""

    SLOTS = "a free slot", "Raise --max-num-seqs (or --max-loras), or add a replica."
    KV_CACHE = "room in the KV cache", "Raise --kv-cache-tokens, or fit more tokens with --kv-cache-dtype fp8."
    LATENCY_TARGET = "the latency target", "Raise --target-gap-ms, which lengthens streams' gaps, or add a replica."
    TOKEN_BUDGET = "room in a full step", "Raise --max-num-batched-tokens, or add a replica."
    TOWER = "the vision tower", "Images were being encoded. Send smaller images, or add a replica."
    SHARED_PREFIX = "a shared prefix", "Another request computes it. Raise --target-gap-ms or --max-num-batched-tokens."
    TURNS = "others' turns", "Give it a lower priority number (with keys, --key-priority), or use --policy fcfs."
    STATIC_BATCH = "a static batch to end", "Use --policy fair."
    GRAMMAR = "its grammar to compile", "No flag. A schema that is sent again is found in the cache."
    DISK = "its prefix to be read from disk", "Put --prefix-cache-dir on a faster disk, or raise --kv-cache-tokens."
    NEXT_STEP = "the next step to begin", "A lower --max-num-batched-tokens makes steps with prompts shorter."
    RESTART = "the engine restarting", "No flag. The console says which actor died."
    LOADING = "the engine loading", "No flag. Send requests once /health gives 200."
    UNKNOWN = "a cause not in this log", "An older version wrote this log."

    def __init__(self, label: str, advice: str) -> None:
        self.label = label
        self.advice = advice


CAUSES = list(Cause)
PHASE_CAUSES = {Phase.PREEMPTED: Cause.KV_CACHE, Phase.RECOVERY: Cause.RESTART, Phase.LOADING: Cause.LOADING}
OBSTACLE_CAUSES = {
    "nothing": Cause.NEXT_STEP,
    "slots": Cause.SLOTS,
    "kv_cache": Cause.KV_CACHE,
    "prefix": Cause.SHARED_PREFIX,
    "latency_target": Cause.LATENCY_TARGET,
    "step_size": Cause.LATENCY_TARGET,  # The step was full. `Waits` may blame TOKEN_BUDGET or TOWER instead.
    "unknown": Cause.UNKNOWN,
}
CauseSeconds = tuple[Cause, float]


class CauseTimeline:
    """Which cause held at each moment. Running totals make it quick to split a wait of many steps."""

    def __init__(self, run: EngineRun, step_causes: NDArray[np.intp]) -> None:
        """`step_causes` has each step's index into CAUSES. If the next step decodes, it covers the pause too."""
        steps = run.steps
        idle = CAUSES.index(Cause.NEXT_STEP)
        causes_between_steps = np.where(np.append(steps["decodes"], 0)[1:] > 0, step_causes, idle)
        causes = np.append(idle, np.column_stack([step_causes, causes_between_steps]))
        times = np.maximum.accumulate(np.append(run.start, np.column_stack([steps["began"], steps["ended"]])))
        changes = np.diff(causes, prepend=-1) != 0
        self._times: list[float] = times[changes].tolist()
        self._causes: list[int] = causes[changes].tolist()
        seconds = np.zeros((len(self._times), len(CAUSES)))
        seconds[np.arange(1, len(seconds)), self._causes[:-1]] = np.diff(self._times)
        self._totals = seconds.cumsum(axis=0)  # For each of `_times`, every cause's seconds until then.

    def split_by_cause(self, start: float, end: float) -> Iterator[CauseSeconds]:
        first = max(0, bisect.bisect(self._times, start) - 1)
        last = max(0, bisect.bisect(self._times, end) - 1)
        if first == last:
            yield CAUSES[self._causes[first]], end - start
            return
        yield CAUSES[self._causes[first]], self._times[first + 1] - start
        yield from zip(CAUSES, (self._totals[last] - self._totals[first + 1]).tolist(), strict=True)
        yield CAUSES[self._causes[last]], end - self._times[last]


class Waits:
    """Divides the waiting time of one run's requests among its causes."""

    def __init__(self, run: EngineRun) -> None:
        steps = run.steps
        causes = OBSTACLE_CAUSES | ({"nothing": Cause.STATIC_BATCH} if run.engine.policy == "static" else {})
        by_obstacle = np.array([CAUSES.index(causes[obstacle]) for obstacle in OBSTACLES])
        # The latency target applies only to steps with decodes. Other full steps are limited by the token budget.
        is_at_budget = (steps["decodes"] == 0) | (steps["tokens"] >= (run.capacity.max_num_batched_tokens or math.inf))
        full_step_causes = np.where(is_at_budget, CAUSES.index(Cause.TOKEN_BUDGET), CAUSES.index(Cause.LATENCY_TARGET))
        full_step_causes[steps["tower_seconds"] > steps["seconds"] / 2] = CAUSES.index(Cause.TOWER)
        obstacles = steps["obstacle"].astype(np.intp)
        is_full = obstacles == OBSTACLES.index("step_size")
        self._queue_timeline = CauseTimeline(run, np.where(is_full, full_step_causes, by_obstacle[obstacles]))
        self._batch_timeline = CauseTimeline(run, full_step_causes)  # For admitted prompts that await their next chunk.
        self._fcfs_times = fcfs_admission_times(run)

    def of(self, request: TracedRequest, spans: list[PhaseSpan]) -> dict[Cause, float]:
        """How many seconds of these spans the request waited for each cause, longest first."""
        totals: defaultdict[Cause, float] = defaultdict(float)
        for span in spans:
            for cause, seconds in self._split_span(request, span):
                if seconds > 0:
                    totals[cause] += seconds
        return dict(sorted(totals.items(), key=lambda total: total[1], reverse=True))

    def _split_span(self, request: TracedRequest, span: PhaseSpan) -> Iterator[CauseSeconds]:
        for disk_start, disk_end in request.disk_waits if span.phase in (Phase.WAITING, Phase.PREEMPTED) else ():
            start, end = clamp(disk_start, span.start, span.end), clamp(disk_end, span.start, span.end)
            if start < end:
                yield from self._split_by_phase(request, span._replace(end=start))
                yield Cause.DISK, end - start
                span = span._replace(start=end)
        yield from self._split_by_phase(request, span)

    def _split_by_phase(self, request: TracedRequest, span: PhaseSpan) -> Iterator[CauseSeconds]:
        if span.phase is Phase.WAITING:
            yield from self._split_queue_wait(request, span)
        elif span.phase is Phase.PAUSED:
            yield from self._batch_timeline.split_by_cause(span.start, span.end)
        elif span.phase in PHASE_CAUSES:
            yield PHASE_CAUSES[span.phase], span.end - span.start

    def _split_queue_wait(self, request: TracedRequest, span: PhaseSpan) -> Iterator[CauseSeconds]:
        admissible_at = clamp(request.admissible_at or span.start, span.start, span.end)
        is_first_wait = request.admitted is None or span.start < request.admitted
        fcfs_time = self._fcfs_times.get(request.number, span.end) if is_first_wait else span.end
        fcfs_time = clamp(fcfs_time, admissible_at, span.end)
        yield Cause.GRAMMAR, admissible_at - span.start
        for cause, seconds in self._queue_timeline.split_by_cause(admissible_at, fcfs_time):
            # If the request got no cached tokens, it did not wait for a prefix itself, but behind a request that did.
            gained_no_prefix = cause is Cause.SHARED_PREFIX and request.cached_tokens == 0
            yield Cause.TURNS if gained_no_prefix else cause, seconds
        yield Cause.TURNS, span.end - fcfs_time  # From `fcfs_time` on, it waited because later arrivals went first.


def fcfs_admission_times(run: EngineRun) -> dict[int, float]:
    """When each request would have been admitted, had the same admission times gone first come, first served."""
    requests = run.requests.values()
    arrivals = sorted((each.admissible_at, each.number) for each in requests if each.admissible_at is not None)
    times = (run.requests[number].admitted for _, number in arrivals)
    admissions = sorted((time for time in times if time is not None), reverse=True)
    fcfs_times = {}
    for _, number in arrivals:
        if admissions:
            fcfs_times[number] = admissions[-1] if run.requests[number].admitted is None else admissions.pop()
    return fcfs_times


def clamp(value: float, low: float, high: float) -> float:
    return max(low, min(high, value))


def queue_lengths(spans: list[PhaseSpan]) -> tuple[Times, Times]:
    """The times at which the number of waiting requests changes, and that number from then on."""
    starts = np.sort([span.start for span in spans if span.phase in QUEUED])
    ends = np.sort([span.end for span in spans if span.phase in QUEUED])
    times = np.union1d(starts, ends)
    lengths = np.searchsorted(starts, times, side="right") - np.searchsorted(ends, times, side="right")
    return times, lengths.astype(np.float64)
