"""What a run is made of: cases, and the figures that they yield."""

import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct, structs

from tests.gpu_check.card import Card

TIME_LIMIT = 120  # A case has hung if it gives no figure for this many seconds.
MAX_ERROR_LENGTH = 200
FAILED_BASELINE = "The baseline failed"


class Figure(Struct, omit_defaults=True):
    """One line of the report. It replaces any earlier figure of its case that has the same name."""

    name: str
    value: int | float | None = None
    unit: str = ""
    limit_share: float | None = None
    peers: dict[str, float] = {}  # How many times as fast this is as each of them.
    error: str = ""
    remark: str = ""  # What was left out, and why. Unlike an error, it does not fail the case.
    details: str = ""  # A traceback, or a tool's output.
    tiles: dict[str, Any] = {}  # What a sweep adds to the table of tiles.

    @classmethod
    def of_failure(cls, name, error):
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        return cls(name, error=summary[:MAX_ERROR_LENGTH], details="".join(traceback.format_exception(error)))

    def excused(self):
        """The same figure as a baseline's, whose error is only a remark."""
        return structs.replace(self, error="", remark=f"{FAILED_BASELINE}: {self.error}") if self.error else self

    @property
    def is_from_fault(self):
        return bool(self.error) or self.remark.startswith(FAILED_BASELINE)


class Context(NamedTuple):
    """What a case is given."""

    card: Card
    scratch: Path  # A folder that lasts for the whole run.
    time_limit: float
    earlier: dict[tuple[str, str], float]  # The values in the report so far, by the names of case and figure.

    def times_earlier(self, peer, case, figure, speed):
        """The `peers` of a speed that is compared with an earlier case's. It is empty if that case has not run."""
        return {peer: speed / self.earlier[case, figure]} if (case, figure) in self.earlier else {}


class Case(NamedTuple):
    name: str  # Its first word is its part.
    subject: str  # Cases with one subject run the same code, so a fault in one is likely to recur in the others.
    measure: Callable[[Context], Iterable[Figure]]
    time_limit: float = TIME_LIMIT
    is_baseline: bool = False  # Whether it runs only others' code. It then cannot fail, and its process is replaced.

    @property
    def part(self):
        return self.name.split()[0]
