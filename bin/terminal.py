"""Output for people: tables, and text that cannot control the terminal."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from rich.console import Console, JustifyMethod
from rich.table import Column, Table
from rich.text import Text

from chairlift.engine.errors import ChairliftError
from chairlift.engine.protocol import Delta

# Control characters other than tab and newline, plus Unicode's line separators and bidirectional controls.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
WIDTH_WITHOUT_TERMINAL = 200


def printable(text: str) -> str:
    """Control characters are shown as escapes, so that a model's text or a file's name cannot control the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0]).strip("'"), text.replace("\r", ""))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_stream(deltas: Iterable[Delta]) -> str:
    """Print a streamed answer and return it. It is escaped only on a terminal. Reasoning goes to stderr."""
    answer = ""
    for delta in deltas:
        answer += delta.text
        print(printable(delta.reasoning), end="", file=sys.stderr, flush=True)
        print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print()
    return answer


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show(name: str, value: Any) -> str:
    """Format a statistic. If its name ends in `_share`, it is shown as a percentage."""
    if value is None:
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{printable(key)} {show(name, each)}" for key, each in value.items())
    if name.endswith("_share"):
        return f"{value:.1%}"
    if isinstance(value, float):
        decimals = 2 if value < 10 else 1 if value < 1000 else 0
        return f"{value:,.{decimals}f}"
    if type(value) is int:
        return f"{value:,}"
    return printable(str(value)).replace("\n", "\\n")


def label(name: str) -> str:
    return name.replace("_per_s", "/s").replace("_ms", " (ms)").replace("_", " ")


def print_table(header: list[str] | None, rows: Iterable[Iterable[str]], justify: JustifyMethod = "right") -> None:
    """The first column is always left-justified. `justify` applies to the other columns."""
    cells = [[Text(cell) for cell in row] for row in rows]
    titles = header or [""] * len(cells[0])
    columns = [Column(Text(title), justify=justify, overflow="fold") for title in titles]
    columns[0].justify = "left"
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
    for row in cells:
        table.add_row(*row)
    Console(width=None if sys.stdout.isatty() else WIDTH_WITHOUT_TERMINAL).print(table)


def print_statistics(columns: list[dict[str, Any]], titles: list[str] | None = None) -> None:
    """Prints one row for each statistic, and one column for each dict of statistics."""
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[label(name), *(show(name, column.get(name)) for column in columns)] for name in names]
    header = ["", *titles] if titles else None
    print_table(header, rows, justify="left")


def open_output(path: Path, inputs: Iterable[Path] = ()) -> IO[bytes]:
    """Open a file for writing, unless it is one of the command's inputs."""
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ChairliftError(f"{path} is an input of this command, and would be overwritten.")
    try:
        return path.open("wb")
    except OSError as error:
        raise ChairliftError(f"Cannot write {path}: {error.strerror}.") from None
