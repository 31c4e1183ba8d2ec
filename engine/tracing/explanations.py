"""Explains where the time of individual requests went: to which phases, and to which causes of waiting."""

import heapq
from collections import defaultdict

from chairlift.engine.messages import NO_REQUEST
from chairlift.engine.tracing.phases import TracedRequest
from chairlift.engine.tracing.run import EngineRun
from chairlift.engine.tracing.summary import Statistics
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.tracing.waits import Waits


def explain_slowest(trace: Trace, requests: list[tuple[EngineRun, TracedRequest]], count: int) -> list[Statistics]:
    """Explain the `count` slowest requests, slowest first. A run is one engine's part of the log, start to stop."""
    slowest = heapq.nlargest(count, requests, key=lambda pair: total_seconds(*pair))
    waits = {run: Waits(run) for run in {run for run, _ in slowest}}
    runs = trace.runs
    has_several_models = len(trace.by_model()) > 1
    return [
        {"run": runs.index(run) + 1, "model": run.model if has_several_models else None}
        | explain_request(run, request, waits[run])
        for run, request in slowest
    ]


def total_seconds(run: EngineRun, request: TracedRequest) -> float:
    start, end = run.interval_of(request)
    return end - start


def explain_request(run: EngineRun, request: TracedRequest, waits: Waits) -> Statistics:
    """The request's statistics, with None for any that the log lacks. Its time in each phase adds up to `total_ms`."""
    spans = run.spans(request)  # Each span is a stretch of time in one phase.
    phases_ms: defaultdict[str, float] = defaultdict(float)
    for span in spans:
        phases_ms[span.phase.value] += 1e3 * (span.end - span.start)
    start, end = run.interval_of(request)
    return {
        "request": None if request.number == NO_REQUEST else request.number,
        "request_id": request.request_id or None,
        "key": request.key or None,  # The name of the request's API key.
        "outcome": request.reason,
        "prompt_tokens": request.prompt_tokens or None,
        "cached_tokens": request.cached_tokens or 0,
        "disk_cached_tokens": request.disk_cached_tokens,
        "output_tokens": None if request.ended is None else request.output_tokens,
        "drafted_tokens": request.client_usage.drafted,
        "accepted_draft_tokens": request.client_usage.accepted,
        "preemptions": request.preemptions,
        "first_token_ms": None if request.first_token is None else 1e3 * (request.first_token - start),
        "total_ms": 1e3 * (end - start),
        "phases_ms": dict(phases_ms),
        "waits": [
            {"cause": cause.name.lower(), "waited_for": cause.label, "ms": 1e3 * seconds, "advice": cause.advice}
            for cause, seconds in waits.of(request, spans).items()
        ],
    }
