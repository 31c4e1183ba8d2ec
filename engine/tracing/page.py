"""Traces as one self-contained HTML page. This lays out the data, and `page.js` draws it."""

import base64
import heapq
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from chairlift.engine.tracing.phases import HOLDS_A_ROW, Phase
from chairlift.engine.tracing.run import Run

# In the order of KINDS in page.js.
DRAWN_PHASES = (Phase.PROMPT, Phase.DECODING, Phase.PAUSED, Phase.WAITING, Phase.PREEMPTED, Phase.RECOVERY)
DRAWN_STEP_FIELDS = ("seconds", "rows", "tokens", "waiting", "held_slots")
MOST_QUEUE_LANES = 32  # A longer queue shows only in the curve of its length.
FLOAT32 = "<f4"
FLOAT64 = "<f8"


class Segment(NamedTuple):
    """One bar of the timeline. page.js reads these fields in this order."""

    start: float
    end: float
    kind: int  # An index into DRAWN_PHASES.
    request: int  # An index into the panel's requests.


Lane = list[Segment]


class LaneUse(NamedTuple):
    until: float
    lane: int


def render_page(runs: dict[str, Run]) -> str:
    """One panel for each run, on a common time axis."""
    panels = json.dumps([panel(name, run) for name, run in runs.items()])
    panels = panels.replace("<", "\\u003c")  # A name must not be able to close the script.
    folder = Path(__file__).parent
    before, after = (folder / "page.html").read_text(encoding="utf-8").split("/*SCRIPT*/")
    script = (folder / "page.js").read_text(encoding="utf-8")
    return f"{before}const PANELS = {panels};\n{script}{after}"


def panel(name: str, run: Run) -> dict[str, Any]:
    origin = run.start
    steps = run.steps
    row_lanes, waits = lay_out_rows(run, origin)
    titles = [name, run.engine.policy, run.engine.model, run.capacity.device]
    requests = [
        (request.number, request.prompt_tokens, request.cached_tokens or 0, request.output_tokens)
        for request in run.requests.values()
    ]
    return {
        "title": " · ".join(title for title in titles if title),
        "seconds": run.end - origin,
        "generated": int(steps["generated"].sum()),
        "cacheSize": run.kv_cache_tokens,
        "rowLanes": [pack(lane, FLOAT64) for lane in row_lanes],
        "queueLanes": [pack(lane, FLOAT64) for lane in lay_out_queue(waits)],
        "requests": pack(requests, FLOAT64),
        "stepEnds": pack(steps["ended"] - origin, FLOAT64),
        "steps": {field: pack(steps[field], FLOAT32) for field in DRAWN_STEP_FIELDS},
    }


def lay_out_rows(run: Run, origin: float) -> tuple[list[Lane], list[Segment]]:
    """A lane for each row of the batch, and the segments that hold no row. All are in the order of their starts."""
    index_of = {number: index for index, number in enumerate(run.requests)}
    lanes: list[Lane] = [[] for _ in range(run.max_rows)]
    waits = []
    for span, request in run.spans_by_start():
        if span.phase not in DRAWN_PHASES:
            continue
        segment = Segment(
            start=span.start - origin,
            end=span.end - origin,
            kind=DRAWN_PHASES.index(span.phase),
            request=index_of[request.number],
        )
        if span.phase in HOLDS_A_ROW:
            while len(lanes) <= span.row:  # A log that has lost its start does not say how many rows there are.
                lanes.append([])
            lanes[span.row].append(segment)
        else:
            waits.append(segment)
    return lanes, waits


def lay_out_queue(waits: list[Segment]) -> list[Lane]:
    """Each wait goes in the lane that has been free the longest, or else in a new one."""
    lanes: list[Lane] = []
    uses: list[LaneUse] = []  # A heap, with the latest use of each lane.
    for wait in waits:
        if uses and uses[0].until <= wait.start:
            lane = heapq.heappop(uses).lane
        elif len(lanes) < MOST_QUEUE_LANES:
            lane = len(lanes)
            lanes.append([])
        else:
            continue
        lanes[lane].append(wait)
        heapq.heappush(uses, LaneUse(wait.end, lane))
    return lanes


def pack(numbers: ArrayLike, dtype: str) -> str:
    """As base64, which page.js turns into a typed array."""
    return base64.b64encode(np.ascontiguousarray(numbers, dtype).tobytes()).decode()
