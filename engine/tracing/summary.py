"""Summary statistics of a `Trace`, which is a parsed log, and a model of step times fitted to the log's steps.

A run is one engine's life, from its start to its stop. An actor is one of its processes, which restarts if it dies.
"""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.errors import ChairliftError
from chairlift.engine.scheduling.costs import Costs, Work
from chairlift.engine.tracing.phases import COMPLETE_OUTCOMES, TracedRequest
from chairlift.engine.tracing.run import STEP_DTYPE, EngineRun
from chairlift.engine.tracing.statistics import percentiles_ms
from chairlift.engine.tracing.trace import Trace

MAX_FITTED_STEPS = 20_000

Statistics = dict[str, Any]
Steps = NDArray[np.void]


def ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0


def all_steps(trace: Trace) -> Steps:
    return np.concatenate([np.empty(0, STEP_DTYPE), *(run.steps for run in trace.runs)])


def summarise(trace: Trace) -> Statistics:
    runs = trace.runs
    steps = all_steps(trace)
    requests = [request for _, request in trace.requests]
    usages = [run.client_usage for run in runs]
    return {
        **throughput_statistics(runs, requests, sum(usage.output for usage in usages)),
        **latency_statistics(requests, steps),
        **batch_statistics(runs, steps),
        **cache_statistics(runs, requests, steps),
        "drafted_tokens": sum(usage.drafted for usage in usages),
        "accepted_draft_tokens": sum(usage.accepted for usage in usages),
        "vision_tower_seconds": float(steps["tower_seconds"].sum()) or None,
        "preemptions": sum(request.preemptions for request in requests),
        "restarts": sum(run.actor_restarts for run in runs),
        **idle_statistics(runs, steps),
        "skipped_lines": trace.skipped_lines,
    }


def summarise_models(trace: Trace) -> dict[str, Statistics]:
    """A summary for each model, by name. The result is empty unless the log has several models."""
    models = trace.by_model()
    return {name: summarise(each) for name, each in models.items()} if len(models) > 1 else {}


def active_seconds(runs: list[EngineRun]) -> float:
    """The time in which at least one engine was up."""
    seconds = 0.0
    counted_until = -math.inf
    for start, end in sorted((run.start, run.end) for run in runs):
        seconds += max(0.0, end - max(start, counted_until))
        counted_until = max(counted_until, end)
    return seconds


def throughput_statistics(runs: list[EngineRun], requests: list[TracedRequest], output_tokens: int) -> Statistics:
    seconds = active_seconds(runs)
    ended = [request for request in requests if request.ended is not None]
    return {
        "runs": len(runs),
        "seconds": seconds,
        "requests": len(requests),
        "outcomes": dict(Counter(request.reason for request in requests)),
        "refusals": dict(Counter(refusal.reason for run in runs for refusal in run.refusals)) or None,
        "prompt_tokens": sum(request.prompt_tokens for request in requests),
        "output_tokens": output_tokens,
        "output_tokens_per_s": ratio(output_tokens, seconds),
        "requests_per_s": ratio(len(ended), seconds),
    }


def latency_statistics(requests: list[TracedRequest], steps: Steps) -> Statistics:
    """Time to first token, inter-token latency ("gap"), and the end-to-end latency of complete answers."""
    first_token_seconds = []
    end_to_end_seconds = []
    for request in requests:
        if request.received is None:
            continue
        if request.first_token is not None:
            first_token_seconds.append(request.first_token - request.received)
        if request.ended is not None and request.reason in COMPLETE_OUTCOMES:
            end_to_end_seconds.append(request.ended - request.received)
    decoding = steps[steps["decodes"] > 0]
    gaps = decoding["seconds"] + decoding["idle_seconds"]
    return {
        "first_token_ms": percentiles_ms(first_token_seconds),
        "gap_ms": percentiles_ms(gaps, weights=decoding["decodes"]),  # A step's gap counts once per stream.
        "latency_ms": percentiles_ms(end_to_end_seconds),
    }


def batch_statistics(runs: list[EngineRun], steps: Steps) -> Statistics:
    """A row, or "slot" in these keys, is one sequence's place in the batch. A slot-step is one row for one step."""
    offered_rows = sum(run.max_rows * len(run.steps) for run in runs)
    used_rows = int(steps["rows"].sum())
    return {
        "steps": len(steps),
        "mean_batch_rows": ratio(used_rows, len(steps)),
        "mean_batch_tokens": ratio(steps["tokens"].sum(), len(steps)),
        "slot_steps": offered_rows,
        "useful_slot_steps": used_rows,
        "wasted_slot_share": ratio(offered_rows - used_rows, offered_rows),
    }


def cache_statistics(runs: list[EngineRun], requests: list[TracedRequest], steps: Steps) -> Statistics:
    """The log's `held_slots` and `empty_slots` count token positions in the KV cache, not rows of the batch."""
    peak_shares = [ratio(run.steps["held_slots"].max(initial=0), run.kv_cache_tokens) for run in runs]
    admitted = [request for request in requests if request.cached_tokens is not None]
    cached_tokens = sum(request.cached_tokens or 0 for request in admitted)
    return {
        "peak_cache_tokens": int(steps["held_slots"].max(initial=0)),
        "peak_cache_share": max(peak_shares, default=0.0),
        # Of the positions that requests hold, the share that they have not filled yet.
        "empty_cache_share": ratio(steps["empty_slots"].sum(), steps["held_slots"].sum()),
        "cached_tokens": cached_tokens,
        "disk_cached_tokens": sum(request.disk_cached_tokens for request in requests),
        "cache_hit_share": ratio(cached_tokens, sum(request.prompt_tokens for request in admitted)),
    }


def idle_statistics(runs: list[EngineRun], steps: Steps) -> Statistics:
    busy_share = ratio(steps["seconds"].sum(), sum(run.end - run.start for run in runs))
    decoding = steps[steps["decodes"] > 0]
    gaps = decoding["seconds"] + decoding["idle_seconds"]
    return {
        "executor_idle_share": max(0.0, 1 - busy_share),
        "idle_while_streaming_share": ratio(decoding["idle_seconds"].sum(), gaps.sum()),
    }


def fit_costs(trace: Trace) -> Costs:
    """Fit a model of a step's time, including the pause before it. Predictions sum to the fitted steps' time."""
    steps = all_steps(trace)
    steps = steps[steps["tokens"] > 0]  # A simulation has no images, so the vision tower's time is left out.
    if not len(steps):
        raise ChairliftError("The log has no steps to fit costs to.")
    models = [name for name, each in trace.by_model().items() if len(all_steps(each))]
    if len(models) > 1:
        raise ChairliftError(f"Costs are fitted to the steps of one model, and the log has {', '.join(models)}.")
    steps = steps[:: math.ceil(len(steps) / MAX_FITTED_STEPS)]

    # A pause is overhead only while requests are decoding. Otherwise the engine may just have had nothing to do.
    pauses = np.where(steps["decodes"] > 0, np.minimum(steps["idle_seconds"], steps["seconds"]), 0)
    times = (steps["seconds"] - steps["draft_seconds"] - steps["tower_seconds"] + pauses).tolist()
    works = [
        Work(
            tokens=int(step["tokens"]),
            rows=int(step["rows"] + step["drafted"]),
            context=int(step["context"]),
            pairs=int(step["pairs"]),
        )
        for step in steps
    ]
    costs = Costs.fit(zip(works, times, strict=True))
    scale = ratio(sum(times), sum(map(costs.seconds, works)))
    return Costs(*(cost * scale for cost in costs))
