"""`chairlift trace`"""

from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from chairlift.bin.flags import Json
from chairlift.bin.terminal import create, print_figures, print_json, print_table
from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.perfetto import chrome_events
from chairlift.engine.tracing.summary import explain_request, summarise
from chairlift.engine.tracing.trace import Run, Trace


def trace(
    logs: Annotated[list[Path], typer.Argument(help="An engine's log, or several to compare.", show_default=False)],
    request: Annotated[str | None, typer.Option(help="Where this request's time went: NUMBER or RUN:NUMBER.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the timeline to this page.")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None,
    json: Json = False,
) -> None:
    """Explain an engine's log: a summary, one request, or a timeline."""
    distinct = len({log.name for log in logs}) == len(logs)
    traces = {log.name if distinct else str(log): Trace.read(log) for log in logs}
    if html or perfetto:
        runs = {
            f"{name}, run {index}" if len(each.runs) > 1 else name: run
            for name, each in traces.items()
            for index, run in enumerate(each.runs, 1)
        }
        if not runs:
            raise ChairliftError("The log has no requests yet, so there is nothing to draw.")
        if html:
            with create(html, logs) as file:
                file.write(render_page(runs).encode())
        if perfetto:
            with create(perfetto, logs) as file:
                write_chrome_trace(runs, file)

    figures = [explain_request(*each.find(request)) if request else summarise(each) for each in traces.values()]
    if json:
        print_json(figures[0] if len(figures) == 1 else figures)
    elif request:
        for explained in figures:
            phases, total = explained.pop("phases_ms"), explained["total_ms"] or 1
            print_figures([explained])
            print()
            print_table(["phase", "ms", "share"], ([k, f"{ms:,.1f}", f"{ms / total:.1%}"] for k, ms in phases.items()))
    else:
        print_figures(figures, list(traces) if len(traces) > 1 else None)


def write_chrome_trace(runs: dict[str, Run], file: IO[bytes]) -> None:
    events = (event for pid, (name, run) in enumerate(runs.items(), 1) for event in chrome_events(name, run, pid))
    file.write(b'{"traceEvents": [\n')
    file.writelines(b",\n" * bool(index) + msgspec.json.encode(event) for index, event in enumerate(events))
    file.write(b"\n]}\n")
