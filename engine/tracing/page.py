"""Traces as one self-contained HTML page. The drawing is in `page.js`; this lays out its data."""

import base64
import heapq
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chairlift.engine.tracing.trace import Phase, Run

IN_A_SLOT = (Phase.PROMPT, Phase.DECODING, Phase.PAUSED)
DRAWN = (*IN_A_SLOT, Phase.WAITING, Phase.PREEMPTED, Phase.RECOVERY)  # In the order of KINDS in page.js.
QUEUE_LANES = 32


def render_page(runs: dict[str, Run]) -> str:
    """One panel for each run, on a common time axis."""
    data = json.dumps([panel(name, run) for name, run in runs.items()]).replace("<", "\\u003c")
    folder = Path(__file__).parent
    before, after = (folder / "page.html").read_text(encoding="utf-8").split("/*SCRIPT*/")
    return f"{before}const PANELS = {data};\n{(folder / 'page.js').read_text(encoding='utf-8')}{after}"


def panel(name: str, run: Run) -> dict[str, Any]:
    origin, steps = run.start, run.steps
    slots: list[list[tuple[float, ...]]] = [[] for _ in range(run.slots)]
    queue: list[list[tuple[float, ...]]] = []
    busy: list[tuple[float, int]] = []  # When each lane of the queue is next free.
    spans = [(span, index) for index, request in enumerate(run.requests.values()) for span in run.spans(request)]
    for span, index in sorted(spans, key=lambda pair: pair[0].start):
        if span.phase not in DRAWN:
            continue
        segment = (span.start - origin, span.end - origin, DRAWN.index(span.phase), index)
        if span.phase in IN_A_SLOT:
            slots += [[] for _ in range(span.row + 1 - len(slots))]
            slots[span.row].append(segment)
        elif busy and busy[0][0] <= span.start:
            queue[busy[0][1]].append(segment)
            heapq.heapreplace(busy, (span.end, busy[0][1]))
        elif len(queue) < QUEUE_LANES:  # A longer queue shows in its curve.
            heapq.heappush(busy, (span.end, len(queue)))
            queue.append([segment])

    requests = run.requests.values()
    return {
        "title": " · ".join(filter(None, [name, run.engine.policy, run.engine.model, run.capacity.device])),
        "seconds": run.last - origin,
        "generated": int(steps["generated"].sum()),
        "cacheSize": run.capacity.blocks * run.capacity.block_size,
        "slots": [pack(lane, "<f8") for lane in slots],
        "queue": [pack(lane, "<f8") for lane in queue],
        "requests": pack([(r.number, r.prompt_tokens, r.cached_tokens or 0, r.output_tokens) for r in requests], "<f8"),
        "ended": pack(steps["ended"] - origin, "<f8"),
        "steps": {key: pack(steps[key], "<f4") for key in ("seconds", "rows", "tokens", "waiting", "held_slots")},
    }


def pack(numbers: ArrayLike, kind: str) -> str:
    return base64.b64encode(np.ascontiguousarray(numbers, kind).tobytes()).decode()
