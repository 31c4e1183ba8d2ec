"""Admission policies: which waiting request goes next."""

from typing import Protocol

from chairlift.engine.scheduling.policies.fair import Fair
from chairlift.engine.scheduling.policies.fcfs import FirstCome, Static
from chairlift.engine.scheduling.sequence import Sequence
from chairlift.engine.settings import PolicyName


class Policy(Protocol):
    def add(self, sequence: Sequence) -> None: ...

    def peek(self, running: int) -> Sequence | None:
        """The sequence to admit next, if any may be admitted. `running` counts the sequences in the batch."""

    def admit(self, sequence: Sequence, now: float) -> None:
        """Remove the sequence that `peek` returned, and count that as its turn."""

    def discard(self, sequence: Sequence) -> None:
        """Remove a waiting sequence. Its status must already be FINISHED."""

    def prefill_due(self, sequence: Sequence, now: float) -> float:
        """When the sequence's prefill would be due if it were admitted now. The prompt due first gets tokens first."""


def make_policy(name: PolicyName, max_num_seqs: int) -> Policy:
    policies: dict[PolicyName, Policy] = {"fair": Fair(), "fcfs": FirstCome(), "static": Static(max_num_seqs)}
    return policies[name]
