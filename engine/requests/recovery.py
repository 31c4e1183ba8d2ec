"""Which requests to submit after a crash, and how one that causes crashes is singled out.

A request that has been through two crashes without a token in between is a suspect. Suspects go back one at a time,
each when the last has made progress, and other requests wait. If there is another crash, the newest suspect runs
first, and alone. Only one that crashes the engine again and again while alone is blamed.
"""

from collections import deque
from dataclasses import dataclass

from chairlift.engine.requests.ledger import Entry

CRASHES_TO_SUSPECT = 2
CRASHES_TO_BLAME = 3


@dataclass(slots=True)
class Record:
    generated: int  # At the last crash.
    crashes: int = 0  # Since its last token,
    alone: int = 0  # and those of them in which nothing else ran.


class Recovery:
    def __init__(self, entries: dict[int, Entry]) -> None:
        self._entries = entries
        self._records: dict[Entry, Record] = {}
        self._held: deque[Entry] = deque()
        self._on_trial: Entry | None = None
        self._paused = True

    def admit(self, entry: Entry) -> bool:
        """Whether a new request may be submitted now. If not, `release` will give it."""
        if hold := bool(self._paused or self._held or self._on_trial):
            self._held.append(entry)
        return not hold

    def crash(self) -> Entry | None:
        """Everything is held until `resume`. Returns the request to blame, if there is one."""
        if self._paused:  # Nothing was running.
            return None
        held, records = set(self._held), {}
        running = [entry for entry in self._entries.values() if entry not in held]
        for entry in self._entries.values():
            record = self._records.get(entry)
            record = records[entry] = (
                record if record and record.generated == entry.generated else Record(entry.generated)
            )
            if entry not in held:
                record.crashes += 1
                record.alone += len(running) == 1
        first = [self._on_trial] if self._on_trial in records else []
        self._held = deque(
            sorted(records, key=lambda entry: (entry not in first, not self._is_suspect(records[entry])))
        )
        self._records, self._on_trial, self._paused = records, None, True
        return next((entry for entry in running if records[entry].alone >= CRASHES_TO_BLAME), None)

    def resume(self) -> None:
        self._paused = False

    def release(self) -> list[Entry]:
        """The held requests that may be submitted now."""
        released = []
        if (trial := self._on_trial) and (not self._is_live(trial) or trial.generated > self._records[trial].generated):
            self._on_trial = None
        while self._held and not (self._paused or self._on_trial):
            if self._is_live(entry := self._held.popleft()):
                released.append(entry)
                if self._is_suspect(self._records.get(entry)):
                    self._on_trial = entry
        return released

    def _is_live(self, entry: Entry) -> bool:
        return entry.message.request in self._entries

    @staticmethod
    def _is_suspect(record: Record | None) -> bool:
        return record is not None and record.crashes >= CRASHES_TO_SUSPECT
