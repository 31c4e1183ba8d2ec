"""What the model runner asks of a drafter."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from chairlift.engine.messages import Step


class DraftRequest(NamedTuple):
    row: int
    tokens: Sequence[int]  # The whole sequence. It only grows, until a new request takes the row.
    min_acceptance: Sequence[float]  # For each token that may be drafted, the chance above which it is worth checking.


class Draft(NamedTuple):
    tokens: list[int]
    chances: list[float]  # For each token, that it and all those before it are accepted.


class Drafter(Protocol):
    """Guesses the next tokens of sequences. The model checks each guess, so a wrong one only costs time.

    Under tensor parallelism every rank has a drafter, and all of them must guess the same.
    """

    def begin_step(self, step: Step) -> None:
        """Every step comes here first, with the requests that take a row, their blocks and their prompt chunks."""

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        """A draft for each request, which may be empty.

        It can be called more than once in a step, and its drafts may go unused.
        """
