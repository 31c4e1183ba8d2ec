"""Shows an engine's event log as one self-contained HTML page. This lays out the data, and `browser/` draws it.

A run is one engine's lifetime. A span is a request's stretch of time in one phase, and is drawn as a bar.
"""

import base64
import heapq
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chairlift.engine.tracing.phases import COMPLETE_OUTCOMES, PHASES_IN_BATCH, QUEUED, Phase, PhaseSpan, TracedRequest
from chairlift.engine.tracing.run import EngineRun
from chairlift.engine.tracing.trace import ShownRun
from chairlift.engine.tracing.waits import CAUSES, Cause, Waits, queue_lengths

SCRIPTS = ("text", "run", "view", "bands", "curves", "panel", "list", "details", "main")
NORMAL_OUTCOMES = (*COMPLETE_OUTCOMES, "abort", "unfinished")
FAILED = "failed"
BAR_KINDS: list[Phase | Cause | str] = [*Phase, *CAUSES, FAILED]  # What a timeline bar can show. Each has a colour.
KIND_INDICES = {kind: index for index, kind in enumerate(BAR_KINDS)}

# The tables that the scripts read. Times are seconds from the run's time zero, `origin`. NaN marks a missing value.
REQUEST_DTYPE = np.dtype(
    [(name, "<f8") for name in ("number", "start", "end", "firstToken")]
    + [(name, "<f4") for name in ("promptTokens", "cachedTokens", "outputTokens", "drafted", "accepted", "preemptions")]
)
BAR_DTYPE = np.dtype([("start", "<f8"), ("end", "<f8"), ("phase", "u1"), ("kind", "u1"), ("request", "<u4")])
WAIT_DTYPE = np.dtype([("request", "<u4"), ("bar", "<u4"), ("kind", "u1"), ("seconds", "<f4")])
# `rows` counts a step's requests, and `held_slots` counts the KV cache's token positions that requests hold.
STEP_COLUMNS = ("seconds", "rows", "tokens", "held_slots", "drafted", "accepted_tokens")


class Bar(NamedTuple):
    start: float
    end: float
    phase: int  # `phase` and `kind` are indices into BAR_KINDS. A queued bar's kind is its main wait cause.
    kind: int
    request: int  # An index into the run's requests.


def render_page(runs: list[ShownRun], notices: list[str]) -> str:
    data = {"runs": list(map(run_data, runs)), "kinds": list(map(kind_data, BAR_KINDS)), "notices": notices}
    text = json.dumps(data).replace("<", "\\u003c")  # So that text in the log cannot close the <script> tag.
    folder = Path(__file__).with_name("browser")
    before, after = (folder / "page.html").read_text(encoding="utf-8").split("/*SCRIPT*/")
    scripts = "\n".join((folder / f"{name}.js").read_text(encoding="utf-8") for name in SCRIPTS)
    return f"{before}const DATA = {text};\n{scripts}{after}"


def kind_data(kind: Phase | Cause | str) -> dict[str, str]:
    """What the page knows of a kind of bar. The style sheet has a colour under each `name`."""
    match kind:
        case Phase():
            return {"name": kind.name.lower(), "label": kind.value}
        case Cause():
            return {"name": f"for_{kind.name.lower()}", "label": kind.label, "advice": kind.advice}
    return {"name": kind, "label": "refused or failed"}


def run_data(shown: ShownRun) -> dict[str, Any]:
    title, run, origin = shown
    requests = [*run.requests.values(), *run.refusals]
    layout = TimelineLayout(run, origin)
    for index, request in enumerate(requests):
        layout.add(index, request)
    queue_times, lengths = queue_lengths(layout.queued_spans)
    queue = {"start": queue_times[:-1] - origin, "end": queue_times[1:] - origin, "length": lengths[:-1]}
    steps = {"start": run.steps["began"] - origin, "end": run.steps["ended"] - origin}
    steps |= {name: run.steps[name].astype("<f4") for name in STEP_COLUMNS}
    string_columns = ("reason", "key", "request_id", "response_id")  # `key` is the API key's name.
    return {
        "title": " · ".join(part for part in (title, run.engine.policy, run.engine.model, run.capacity.device) if part),
        "start": run.start - origin,
        "end": run.end - origin,
        "lastEvent": run.extent[1] - origin,
        "generated": run.client_usage.output,
        "slots": run.max_rows,  # The page says "slot" for a row: one request's place in the batch.
        "cacheSize": run.kv_cache_tokens,
        "requests": pack_table(np.array([request_row(run, request, origin) for request in requests], REQUEST_DTYPE)),
        "texts": {name: [getattr(request, name) for request in requests] for name in string_columns},
        "bars": pack_table(np.array(layout.bars, BAR_DTYPE)),
        "waits": pack_table(np.array(layout.waits, WAIT_DTYPE)),
        "lanes": {name: [pack(np.array(lane, "<u4")) for lane in lanes] for name, lanes in layout.bands().items()},
        "queue": {name: pack(column) for name, column in queue.items()},
        "steps": {name: pack(column) for name, column in steps.items()},
    }


