"""The order in which requests go to the scheduler, and go back after the scheduler or the executor has crashed.

Requests that were streaming go back first, as one group. Then each suspect goes back as a group of its own, which
singles out a request that causes crashes. A suspect is a request that was in the batch at a crash, and had made no
token since its admission. Every request of a group must get a token before the next group goes. All other requests go
last, in order of arrival.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable

from chairlift.engine.requests.entry import Entry
from chairlift.engine.requests.suspects import Suspects

CRASHES_TO_BLAME = 3  # With fewer, a long prompt could be blamed only because it is slow to make its first token.
MAX_RELEASED_AT_ONCE = 64  # Sending a deep queue in one go would hold up the streams' tokens.


class Recovery:
    def __init__(self) -> None:
        self.suspects = Suspects(CRASHES_TO_BLAME)
        self.running: dict[
            Entry, int
        ] = {}  # Those admitted since the last crash, with their token counts at admission.
        self._groups: deque[list[Entry]] = deque()
        self._awaiting_token: dict[Entry, int] = {}  # The last group released, with its token counts at release.
        self._queue: OrderedDict[Entry, None] = OrderedDict()

    @property
    def can_release(self) -> bool:
        self._awaiting_token = {
            entry: count for entry, count in self._awaiting_token.items() if entry.generated == count
        }
        return not self._awaiting_token and bool(self._groups or self._queue)

    def add(self, entry: Entry) -> None:
        self._queue[entry] = None

    def admitted(self, entry: Entry) -> None:
        self.running.setdefault(entry, entry.generated)

    def discard(self, entry: Entry) -> None:
        self.suspects.clear(entry)
        for collection in (self.running, self._awaiting_token, self._queue):
            collection.pop(entry, None)

    def release(self) -> list[Entry]:
        """The next requests for the scheduler. Call this method again while `can_release` is true."""
        if not self.can_release:
            return []
        if self._groups:
            group = [entry for entry in self._groups.popleft() if not entry.ended]
            self._awaiting_token = {entry: entry.generated for entry in group}
            return group
        return [self._queue.popitem(last=False)[0] for _ in range(min(len(self._queue), MAX_RELEASED_AT_ONCE))]

    def crashed(self, accepted: Iterable[Entry]) -> bool:
        """Prepare to release all the accepted requests again. Returns whether any is suspected of this crash."""
        records = self.suspects.records
        for entry in [entry for entry, record in records.items() if record.progress != entry.generated]:
            self.suspects.clear(entry)
        involved = {entry: generated for entry, generated in self.running.items() if entry.generated == generated}
        self.suspects.note_crash(involved, alone=len(involved) == 1)
        innocent = [entry for entry in accepted if entry not in records]
        suspects = sorted(records, key=lambda each: (not each.has_sent_token, records[each].lone_crashes, each.request))
        self._groups = deque([[entry for entry in innocent if entry.has_sent_token], *([entry] for entry in suspects)])
        self._queue = OrderedDict.fromkeys(entry for entry in innocent if not entry.has_sent_token)
        self._awaiting_token = {}
        self.running = {}
        return bool(involved)
