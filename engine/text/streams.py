"""Turns each request's tokens into text as they come, and watches for its stop strings."""

import codecs

from chairlift.engine.messages import Encoded, Piece
from chairlift.engine.protocol import FinishReason
from chairlift.engine.text.vocabulary import Vocabulary

LONGEST_CHARACTER = 4  # in bytes, so also in tokens


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may turn out to begin a stop string."""

    def __init__(self, request: Encoded, vocabulary: Vocabulary) -> None:
        self._request, self._vocabulary, self._stops = request.request, vocabulary, request.options.stop
        self._end_tokens = frozenset(request.end_tokens)
        self._special = vocabulary.special if request.options.skip_special_tokens else frozenset()
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(b"".join(vocabulary[token] for token in request.prompt[-LONGEST_CHARACTER:]))
        if request.output:  # The same tokens always release the same text, so this skips just what was sent.
            self.push(request.output, None, None)

    def push(self, tokens: list[int], logprobs: list[float] | None, finish_reason: FinishReason | None) -> Piece:
        text = ""
        for count, token in enumerate(tokens, 1):
            if token not in self._special and token not in self._end_tokens:
                self._held += self._decoder.decode(self._vocabulary[token])
            if self._stops:
                if found := [place for stop in self._stops if (place := self._held.find(stop)) >= 0]:
                    text += self._held[: min(found)]
                    return Piece(self._request, text, tokens[:count], logprobs and logprobs[:count], "stop")
                safe = min(map(self._possible_start, self._stops))
                text, self._held = text + self._held[:safe], self._held[safe:]
            else:
                text, self._held = text + self._held, ""
        if finish_reason:
            text += self._held + self._decoder.decode(b"", final=True)
        return Piece(self._request, text, tokens, logprobs, finish_reason)

    def _possible_start(self, stop: str) -> int:
        """Where in the held text this stop string could still begin."""
        place = self._held.find(stop[0], max(0, len(self._held) - len(stop)))
        while place >= 0 and not stop.startswith(self._held[place:]):
            place = self._held.find(stop[0], place + 1)
        return place if place >= 0 else len(self._held)
