"""The figures that a trace gives: for the whole, for one request, and for what steps cost."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.errors import ChairliftError
from chairlift.engine.scheduling.costs import Costs, Work
from chairlift.engine.tracing.statistics import percentiles_ms
from chairlift.engine.tracing.trace import STEP, Request, Run, Trace

MOST_FITTED_STEPS = 20_000


def share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def all_steps(trace: Trace) -> NDArray[np.void]:
    return np.concatenate([np.empty(0, STEP), *(run.steps for run in trace.runs)])


def summarise(trace: Trace) -> dict[str, Any]:
    runs, steps = trace.runs, all_steps(trace)
    requests = [request for run in runs for request in run.requests.values()]
    intervals = sorted((run.start, run.last) for run in runs)
    seconds, covered = 0.0, -math.inf
    for start, end in intervals:  # Time between runs does not count, and time that they share counts once.
        seconds, covered = seconds + max(0.0, end - max(start, covered)), max(covered, end)

    streaming = steps[steps["decodes"] > 0]
    gaps = streaming["seconds"] + streaming["idle_seconds"]
    slot_steps, useful = sum(run.slots * len(run.steps) for run in runs), int(steps["rows"].sum())
    pools = [(run.capacity.blocks * run.capacity.block_size, run.steps["held_slots"]) for run in runs]
    admitted = [request for request in requests if request.cached_tokens is not None]
    cached, output_tokens = sum(request.cached_tokens or 0 for request in admitted), int(steps["generated"].sum())
    timed = [(request.received, request) for request in requests if request.received is not None]
    return {
        "runs": len(runs),
        "seconds": seconds,
        "requests": len(requests),
        "outcomes": dict(Counter(request.reason for request in requests)),
        "prompt_tokens": sum(request.prompt_tokens for request in requests),
        "output_tokens": output_tokens,
        "output_tokens_per_s": share(output_tokens, seconds),
        "requests_per_s": share(sum(request.ended is not None for request in requests), seconds),
        "first_token_ms": percentiles_ms([r.first_token - at for at, r in timed if r.first_token is not None]),
        "gap_ms": percentiles_ms(gaps, streaming["decodes"]),
        "latency_ms": percentiles_ms([r.ended - at for at, r in timed if r.reason in ("stop", "length") and r.ended]),
        "steps": len(steps),
        "mean_batch_rows": share(useful, len(steps)),
        "mean_batch_tokens": share(steps["tokens"].sum(), len(steps)),
        "slot_steps": slot_steps,
        "useful_slot_steps": useful,
        "wasted_slot_share": share(slot_steps - useful, slot_steps),
        "peak_cache_tokens": int(steps["held_slots"].max(initial=0)),
        "peak_cache_share": max((share(held.max(initial=0), size) for size, held in pools), default=0.0),
        "empty_cache_share": share(steps["empty_slots"].sum(), steps["held_slots"].sum()),
        "cached_tokens": cached,
        "cache_hit_share": share(cached, sum(request.prompt_tokens for request in admitted)),
        "drafted_tokens": int(steps["drafted"].sum()),
        "preemptions": sum(request.preemptions for request in requests),
        "restarts": sum(len(run.deaths) for run in runs),
        "executor_idle_share": max(0.0, 1 - share(steps["seconds"].sum(), sum(b - a for a, b in intervals))),
        "idle_while_streaming_share": share(streaming["idle_seconds"].sum(), gaps.sum()),
        "skipped_lines": trace.skipped_lines,
    }


def explain_request(run: Run, request: Request) -> dict[str, Any]:
    """Its phases add up to its total."""
    phases: dict[str, float] = {}
    for span in run.spans(request):
        phases[span.phase.value] = phases.get(span.phase.value, 0.0) + 1e3 * (span.end - span.start)
    start = min((mark[0] for mark in request.marks), default=run.last)
    return {
        "request": request.number,
        "outcome": request.reason,
        "prompt_tokens": request.prompt_tokens,
        "cached_tokens": request.cached_tokens or 0,
        "output_tokens": request.output_tokens,
        "preemptions": request.preemptions,
        "first_token_ms": request.first_token and 1e3 * (request.first_token - start),
        "total_ms": 1e3 * ((run.last if request.ended is None else request.ended) - start),
        "phases_ms": phases,
    }


def fit_costs(trace: Trace) -> Costs:
    """What a step costs, with the pause before it. The fit is scaled so that it gives the log's own total."""
    steps = all_steps(trace)
    if not len(steps):
        raise ChairliftError("The log has no steps to fit costs to.")
    steps = steps[:: -(-len(steps) // MOST_FITTED_STEPS)]
    pauses = np.where(steps["decodes"] > 0, np.minimum(steps["idle_seconds"], steps["seconds"]), 0)
    times = (steps["seconds"] + pauses).tolist()
    sizes = [steps["tokens"], steps["rows"] + steps["drafted"], steps["context"], steps["pairs"]]
    works = [Work(*each) for each in np.array(sizes, int).T.tolist()]
    costs = Costs.fit(zip(works, times, strict=True))
    scale = share(sum(times), sum(map(costs.seconds, works)))
    return Costs(*(cost * scale for cost in costs))
