"""What a sequence may have to wait for before it is admitted. Loading it delays no step."""

from typing import Protocol

from chairlift.engine.scheduling.sequence import Sequence


class Prerequisite(Protocol):
    """Holds back the sequences that lack a grammar or an adapter, so that they do not block the queue behind them.

    `running` lists the sequences that run or are about to. What they use must not be unloaded.
    """

    def hold_back(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Keep a new sequence here if it has to wait. Returns whether it was kept."""

    def release(self, running: list[Sequence]) -> list[Sequence]:
        """Give back one group of held sequences whose wait is over. The list is empty if there is no such group."""

    def check_or_load(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Returns whether a sequence that is next in line has what it needs. If not, starts to load that."""

    def remove(self, sequence: Sequence) -> bool:
        """Forget a sequence that has been admitted or has ended. Returns whether it was being held here."""
