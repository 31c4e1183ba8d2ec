"""Collects a prompt's log-probabilities chunk by chunk, already encoded, so that no step has to encode them all."""

from collections.abc import Iterable

from msgspec import Raw, msgpack

from chairlift.engine.messages import Logprob, PromptLogprobs


class PromptLogprobsCollector:
    def __init__(self) -> None:
        self.count = 0
        self._logprobs = bytearray()
        self._top_logprobs = bytearray()
        self._ranks: list[int] = []

    def add(self, logprobs: Iterable[Logprob], ranks: Iterable[int]) -> None:
        self._ranks += ranks
        for logprob, top_logprobs in logprobs:
            self.count += 1
            self._logprobs += msgpack.encode(logprob)
            self._top_logprobs += msgpack.encode(top_logprobs)

    def result(self, with_top_logprobs: bool) -> PromptLogprobs:
        list_header = b"\xdd" + self.count.to_bytes(4)  # msgpack's, for a list of this many items.
        top_logprobs = list_header + self._top_logprobs if with_top_logprobs else msgpack.encode(None)
        return PromptLogprobs(Raw(list_header + self._logprobs), Raw(top_logprobs), Raw(msgpack.encode(self._ranks)))