def request_row(run: EngineRun, request: TracedRequest, origin: float) -> tuple[float, ...]:
    """The request's values, in the order of the columns of REQUEST_DTYPE."""
    start, end = run.interval_of(request)
    return (
        request.number or math.nan,
        start - origin,
        end - origin,
        math.nan if request.first_token is None else request.first_token - start,
        request.prompt_tokens or math.nan,
        request.cached_tokens or 0,
        math.nan if request.ended is None else request.output_tokens,
        request.client_usage.drafted,
        request.client_usage.accepted,
        request.preemptions,
    )


class TimelineLayout:
    """Turns a run's requests into bars, and bars into lanes. A lane lists the bars on one line of the timeline."""

    def __init__(self, run: EngineRun, origin: float) -> None:
        self.bars: list[Bar] = []
        self.waits: list[tuple[int, int, int, float]] = []  # Rows of the WAIT_DTYPE table.
        self.queued_spans: list[PhaseSpan] = []
        self._run = run
        self._origin = origin
        self._wait_causes = Waits(run)
        self._rows: list[list[int]] = []  # For each batch row that was used, the indices of its bars.
        self._queued: list[int] = []  # `_queued` and `_failures` hold indices of bars too.
        self._failures: list[int] = []

    def add(self, index: int, request: TracedRequest) -> None:
        for span in self._run.spans(request):
            if span.phase in QUEUED:
                self._queued.append(len(self.bars))
                self.queued_spans.append(span)
            elif span.phase in PHASES_IN_BATCH:
                self._rows += [[] for _ in range(span.row + 1 - len(self._rows))]
                self._rows[span.row].append(len(self.bars))
            seconds_by_cause = self._wait_causes.of(request, [span])
            for cause, seconds in seconds_by_cause.items():
                self.waits.append((index, len(self.bars), KIND_INDICES[cause], seconds))
            kind = next(iter(seconds_by_cause)) if span.phase is Phase.WAITING else span.phase
            start = span.start - self._origin
            self.bars.append(Bar(start, span.end - self._origin, KIND_INDICES[span.phase], KIND_INDICES[kind], index))
        if request.reason not in NORMAL_OUTCOMES:
            end = self._run.interval_of(request)[1] - self._origin
            self._failures.append(len(self.bars))
            self.bars.append(Bar(end, end, KIND_INDICES[FAILED], KIND_INDICES[FAILED], index))

    def bands(self) -> dict[str, list[list[int]]]:
        """The lanes of each band. A band is a horizontal section of the timeline."""
        return {
            "failures": [self._by_start(self._failures)] if self._failures else [],
            "queue": self._assign_lanes(self._by_start(self._queued)),
            "slots": [self._by_start(row) for row in self._rows],
        }

    def _by_start(self, indices: list[int]) -> list[int]:
        return sorted(indices, key=lambda index: self.bars[index].start)

    def _assign_lanes(self, indices: list[int]) -> list[list[int]]:
        """Each bar goes in the first lane that is free."""
        lanes: list[list[int]] = []
        free: list[int] = []  # `free` and `taken_until` are heaps of lanes.
        taken_until: list[tuple[float, int]] = []
        for index in indices:
            bar = self.bars[index]
            while taken_until and taken_until[0][0] <= bar.start:
                heapq.heappush(free, heapq.heappop(taken_until)[1])
            if not free:
                free.append(len(lanes))
                lanes.append([])
            lane = heapq.heappop(free)
            lanes[lane].append(index)
            heapq.heappush(taken_until, (bar.end, lane))
        return lanes


def pack_table(table: NDArray[np.void]) -> dict[str, list[str]]:
    return {name: pack(table[name]) for name in table.dtype.names or ()}


def pack(numbers: NDArray[Any]) -> list[str]:
    """The numbers' dtype, and their bytes as base64, from which the page makes a typed array."""
    return [numbers.dtype.name, base64.b64encode(numbers.tobytes()).decode()]
