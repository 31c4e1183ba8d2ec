"""Output for people: tables, and text that cannot control the terminal."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from chairlift.engine.errors import ChairliftError
from chairlift.engine.protocol import Delta

CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return CONTROLS.sub(lambda match: "" if match[0] == "\r" else f"\\x{ord(match[0]):02x}", text)


def print_stream(deltas: Iterable[Delta]) -> str:
    """Print an answer as it comes, and return it. A pipe or a file gets it unchanged, and no thinking."""
    whole = ""
    for delta in deltas:
        whole += delta.text
        print(printable(delta.reasoning), end="", file=sys.stderr, flush=True)
        print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
    print()
    return whole


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def show(name: str, value: Any) -> str:
    """A figure, formatted by the end of its name."""
    if value is None:
        return "-"
    if isinstance(value, dict):
        return ", ".join(f"{key} {show(name, each)}" for key, each in value.items())
    if name.endswith("_share"):
        return f"{value:.1%}"
    if isinstance(value, float):
        return f"{value:,.{2 if value < 10 else 1 if value < 1000 else 0}f}"
    return f"{value:,}" if type(value) is int else printable(str(value))


def label(name: str) -> str:
    return name.replace("_per_s", "/s").replace("_ms", " (ms)").replace("_", " ")


def print_table(header: list[str] | None, rows: Iterable[Iterable[str]], justify: Any = "right") -> None:
    cells = [[Text(cell) for cell in row] for row in rows]
    titles = header or [""] * len(cells[0])
    columns = [Column(Text(title), justify=justify if i else "left", overflow="fold") for i, title in enumerate(titles)]
    table = Table(*columns, box=None, pad_edge=False, show_header=bool(header))
    for row in cells:
        table.add_row(*row)
    Console(width=None if sys.stdout.isatty() else 200).print(table)


def print_figures(columns: list[dict[str, Any]], header: list[str] | None = None) -> None:
    """One row for each figure, and one column for each set of them."""
    names = dict.fromkeys(name for column in columns for name in column)
    rows = [[label(name), *(show(name, column.get(name)) for column in columns)] for name in names]
    print_table(header and ["", *header], rows, "left")


def create(path: Path, inputs: Iterable[Path] = ()) -> IO[bytes]:
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise ChairliftError(f"{path} is an input of this command, and would be overwritten.")
    try:
        return path.open("wb")
    except OSError as error:
        raise ChairliftError(f"Cannot write {path}: {error.strerror}.") from None
