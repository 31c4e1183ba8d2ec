"""Reads traffic, as arrival times and token counts, from one of our logs or from a CSV or JSON Lines file."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from chairlift.engine.benchmark.cells import Cell, read_count, read_times
from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.events import parse_events
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.weights.checkpoint import read_text

# Names are compared without case, spaces or punctuation.
COLUMNS = {
    "timestamp": r"(timestamp|time|ts|datetime|arrival|arrivaltime|arrived|arrivedat)(s|sec|seconds|ms|utc)?",
    "prompt_tokens": r"(num)?(prompt|input|context|request|prefill)(tokens|length|len)",
    "output_tokens": r"(num)?(output|generated|completion|response|decode)(tokens|length|len)",
}
HEADER_WITHIN = 20  # lines


class Arrival(NamedTuple):
    time: float  # Seconds after the first.
    prompt_tokens: int
    output_tokens: int
    tenant: int = 0
    priority: int = 0


def is_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return any(parse_events(itertools.islice(file, HEADER_WITHIN)))
    except OSError as error:
        raise ChairliftError(f"Cannot read {path}: {error.strerror}.") from None


def read_traffic(path: Path) -> list[Arrival]:
    """In order of arrival, from time zero."""
    arrivals = logged_arrivals(Trace.read(path)) if is_log(path) else tabled_arrivals(path, read_text(path))
    if not arrivals:
        raise ChairliftError(f"{path} holds no requests.")
    arrivals.sort(key=lambda arrival: arrival.time)
    return [arrival._replace(time=round(arrival.time - arrivals[0].time, 6)) for arrival in arrivals]


def at_rate(arrivals: list[Arrival], rate: float) -> list[Arrival]:
    """The same pattern, sped up or slowed to a mean of this many requests a second."""
    if not arrivals[-1].time:
        raise ChairliftError("This traffic all arrives at once, so it has no rate to change.")
    return [arrival._replace(time=arrival.time * mean_rate(arrivals) / rate) for arrival in arrivals]


def mean_rate(arrivals: list[Arrival]) -> float:
    return (len(arrivals) - 1) / arrivals[-1].time if arrivals[-1].time else 0.0


def logged_arrivals(trace: Trace) -> list[Arrival]:
    """A log has no tokens, so what was found in the prefix cache is taken off the prompt."""
    return [
        Arrival(r.received, r.prompt_tokens - (r.cached_tokens or 0), r.output_tokens, r.tenant, r.priority)
        for run in trace.runs
        for r in run.requests.values()
        if r.received is not None and r.prompt_tokens and r.output_tokens
    ]


def tabled_arrivals(path: Path, text: str) -> list[Arrival]:
    try:
        rows = list(json_rows(text) if re.match(r"\s*\[?\s*\{", text) else csv_rows(text))
        times = read_times([row[0] for row in rows])
        return [Arrival(time, read_count(row[1]), read_count(row[2])) for time, row in zip(times, rows, strict=True)]
    except (ValueError, csv.Error) as error:
        raise ChairliftError(f"{path}: {error}") from None


def candidates(names: list[str]) -> dict[str, list[int]]:
    plain = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    return {key: [i for i, name in enumerate(plain) if re.fullmatch(form, name)] for key, form in COLUMNS.items()}


def find_columns(names: list[str], line: int) -> list[int]:
    found = []
    for column, matches in candidates(names).items():
        if len(matches) != 1:
            problem = (
                f"both {names[matches[0]]!r} and {names[matches[1]]!r} could be" if matches else "nothing is named"
            )
            raise ValueError(f"line {line}: {problem} {column}. The columns needed are {', '.join(COLUMNS)}.")
        found += matches
    return found


def json_rows(text: str) -> Iterator[list[Cell]]:
    for line, source in enumerate(text.split("\n"), 1):
        if source.strip():
            try:
                names, values = zip(*json.loads(source, parse_float=str).items(), strict=True)
            except (ValueError, AttributeError, RecursionError):
                raise ValueError(
                    f"line {line} is not a JSON object with fields. Each request takes one line."
                ) from None
            yield [Cell(line, names[index], str(values[index]).strip()) for index in find_columns(list(names), line)]


def csv_rows(text: str) -> Iterator[list[Cell]]:
    lines = text.split("\n")
    start, delimiter, header = find_header(lines)
    columns = find_columns(header, start)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cell.strip() for cell in row) and row != header and not is_comment(row, columns):
            line = start + reader.line_num
            if len(row) <= max(columns) or any(cell.strip() for cell in row[len(header) :]):
                raise ValueError(f"line {line} has {len(row)} fields, and the header has {len(header)}.")
            yield [Cell(line, header[index], row[index].strip()) for index in columns]


def is_comment(row: list[str], columns: list[int]) -> bool:
    """A spreadsheet's errors, such as #DIV/0!, start with the same mark, and so can an id."""
    return row[0].startswith("# ") or (row[0].startswith("#") and len(row) <= max(columns))


def find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The line and the delimiter that give the most known names. Titles may stand above it."""
    headers = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(lines[:HEADER_WITHIN], 1)
        for delimiter in ",;\t|"
    ]
    return max(headers, key=lambda header: sum(map(bool, candidates(header[2]).values())))
