"""Reads traffic, as arrival times and token counts, from an engine's log or from a CSV or JSON Lines file."""

import csv
import itertools
from pathlib import Path
from typing import NamedTuple

from chairlift.engine.benchmark.cells import read_count, read_times
from chairlift.engine.benchmark.tables import read_records
from chairlift.engine.errors import ChairliftError
from chairlift.engine.tracing.events import parse_events
from chairlift.engine.tracing.trace import Trace
from chairlift.engine.weights.text_files import read_text

LINES_SEARCHED_FOR_EVENT = 20


class Arrival(NamedTuple):
    time: float  # Seconds after the first arrival.
    prompt_tokens: int
    output_tokens: int
    tenant: int = 0  # The number of the client or user, for fair scheduling.
    priority: int = 0


def is_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return any(parse_events(itertools.islice(file, LINES_SEARCHED_FOR_EVENT)))
    except OSError as error:
        raise ChairliftError(f"Cannot read {path}: {error.strerror}.") from None


def read_traffic(path: Path) -> list[Arrival]:
    """The file's requests in order of arrival, with the first at time zero."""
    arrivals = arrivals_in_log(path) if is_log(path) else arrivals_in_table(path)
    if not arrivals:
        raise ChairliftError(f"{path} holds no requests.")
    arrivals.sort(key=lambda arrival: arrival.time)
    origin = arrivals[0].time
    return [arrival._replace(time=round(arrival.time - origin, 6)) for arrival in arrivals]


def at_rate(arrivals: list[Arrival], rate: float) -> list[Arrival]:
    """The same pattern, sped up or slowed to a mean of this many requests a second."""
    own_rate = mean_rate(arrivals)
    if not own_rate:
        raise ChairliftError("This traffic all arrives at once, so it has no rate to change.")
    return [arrival._replace(time=arrival.time * own_rate / rate) for arrival in arrivals]


def mean_rate(arrivals: list[Arrival]) -> float:
    """Requests a second, or zero if they all arrive at once."""
    seconds = arrivals[-1].time
    return (len(arrivals) - 1) / seconds if seconds else 0.0


def arrivals_in_log(path: Path) -> list[Arrival]:
    """A log has no token ids, so a replay cannot hit the prefix cache. We subtract the cached tokens to compensate."""
    return [
        Arrival(
            time=request.received,
            prompt_tokens=request.prompt_tokens - (request.cached_tokens or 0),
            output_tokens=request.output_tokens,
            tenant=request.tenant,
            priority=request.priority,
        )
        for _, request in Trace.read(path).requests
        if request.received is not None and request.prompt_tokens and request.output_tokens
    ]


def arrivals_in_table(path: Path) -> list[Arrival]:
    text = read_text(path)
    try:
        records = read_records(text)
        times = read_times([record.timestamp for record in records])
        return [
            Arrival(time, read_count(record.prompt_tokens), read_count(record.output_tokens))
            for time, record in zip(times, records, strict=True)
        ]
    except (ValueError, csv.Error) as error:
        raise ChairliftError(f"{path}: {error}") from None
