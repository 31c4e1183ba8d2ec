"""A trace in Chrome's trace format, which Perfetto opens: a process for each run, and a thread for each slot."""

from collections.abc import Iterator
from typing import Any

from chairlift.engine.tracing.page import IN_A_SLOT
from chairlift.engine.tracing.trace import STEP, Run

STEPS_THREAD = 0


def chrome_events(name: str, run: Run, pid: int) -> Iterator[dict[str, Any]]:
    origin = run.start

    def event(kind: str, title: str, time: float = origin, tid: int = STEPS_THREAD, **more: Any) -> dict[str, Any]:
        return {"ph": kind, "name": title, "ts": round(1e6 * (time - origin)), "pid": pid, "tid": tid, **more}

    def interval(title: str, start: float, end: float, tid: int, args: dict[str, Any]) -> dict[str, Any]:
        made = event("X", title, start, tid, args=args)
        return made | {"dur": max(0, round(1e6 * (end - origin)) - made["ts"])}

    yield event("M", "process_name", args={"name": name})
    for tid, title in enumerate(["steps", *(f"slot {row}" for row in range(run.slots))]):
        yield event("M", "thread_name", tid=tid, args={"name": title})

    last_end = origin
    for values in run.steps:
        step = dict(zip(STEP.names or (), values.item(), strict=True))
        start, last_end = max(last_end, step["ended"] - step["seconds"]), step["ended"]
        sizes = {key: step[key] for key in ("rows", "tokens", "context")}
        yield interval("hybrid" if step["pairs"] else "decode", start, last_end, STEPS_THREAD, sizes)
        yield event("C", "queue", start, args={"waiting": step["waiting"]})
        yield event("C", "cache", start, args={"held": step["held_slots"], "cached": step["cached_slots"]})

    free_from: dict[int, float] = {}  # Slices of one thread may not overlap.
    spans = [(span, request.number) for request in run.requests.values() for span in run.spans(request)]
    for span, number in sorted(spans, key=lambda pair: pair[0].start):
        title = span.phase.name.lower()
        if span.phase in IN_A_SLOT:
            start, free_from[span.row] = max(span.start, free_from.get(span.row, origin)), span.end
            yield interval(title, start, span.end, 1 + span.row, {"request": number})
        else:
            for kind, time in (("b", span.start), ("e", span.end)):
                yield event(kind, title, time, cat="request", id2={"local": number}, args={"request": number})
