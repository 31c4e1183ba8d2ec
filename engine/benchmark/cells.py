"""Reads a traffic file's cells: token counts and times, as people and spreadsheets write them. Refuses ambiguity."""

import re
import warnings
from datetime import UTC, datetime
from typing import NamedTuple

from dateutil import parser

NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")  # A point or a comma may be the decimal mark.
IN_GROUPS_OF_THREE = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f])\d{3}(\1\d{3})*")  # As in 1,313 or 1.313.
THOUSANDS_OR_DECIMALS = re.compile(r"[1-9]\d{0,2}[.,]000")  # 1.000 could mean 1 or 1000, and both are valid counts.
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:\d\d)?")
DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-]\d")  # The day or the month may come first.
TIME_WITH_SECONDS = re.compile(r"\d:\d\d:\d\d")
MILLISECONDS_COLUMN = re.compile(r"ms\W*$")
SECONDS_COLUMN = re.compile(r"(s|sec)\W*$")

MAX_TOKENS = 10_000_000
MIN_UNIX_SECONDS = 1e8  # A date in 1973. A time's unit is the smallest in which it would be later than this.

# A spreadsheet keeps a date as a number of days. These two numbers are the first days of 2000 and 2100.
FIRST_SPREADSHEET_DAY = 36_526
LAST_SPREADSHEET_DAY = 73_051


class Cell(NamedTuple):
    line: int
    column: str
    text: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"line {self.line}, column {self.column.strip()!r}: {self.text[:60]!r} {problem}")

    def number(self) -> float:
        return float(self.text.replace(",", "."))


def read_count(cell: Cell) -> int:
    if THOUSANDS_OR_DECIMALS.fullmatch(cell.text):
        raise cell.error("could have a thousands separator or a decimal mark. Write it without separators.")
    value = 0.0
    if IN_GROUPS_OF_THREE.fullmatch(cell.text):
        value = float(re.sub(r"\D", "", cell.text))
    elif NUMBER.fullmatch(cell.text):
        value = cell.number()
    if not (1 <= value <= MAX_TOKENS and value.is_integer()):
        raise cell.error(f"is not a whole number of tokens from 1 to {MAX_TOKENS:,}.")
    return int(value)


def read_times(cells: list[Cell]) -> list[float]:
    """A column of times as seconds, from any origin. The first cell decides whether they are numbers or dates."""
    if cells and NUMBER.fullmatch(cells[0].text):
        return read_numeric_times(cells)
    return read_dates(cells)


def read_numeric_times(cells: list[Cell]) -> list[float]:
    for cell in cells:
        if not NUMBER.fullmatch(cell.text):
            raise cell.error("is not a number, but the column's first timestamp is.")
    values = [cell.number() for cell in cells]
    column = cells[0].column.lower()
    if MILLISECONDS_COLUMN.search(column):
        return [value / 1e3 for value in values]
    could_be_days = min(values) > FIRST_SPREADSHEET_DAY and max(values) < LAST_SPREADSHEET_DAY
    if could_be_days and not SECONDS_COLUMN.search(column):
        raise cells[0].error("could be seconds or a spreadsheet's days. Write dates, or name the column time_s.")
    earliest = min(values)
    units_per_second = next((units for units in (1e9, 1e6, 1e3) if earliest >= MIN_UNIX_SECONDS * units), 1.0)
    return [value / units_per_second for value in values]


def read_dates(cells: list[Cell]) -> list[float]:
    """The column is read with the month first and with the day first. If both ways work, they must agree."""
    interpretations = []
    errors = []
    for day_first in (False, True):
        try:
            dates = [read_date(cell, day_first) for cell in cells]
            interpretations.append(seconds_since_first(cells, dates))
        except ValueError as error:
            errors.append(error)
    if not interpretations:
        raise errors[0]
    for cell, month_first_time, day_first_time in zip(cells, interpretations[0], interpretations[-1], strict=True):
        if month_first_time != day_first_time:
            raise cell.error("could have its day or its month first. Write dates as 2024-01-31 18:15:46.")
    return interpretations[0]


def read_date(cell: Cell, day_first: bool) -> datetime:
    day_and_month = DAY_AND_MONTH.match(cell.text)
    try:
        if ISO_DATE.fullmatch(cell.text):
            return datetime.fromisoformat(cell.text)  # Many times faster than dateutil.
        with warnings.catch_warnings(action="error"):  # dateutil only warns of a time zone that it does not know.
            date = parser.parse(cell.text, default=datetime(2000, 1, 1), dayfirst=day_first and bool(day_and_month))
    except (ValueError, OverflowError, Warning):
        raise cell.error("is not a date and time, such as 2024-01-31 18:15:46.") from None
    if not TIME_WITH_SECONDS.search(cell.text):
        raise cell.error("has no hours, minutes and seconds, so arrivals cannot be told apart.")
    if day_and_month:  # dateutil silently swaps day and month if the requested order gives no valid date.
        first, second = map(int, day_and_month.groups())
        if date.day != (first if day_first else second):
            raise cell.error("does not have its day and month in the order of the other dates.")
    return date


def seconds_since_first(cells: list[Cell], dates: list[datetime]) -> list[float]:
    for cell, date in zip(cells, dates, strict=True):
        if (date.tzinfo is None) != (dates[0].tzinfo is None):
            raise cell.error("and the column's first timestamp must both have a time zone, or both have none.")
    zoned = [date if date.tzinfo else date.replace(tzinfo=UTC) for date in dates]
    return [(date - zoned[0]).total_seconds() for date in zoned]
