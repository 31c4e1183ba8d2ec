"""Keeps the outputs of ended sequences, so that later requests can draft from them (suffix decoding).

Outputs are kept apart by scope (API key, cache salt and adapter), as cached prefixes are. The count of accepted drafts
tells a client what was drafted, so a text must never be drafted for a client that may not read it.
A row is a running sequence's place in the batch.
"""

from typing import NamedTuple

from chairlift.engine.messages import NewRequest, Step
from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.speculation.ngram import END_OF_TEXT, as_text

# A token takes 4 bytes, and is searched in about a nanosecond.
MAX_SCOPE_TOKENS = 1 << 16
MAX_TOTAL_TOKENS = 1 << 22
SCOPE_OVERHEAD_TOKENS = 64  # The memory that a scope takes beside its text, in tokens.
PROMPT_END_TOKENS = 4  # An output is kept with this much of its prompt, so that its first tokens can be matched too.
MIN_OUTPUT_TOKENS = 4  # The latest match wins, so a shorter output would hide longer ones that begin like it.


class RunningOutput(NamedTuple):
    scope: bytes
    state: RequestState
    start: int  # The output begins at this index of the sequence's tokens.


class EarlierOutputs:
    def __init__(self) -> None:
        self._texts: dict[bytes, str] = {}  # By scope, with a character for each token. The least recent is first.
        self._total_tokens = 0
        self._running: dict[int, RunningOutput] = {}  # By row, the outputs that have not been kept yet.
        self._decode_count = 0  # How many rows decoded in the previous step.

    def text_for(self, row: int) -> str:
        """The outputs that the sequence in this row may draft from. Each ends with `END_OF_TEXT`."""
        return self._texts.get(self._running[row].scope, "") if row in self._running else ""

    def add_request(self, new: NewRequest, state: RequestState) -> None:
        if new.row in self._running:
            self._keep(self._running.pop(new.row))
        if new.scope:
            self._running[new.row] = RunningOutput(new.scope, state, start=len(new.tokens))

    def store_ended_sequences(self, step: Step) -> None:
        """No message says that a sequence has ended. It has ended if it has output and does not decode in `step`."""
        if step.new_requests or len(step.decodes) != self._decode_count:
            for row in sorted(self._running.keys() - step.decodes):
                if len(self._running[row].state.tokens) > self._running[row].start:
                    self._keep(self._running.pop(row))
        self._decode_count = len(step.decodes)

    def _keep(self, output: RunningOutput) -> None:
        tokens = output.state.tokens
        if len(tokens) - output.start < MIN_OUTPUT_TOKENS:
            return
        added = as_text(tokens[max(0, output.start - PROMPT_END_TOKENS) :]) + END_OF_TEXT
        text = (self._remove(output.scope) + added)[-MAX_SCOPE_TOKENS:]
        self._texts[output.scope] = text
        self._total_tokens += len(text) + SCOPE_OVERHEAD_TOKENS
        while self._total_tokens > MAX_TOTAL_TOKENS:
            self._remove(next(iter(self._texts)))

    def _remove(self, scope: bytes) -> str:
        text = self._texts.pop(scope, "")
        self._total_tokens -= len(text) + SCOPE_OVERHEAD_TOKENS if text else 0
        return text
