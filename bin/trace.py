"""`chairlift trace`"""

from pathlib import Path
from typing import Annotated

import typer

from chairlift.bin.flags import Json
from chairlift.bin.terminal import open_output, print_figures, print_json, print_table
from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.perfetto import write_chrome_trace
from chairlift.engine.tracing.run import Run
from chairlift.engine.tracing.summary import Figures, explain_request, ratio, summarise
from chairlift.engine.tracing.trace import Trace


def trace(
    logs: Annotated[list[Path], typer.Argument(help="An engine's log, or several to compare.", show_default=False)],
    request: Annotated[str | None, typer.Option(help="Where this request's time went: NUMBER or RUN:NUMBER.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the timeline to this page.")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None,
    json: Json = False,
) -> None:
    """Explain an engine's log: a summary, one request, or a timeline."""
    traces = read_traces(logs)
    if html:
        page = render_page(runs_to_draw(traces))
        with open_output(html, inputs=logs) as file:
            file.write(page.encode())
    if perfetto:
        runs = runs_to_draw(traces)
        with open_output(perfetto, inputs=logs) as file:
            write_chrome_trace(runs, file)

    if request:
        figures = [explain_request(*each.find(request)) for each in traces.values()]
    else:
        figures = [summarise(each) for each in traces.values()]

    if json:
        print_json(figures[0] if len(figures) == 1 else figures)
    elif request:
        for explained in figures:
            print_request(explained)
    else:
        print_figures(figures, titles=list(traces) if len(traces) > 1 else None)


def read_traces(logs: list[Path]) -> dict[str, Trace]:
    """By the file's name, or by its whole path if two have the same name."""
    names = [log.name for log in logs]
    if len(set(names)) < len(names):
        names = [str(log) for log in logs]
    return {name: Trace.read(log) for name, log in zip(names, logs, strict=True)}


def runs_to_draw(traces: dict[str, Trace]) -> dict[str, Run]:
    runs = {}
    for name, each in traces.items():
        for position, run in enumerate(each.runs, 1):
            title = f"{name}, run {position}" if len(each.runs) > 1 else name
            runs[title] = run
    if not runs:
        raise ChairliftError("The log has no requests yet, so there is nothing to draw.")
    return runs


def print_request(explained: Figures) -> None:
    figures = dict(explained)
    phases_ms = figures.pop("phases_ms")
    print_figures([figures])
    print()
    rows = [[phase, f"{ms:,.1f}", f"{ratio(ms, figures['total_ms']):.1%}"] for phase, ms in phases_ms.items()]
    print_table(["phase", "ms", "share"], rows)
