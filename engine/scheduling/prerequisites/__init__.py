"""What a sequence may have to wait for before it is admitted. The work runs beside the steps, and delays none."""

from typing import Protocol

from chairlift.engine.scheduling.sequence import Sequence


class Prerequisite(Protocol):
    """Holds the sequences that lack something, so that they do not block the queue behind them.

    `users` are the sequences that run or are about to. A prerequisite must not take from them what they have.
    """

    def hold(self, sequence: Sequence, users: list[Sequence]) -> bool:
        """Keep a new sequence here if it has to wait. Returns whether it was kept."""

    def release(self, users: list[Sequence]) -> list[Sequence]:
        """Give back one group of held sequences whose wait is over. The list is empty if there is no such group."""

    def demand(self, sequence: Sequence, users: list[Sequence]) -> bool:
        """Returns whether a sequence at the front of the queue has what it needs, and starts the work if it has not."""

    def remove(self, sequence: Sequence) -> bool:
        """Forget a sequence that has been admitted or has ended. Returns whether it was being held here."""
