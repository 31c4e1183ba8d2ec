"""The report of a run: a JSON file that is rewritten after every figure, and a listing for people."""

import importlib.metadata
import platform
from collections import Counter
from typing import Literal

import msgspec
import torch
from msgspec import Struct

from chairlift.bin.terminal import printable, show
from chairlift.kernels.gpu.tile_table import load_table, read_entry, save_table, table_path
from tests.gpu_check.card import card_name, current_chip
from tests.gpu_check.cases import Figure

Status = Literal[
    "passed",
    "failed",
    "unavailable",  # A tool is missing, or a baseline failed, so there is no figure.
    "skipped",  # Other cases with its subject kept failing in one way.
    "unfinished",  # The run ended in its middle.
    "not run",
]


class Outcome(Struct):
    """Of one case."""

    status: Status = "not run"
    seconds: float = 0.0
    figures: dict[str, Figure] = {}

    @property
    def first_error(self):
        return next((figure.error for figure in self.figures.values() if figure.error), "")

    def finish(self):
        if self.first_error:
            self.status = "failed"
        else:
            self.status = "passed" if any(each.value is not None for each in self.figures.values()) else "unavailable"


class Report(Struct):
    machine: dict[str, str]
    cases: dict[str, Outcome] = {}

    @classmethod
    def read(cls, path):
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def save(self, path):
        """By a rename, so that a run that is killed leaves a whole file. A sweep's table is saved beside it."""
        unfinished = path.with_name(f"{path.name}.unfinished")
        unfinished.write_bytes(msgspec.json.format(msgspec.json.encode(self), indent=1))
        unfinished.replace(path)
        if self.tiles():
            present = table_path(current_chip())
            save_table({**load_table(present), **self.tiles()}, path.with_name(present.name))

    def figures(self):
        return [(case, figure) for case, outcome in self.cases.items() for figure in outcome.figures.values()]

    def values(self):
        return {(case, figure.name): figure.value for case, figure in self.figures() if figure.value}

    def tiles(self):
        return {key: read_entry(key, entry) for _, figure in self.figures() for key, entry in figure.tiles.items()}

    def print(self):
        """The failed cases come last, since often only the end of a long output is seen."""
        print("\n" + ", ".join(f"{name}: {value}" for name, value in self.machine.items()))
        for case, outcome in sorted(self.cases.items(), key=lambda item: bool(item[1].first_error)):
            if outcome.figures:
                print(f"{case}: {outcome.status}")
            for figure in outcome.figures.values():
                print(printable(f"  {figure.name}: {describe_figure(figure)}"))
        counts = Counter(outcome.status for outcome in self.cases.values())
        print("Cases: " + ", ".join(f"{count} {status}" for status, count in counts.items()) + ".")


def describe_machine():
    versions = {name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")}
    return {"card": card_name(), "python": platform.python_version(), "cuda": str(torch.version.cuda), **versions}


def describe_figure(figure):
    parts = [
        figure.value is not None and f"{show('', figure.value)} {figure.unit}".strip(),
        figure.limit_share and f"{figure.limit_share:.0%} of the limit",
        *(f"{times:.2f} times as fast as {peer}" for peer, times in figure.peers.items()),
        figure.error and f"FAILED: {figure.error}",
        figure.remark,
    ]
    return "; ".join(filter(None, parts))
