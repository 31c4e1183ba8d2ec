"""The sequences that are not in the batch, and which of them is next."""

from collections import deque

from chairlift.engine.messages import DropGrammar, LoadGrammar
from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.sequence import Sequence, Status

MOST_LOADED_BYTES = 1 << 20  # Of their text. Compiled, they are up to a hundred times larger.
MOST_COMPILING = 4  # Different grammars at once. More would only lengthen the wait of the next tenant's.


class WaitingQueue:
    """Preempted sequences go first, and then new ones in the policy's order.

    No step may wait for a grammar to compile, so a sequence is admitted only once the executor holds its grammar. To
    bound that memory, only a batch's worth of new sequences have theirs loaded. The rest wait in a queue before that.
    """

    def __init__(self, policy: Policy, grammar_policy: Policy, max_loaded: int) -> None:
        self.policy = policy
        self.length = 0
        self._preempted: deque[Sequence] = deque()
        self._grammar_policy = grammar_policy
        self._max_loaded = max_loaded
        self._loading: dict[int, Sequence] = {}  # By request number.
        self._loaded: set[Sequence] = set()
        self._messages: list[LoadGrammar | DropGrammar] = []

    @property
    def has_preempted(self) -> bool:
        return bool(self._preempted)

    def add_new(self, sequence: Sequence) -> None:
        self.length += 1
        if sequence.source.has_grammar:
            sequence.status = Status.WAITING_FOR_GRAMMAR
            self._grammar_policy.add(sequence)
        else:
            sequence.status = Status.WAITING
            self.policy.add(sequence)

    def add_preempted(self, sequence: Sequence, first: bool) -> None:
        self.length += 1
        sequence.status = Status.PREEMPTED
        if first:
            self._preempted.appendleft(sequence)
        else:
            self._preempted.append(sequence)
        if sequence.source.has_grammar:
            self._load_grammar(sequence)

    def peek(self, running: int) -> Sequence | None:
        """The sequence to admit next, if any may be, while `running` are in the batch."""
        if not self._preempted:
            return self.policy.peek(running)
        head = self._preempted[0]
        return None if head.request in self._loading else head

    def pop(self, sequence: Sequence, now: float) -> None:
        """The sequence that `peek` gave has been admitted."""
        self.length -= 1
        self._loaded.discard(sequence)
        if sequence.status is Status.PREEMPTED:
            self._preempted.popleft()
        else:
            self.policy.admit(sequence, now)

    def discard(self, sequence: Sequence, status: Status) -> None:
        """The sequence has ended while it waited with this status."""
        self.length -= 1
        if status is Status.PREEMPTED:
            self._preempted.remove(sequence)
        elif status is Status.WAITING:
            self.policy.discard(sequence)
        elif sequence.request not in self._loading:
            self._grammar_policy.discard(sequence)
        if sequence in self._loaded:
            self._loaded.remove(sequence)
            self._messages.append(DropGrammar(sequence.request))

    def grammar_messages(self, now: float) -> list[LoadGrammar | DropGrammar]:
        """What the executor is to be told."""
        while (sequence := self._grammar_policy.peek(0)) and self._may_load(sequence):
            self._grammar_policy.admit(sequence, now)
            self._load_grammar(sequence)
        messages = self._messages
        self._messages = []
        return messages

    def grammar_answered(self, request: int) -> None:
        """The executor has loaded the grammar, or has failed to, in which case the sequence has been ended."""
        sequence = self._loading.pop(request)
        if sequence.status is Status.FINISHED:
            self._messages.append(DropGrammar(request))
            return
        self._loaded.add(sequence)
        if sequence.status is Status.WAITING_FOR_GRAMMAR:
            sequence.status = Status.WAITING
            self.policy.add(sequence)

    def _may_load(self, sequence: Sequence) -> bool:
        if len(self._loading) + len(self._loaded) >= self._max_loaded:
            return False
        compiling = {each.source.sampling for each in (sequence, *self._loading.values())}
        held = compiling | {each.source.sampling for each in self._loaded}
        return len(compiling) <= MOST_COMPILING and sum(len(each.data) for each in held) <= MOST_LOADED_BYTES

    def _load_grammar(self, sequence: Sequence) -> None:
        self._loading[sequence.request] = sequence
        self._messages.append(LoadGrammar(sequence.request, sequence.source.sampling, sequence.packed_output))
