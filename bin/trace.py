"""`chairlift trace`"""

from pathlib import Path
from typing import Annotated

import typer

from chairlift.actors.runtime.logfile import default_folder, default_logs
from chairlift.bin.flags import Json
from chairlift.bin.terminal import label, open_output, print_json, print_statistics, print_table, printable, show
from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.explanations import explain_slowest
from chairlift.engine.tracing.page import render_page
from chairlift.engine.tracing.perfetto import write_chrome_trace
from chairlift.engine.tracing.summary import Statistics, ratio, summarise, summarise_models
from chairlift.engine.tracing.trace import ShownRun, Trace

LOGS_HELP = "An engine's log, or several to compare. Default: the newest log of a server started without --log."
REQUEST_HELP = "Where this request's time went. ID is the response's id, its X-Request-Id, or its number in --slowest."
LISTED_STATISTICS = (
    "model",
    "request_id",
    "key",
    "outcome",
    "prompt_tokens",
    "output_tokens",
    "first_token_ms",
    "total_ms",
)


def trace(
    logs: Annotated[list[Path] | None, typer.Argument(help=LOGS_HELP, show_default=False)] = None,
    request: Annotated[str | None, typer.Option(metavar="ID", help=REQUEST_HELP)] = None,
    slowest: Annotated[int | None, typer.Option(metavar="N", min=1, help="List the slowest requests.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the timeline to this page.")] = None,
    perfetto: Annotated[Path | None, typer.Option(help="Write a Chrome trace to this file.")] = None,
    json: Json = False,
) -> None:
    """Explain an engine's log: a summary, one request, the slowest, or a timeline."""
    paths = logs or default_logs()[:1]
    if not paths:
        raise ChairliftError(f"There is no log in {default_folder()}. Name the file that was given to --log.")
    traces = read_traces(paths)
    notices = [f"{name}: {notice}" for name, each in traces.items() for notice in each.notices()]
    if html:
        page = render_page(runs_to_draw(traces), notices)
        with open_output(html, inputs=paths) as file:
            file.write(page.encode())
    if perfetto:
        runs = runs_to_draw(traces)
        with open_output(perfetto, inputs=paths) as file:
            write_chrome_trace(runs, file)

    if request or slowest:
        explained = explain(traces, request, slowest or 1)
        if json:
            print_json(explained[0] if len(explained) == 1 and not slowest else explained)
        elif slowest:
            print_request_list(explained, traces)
        else:
            for stats in explained:
                print_request(stats)
    elif json:
        summaries = [summary_with_models(each) for each in traces.values()]
        print_json(summaries[0] if len(summaries) == 1 else summaries)
    else:
        print_summaries(traces)
    if not json:
        for line in notices if logs else [*notices, f"The newest log is {paths[0]}"]:
            print(f"\n{printable(line)}")


def read_traces(logs: list[Path]) -> dict[str, Trace]:
    """Each trace by its file's name, or by the whole path if two files have the same name."""
    names = [log.name for log in logs]
    if len(set(names)) < len(names):
        names = [str(log) for log in logs]
    return {name: Trace.read(log) for name, log in zip(names, logs, strict=True)}


def summary_with_models(trace: Trace) -> Statistics:
    models = summarise_models(trace)
    return summarise(trace) | ({"models": models} if models else {})


def print_summaries(traces: dict[str, Trace]) -> None:
    """A column for each log, followed by a column for each model if the log has several."""
    columns: list[tuple[str, Statistics]] = []
    for name, each in traces.items():
        columns += [(name, summarise(each)), *summarise_models(each).items()]
    titles = [printable(title) for title, _ in columns]
    print_statistics([stats for _, stats in columns], titles if len(columns) > 1 else None)


def runs_to_draw(traces: dict[str, Trace]) -> list[ShownRun]:
    runs = [shown for name, each in traces.items() for shown in each.shown_runs(name)]
    if not runs:
        raise ChairliftError("The log has no requests yet, so there is nothing to draw.")
    return runs


def explain(traces: dict[str, Trace], name: str | None, count: int) -> list[Statistics]:
    """From each log, the slowest requests. With `name`, only the requests that have that id."""
    explained = []
    for log, each in traces.items():
        requests = each.find(name) if name else each.requests
        matches = {"matches": len(requests)} if name else {}
        explained += [{"log": log, **stats, **matches} for stats in explain_slowest(each, requests, count)]
    if name and not explained:
        advice = "If another start of the server answered it, name that log. --slowest 10 lists requests."
        raise ChairliftError(f"There is no request {name!r} in {' or '.join(traces)}. {advice}")
    return explained


def print_request(explained: Statistics) -> None:
    stats = {name: value for name, value in explained.items() if value is not None}
    phases_ms = stats.pop("phases_ms")
    waits = stats.pop("waits")
    matches = stats.pop("matches")
    if matches > 1:
        print(f"{matches:,} requests or choices have this id, and this is the slowest. Add --slowest N to list them.\n")
    print_statistics([stats])

    def time_cells(ms: float) -> list[str]:
        return [f"{ms:,.1f}", f"{ratio(ms, stats['total_ms']):.1%}"]

    if phases_ms:
        print()
        print_table(["phase", "ms", "share"], [[phase, *time_cells(ms)] for phase, ms in phases_ms.items()])
    if waits:
        print()
        rows = [[wait["waited_for"], *time_cells(wait["ms"]), wait["advice"]] for wait in waits]
        print_table(["it waited for", "ms", "share", "to change that"], rows, justify="left")


def print_request_list(explained: list[Statistics], traces: dict[str, Trace]) -> None:
    if not explained:
        return  # A notice says that the log has no requests.
    names = ["log", *LISTED_STATISTICS] if len(traces) > 1 else LISTED_STATISTICS
    columns = [name for name in names if any(stats[name] is not None for stats in explained)]
    rows = []
    for stats in explained:
        number = str(stats["request"] or "-")
        has_several_runs = len(traces[stats["log"]].runs) > 1
        longest_waits = [f"{wait['waited_for']}, {wait['ms']:,.0f} ms" for wait in stats["waits"][:1]]
        cells = [show(name, stats[name]) for name in columns]
        rows.append([f"{stats['run']}:{number}" if has_several_runs else number, *cells, *longest_waits])
    print_table(["request", *map(label, columns), "waited most for"], rows, justify="left")
