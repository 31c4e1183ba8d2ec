"""Has the executor (the model's process) load, that is compile, a sequence's grammar before the sequence is admitted.

`sequence.source` is the request. Its `sampling` field is the serialized sampling options, with the grammar's text.
"""

from chairlift.engine.messages import DropGrammar, LoadGrammar
from chairlift.engine.scheduling.policies import Policy
from chairlift.engine.scheduling.sequence import Sequence, Status

MAX_LOADED_BYTES = 1 << 20  # A limit on the loaded grammars' text. Compiled, they are up to 100 times larger.
# Distinct grammars that load at once. The rest wait here, where the policy can let another client's grammar go first.
MAX_COMPILING = 4


class GrammarLoads:
    """Holds a sequence back from admission until its grammar is compiled. `Prerequisite` describes the methods.

    To bound the executor's memory, at most `max_loaded` grammars, a batch's worth, are loaded in advance.
    """

    def __init__(self, policy: Policy, max_loaded: int) -> None:
        self._policy = policy  # Orders the held sequences whose grammars have not been sent to the executor.
        self._max_loaded = max_loaded
        self._held_back: set[Sequence] = set()
        self._loading: dict[int, Sequence] = {}  # The keys are request numbers.
        self._loaded: dict[Sequence, None] = {}  # Loaded and not admitted yet, in the order of loading.
        self._messages: list[LoadGrammar | DropGrammar] = []

    def hold_back(self, sequence: Sequence, running: list[Sequence]) -> bool:
        if self._is_ready(sequence):
            return False
        self._held_back.add(sequence)
        self._policy.add(sequence)
        return True

    def release(self, running: list[Sequence]) -> list[Sequence]:
        released = [sequence for sequence in self._loaded if sequence in self._held_back]
        self._held_back.difference_update(released)
        return released

    def check_or_load(self, sequence: Sequence, running: list[Sequence]) -> bool:
        """Whether the sequence that is next in line has its grammar. If not, start loading it at once."""
        is_ready = self._is_ready(sequence)
        if not is_ready and sequence.request not in self._loading:
            self._load(sequence)
        return is_ready

    def remove(self, sequence: Sequence) -> bool:
        was_held = sequence in self._held_back
        self._held_back.discard(sequence)
        if sequence in self._loaded:
            del self._loaded[sequence]
            if sequence.status is Status.FINISHED:
                self._messages.append(DropGrammar(sequence.request))
        elif was_held and sequence.request not in self._loading:
            self._policy.discard(sequence)
        return was_held

    def take_messages(self, now: float) -> list[LoadGrammar | DropGrammar]:
        """Start as many loads as the limits allow, and return the messages for the executor."""
        while (sequence := self._policy.peek(0)) and self._may_load(sequence):
            self._policy.admit(sequence, now)  # This only takes the sequence off the queue for loading.
            self._load(sequence)
        messages, self._messages = self._messages, []
        return messages

    def finish_loading(self, request: int) -> None:
        """Note that the executor has finished compiling. If that failed, the caller must end the sequence first."""
        sequence = self._loading.pop(request)
        if sequence.status is Status.FINISHED:
            self._messages.append(DropGrammar(request))
        else:
            self._loaded[sequence] = None

    def _is_ready(self, sequence: Sequence) -> bool:
        return not sequence.source.has_grammar or sequence in self._loaded

    def _may_load(self, sequence: Sequence) -> bool:
        if len(self._loading) + len(self._loaded) >= self._max_loaded:
            return False
        compiling = {each.source.sampling for each in (sequence, *self._loading.values())}
        in_memory = compiling | {each.source.sampling for each in self._loaded}
        return len(compiling) <= MAX_COMPILING and sum(len(each.data) for each in in_memory) <= MAX_LOADED_BYTES

    def _load(self, sequence: Sequence) -> None:
        self._loading[sequence.request] = sequence
        # A preempted or recovered sequence already has output tokens, which the grammar must be advanced over.
        self._messages.append(LoadGrammar(sequence.request, sequence.source.sampling, sequence.packed_output))
