from typing import NamedTuple


class Figure(NamedTuple):
    """One line of the report."""

    case: str = ""
    value: float | None = None
    unit: str | None = None
    limit_share: float | None = None
    times_peer: float | None = None  # Above 1, we are faster.
    peer: str | None = None
    error: str | None = None
