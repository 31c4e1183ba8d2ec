"""Writes Chrome's trace format. Perfetto then shows each engine run as a process, and each batch row as a thread."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec

from chairlift.engine.tracing.phases import PHASES_IN_BATCH, PhaseSpan, TracedRequest
from chairlift.engine.tracing.run import STEP_FIELDS, EngineRun
from chairlift.engine.tracing.trace import ShownRun
from chairlift.engine.tracing.waits import queue_lengths

Event = dict[str, Any]

STEPS_THREAD = 0
FIRST_ROW_THREAD = 1  # A row is the place that one running request has in the batch.

# The format's kinds of event.
METADATA = "M"
SLICE = "X"
COUNTER = "C"
ASYNC_BEGIN = "b"
ASYNC_END = "e"


@dataclass(frozen=True)
class PerfettoProcess:
    pid: int  # Each run (one engine, from its start to its stop) is one process.
    origin: float  # The Unix time that is shown as zero.

    def microseconds(self, time: float) -> int:
        return round(1e6 * (time - self.origin))

    def event(self, kind: str, name: str, time: float, thread: int = STEPS_THREAD, **fields: Any) -> Event:
        return {"ph": kind, "name": name, "ts": self.microseconds(time), "pid": self.pid, "tid": thread, **fields}

    def slice(self, name: str, start: float, end: float, thread: int, args: dict[str, Any]) -> Event:
        duration = max(0, self.microseconds(end) - self.microseconds(start))
        return self.event(SLICE, name, start, thread, args=args, dur=duration)


def write_chrome_trace(runs: list[ShownRun], file: IO[bytes]) -> None:
    """Writes event by event, because a long log has millions of events."""
    file.write(b'{"traceEvents": [\n')
    separator = b""
    for pid, shown in enumerate(runs, 1):
        for event in chrome_events(shown, pid):
            file.write(separator + msgspec.json.encode(event))
            separator = b",\n"
    file.write(b"\n]}\n")


def chrome_events(shown: ShownRun, pid: int) -> Iterator[Event]:
    run = shown.run
    process = PerfettoProcess(pid, shown.origin)
    yield process.event(METADATA, "process_name", process.origin, args={"name": shown.title})
    yield process.event(METADATA, "thread_name", process.origin, STEPS_THREAD, args={"name": "steps"})
    for row in range(run.max_rows):
        yield process.event(
            METADATA, "thread_name", process.origin, FIRST_ROW_THREAD + row, args={"name": f"slot {row}"}
        )
    yield from step_events(process, run)
    spans = run.spans_by_start()
    yield from request_events(process, spans)
    for time, length in zip(*queue_lengths([span for span, _ in spans]), strict=True):
        yield process.event(COUNTER, "queue", float(time), args={"waiting": int(length)})


def step_events(process: PerfettoProcess, run: EngineRun) -> Iterator[Event]:
    for record in run.steps:
        step = dict(zip(STEP_FIELDS, record.item(), strict=True))
        start = step["began"]
        step_sizes = {key: step[key] for key in ("rows", "tokens", "context")}
        has_prompt_chunk = step["tokens"] > step["decodes"] + step["drafted"]
        # "tower" is the vision encoder, and a "hybrid" step computes prompt tokens, with or without decodes.
        name = "tower" if step["tower_seconds"] else "hybrid" if has_prompt_chunk else "decode"
        yield process.slice(name, start, step["ended"], STEPS_THREAD, step_sizes)
        yield process.event(COUNTER, "cache", start, args={"held": step["held_slots"], "cached": step["cached_slots"]})


def request_events(process: PerfettoProcess, spans: list[tuple[PhaseSpan, TracedRequest]]) -> Iterator[Event]:
    """A phase that occupies a batch row is a slice of that row's thread. Other phases go on the request's own track."""
    row_free_from: dict[int, float] = {}
    for span, request in spans:
        name = span.phase.name.lower()
        args = {"request": request.number}
        if span.phase in PHASES_IN_BATCH:
            start = max(span.start, row_free_from.get(span.row, process.origin))
            row_free_from[span.row] = span.end
            yield process.slice(name, start, span.end, FIRST_ROW_THREAD + span.row, args)
        else:
            track = {"local": request.number}
            yield process.event(ASYNC_BEGIN, name, span.start, cat="request", id2=track, args=args)
            yield process.event(ASYNC_END, name, span.end, cat="request", id2=track, args=args)
