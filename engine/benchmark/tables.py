"""Finds the timestamps and token counts of requests in a CSV or JSON Lines file. `cells.py` reads their values."""

import csv
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from chairlift.engine.benchmark.cells import Cell

# The names that each column may have. They are compared without case, spaces or punctuation.
COLUMNS = {
    "timestamp": r"(timestamp|time|ts|datetime|arrival|arrivaltime|arrived|arrivedat)(s|sec|seconds|ms|utc)?",
    "prompt_tokens": r"(num)?(prompt|input|context|request|prefill)(tokens|length|len)",
    "output_tokens": r"(num)?(output|generated|completion|response|decode)(tokens|length|len)",
}
DELIMITERS = ",;\t|"
LINES_SEARCHED_FOR_HEADER = 20
STARTS_LIKE_JSON = re.compile(r"\s*\[?\s*\{")


class Record(NamedTuple):
    timestamp: Cell
    prompt_tokens: Cell
    output_tokens: Cell


class Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]


def read_records(text: str) -> list[Record]:
    """Raises ValueError or csv.Error."""
    lines = text.split("\n")
    return list(json_records(lines) if STARTS_LIKE_JSON.match(text) else csv_records(lines))


def json_records(lines: list[str]) -> Iterator[Record]:
    for line_number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            fields = json.loads(text, parse_float=str)
        except (ValueError, RecursionError):
            fields = None
        if not fields or not isinstance(fields, dict):
            raise ValueError(f"line {line_number} is not a JSON object with fields. Each request takes one line.")
        names = list(fields)
        wanted = [names[index] for index in find_columns(names, line_number)]
        yield Record(*(Cell(line_number, name, str(fields[name]).strip()) for name in wanted))


def csv_records(lines: list[str]) -> Iterator[Record]:
    header = find_header(lines)
    columns = find_columns(header.names, header.line)
    reader = csv.reader(lines[header.line :], delimiter=header.delimiter, skipinitialspace=True)
    for fields in reader:
        has_too_few = len(fields) <= max(columns)
        if is_blank(fields) or fields == header.names or is_comment(fields[0], has_too_few):
            continue
        line = header.line + reader.line_num
        has_too_many = not is_blank(fields[len(header.names) :])
        if has_too_few or has_too_many:
            raise ValueError(f"line {line} has {len(fields)} fields, and the header has {len(header.names)}.")
        yield Record(*(Cell(line, header.names[index], fields[index].strip()) for index in columns))


def is_blank(fields: list[str]) -> bool:
    return not any(field.strip() for field in fields)


def is_comment(first_field: str, too_few_fields: bool) -> bool:
    """A leading `#` alone does not make a comment, because ids and errors such as #DIV/0! can start with it."""
    return first_field.startswith("# ") or (first_field.startswith("#") and too_few_fields)


def find_header(lines: list[str]) -> Header:
    """The line and delimiter that match the most column names. Other text, such as a title, may precede the header."""
    candidates = []
    for line, text in enumerate(lines[:LINES_SEARCHED_FOR_HEADER], 1):
        for delimiter in DELIMITERS:
            names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            candidates.append(Header(line, delimiter, names))
    return max(candidates, key=lambda header: sum(bool(positions_of(column, header.names)) for column in COLUMNS))


def positions_of(column: str, names: list[str]) -> list[int]:
    plain_names = [re.sub(r"[\W_]", "", name.lower()) for name in names]
    return [index for index, name in enumerate(plain_names) if re.fullmatch(COLUMNS[column], name)]


def find_columns(names: list[str], line: int) -> list[int]:
    """The index in `names` of each of COLUMNS. Raises ValueError unless exactly one name matches each column."""
    needed = f"The columns needed are {', '.join(COLUMNS)}."
    found = []
    for column in COLUMNS:
        positions = positions_of(column, names)
        if not positions:
            raise ValueError(f"line {line}: nothing is named {column}. {needed}")
        if len(positions) > 1:
            one, other = (names[position] for position in positions[:2])
            raise ValueError(f"line {line}: both {one!r} and {other!r} could be {column}. {needed}")
        found.append(positions[0])
    return found
