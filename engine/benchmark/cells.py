"""Token counts and times as people and spreadsheets write them. What could mean two things is refused."""

import re
import warnings
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f])\d{3}(\1\d{3})*")
ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:\d\d)?")  # Read many times faster.
MOST_TOKENS = 10_000_000
SPREADSHEET_DAYS = (36_526, 73_051)  # The years 2000 to 2100.
EPOCH_SCALES = ((1e17, 1e9), (1e14, 1e6), (1e11, 1e3))  # Unix times of these sizes are in ns, µs and ms.


class Cell(NamedTuple):
    line: int
    column: str
    text: str

    def refuse(self, problem: str) -> ValueError:
        return ValueError(f"line {self.line}, column {self.column.strip()!r}: {self.text[:60]!r} {problem}")

    def number(self) -> float:
        return float(self.text.replace(",", "."))


def read_count(cell: Cell) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]000", cell.text):
        raise cell.refuse("could be in thousands or have decimals. Write it without separators.")
    value = 0.0
    if GROUPED.fullmatch(cell.text):
        value = float(re.sub(r"\D", "", cell.text))
    elif NUMBER.fullmatch(cell.text):
        value = cell.number()
    if not (1 <= value <= MOST_TOKENS and value.is_integer()):
        raise cell.refuse(f"is not a whole number of tokens from 1 to {MOST_TOKENS:,}.")
    return int(value)


def read_times(cells: list[Cell]) -> list[float]:
    """Seconds, from any origin."""
    if cells and NUMBER.fullmatch(cells[0].text):
        return read_numeric_times(cells)
    readings, errors = [], []
    for day_first in (False, True):
        try:
            readings.append(as_seconds(cells, [read_date(cell, day_first) for cell in cells]))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    for cell, one, other in zip(cells, readings[0], readings[-1], strict=True):
        if one != other:
            raise cell.refuse("could have its day or its month first. Write dates as 2024-01-31 18:15:46.")
    return readings[0]


def read_numeric_times(cells: list[Cell]) -> list[float]:
    for cell in cells:
        if not NUMBER.fullmatch(cell.text):
            raise cell.refuse("is not a number of seconds, as the first time is.")
    values, column = [cell.number() for cell in cells], cells[0].column.lower()
    if re.search(r"ms\W*$", column):
        return [value / 1e3 for value in values]
    if not re.search(r"(s|sec)\W*$", column) and SPREADSHEET_DAYS[0] < min(values) <= max(values) < SPREADSHEET_DAYS[1]:
        raise cells[0].refuse("could be seconds or a spreadsheet's days. Write dates, or name the column time_s.")
    scale = next((scale for size, scale in EPOCH_SCALES if min(values) >= size), 1.0)
    return [value / scale for value in values]


def read_date(cell: Cell, day_first: bool = False) -> datetime:
    """dateutil swaps a day and a month that do not fit, so the order that it took is checked."""
    numeric = re.match(r"(\d{1,2})[./-](\d{1,2})[./-]\d", cell.text)
    try:
        with warnings.catch_warnings(action="error"):  # It only warns of a time zone that it does not know.
            if ISO.fullmatch(cell.text):
                return datetime.fromisoformat(cell.text)
            date = parser.parse(cell.text, default=datetime(2000, 1, 1), dayfirst=day_first and bool(numeric))
    except (ValueError, OverflowError, Warning):
        raise cell.refuse("is not a date and time, such as 2024-01-31 18:15:46.") from None
    if not re.search(r"\d:\d\d:\d\d", cell.text):
        raise cell.refuse("has no hours, minutes and seconds, so arrivals cannot be told apart.")
    if numeric and date.day != int(numeric[1 if day_first else 2]):
        raise cell.refuse("does not have its day and month in the order of the other dates.")
    return date


def as_seconds(cells: list[Cell], dates: list[datetime]) -> list[float]:
    for cell, date in zip(cells, dates, strict=True):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise cell.refuse("and the first time must both have a time zone, or both have none.")
    dates = [date if date.tzinfo else date.replace(tzinfo=UTC) for date in dates]
    return [(date - dates[0]).total_seconds() for date in dates]
