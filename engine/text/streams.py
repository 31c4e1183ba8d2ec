"""Turns each choice's tokens into text as they come, and watches for its stop strings."""

import codecs

from chairlift.engine.messages import Encoded, Score
from chairlift.engine.protocol import Delta, FinishReason, Likeliest
from chairlift.engine.text.parsers import MARKERS, OutputParser
from chairlift.engine.text.scanner import possible_start
from chairlift.engine.text.vocabulary import Vocabulary

LONGEST_CHARACTER = 4  # in bytes, so also in tokens


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may turn out to begin a stop string."""

    def __init__(self, request: Encoded, choice: int, vocabulary: Vocabulary) -> None:
        options, rules = request.options, request.rules
        self._number, self._vocabulary, self._options = request.request + choice, vocabulary, options
        self._parser = OutputParser(request, choice) if rules.thinking or rules.tool_format else None
        self._silent = frozenset(rules.end_tokens)
        self._special = vocabulary.special if options.skip_special_tokens else frozenset()
        if self._parser:
            self._special -= set(map(vocabulary.token_id, MARKERS))
        self._held, self._count = "", 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(b"".join(vocabulary[token] for token in request.prompt[-LONGEST_CHARACTER:]))
        if output := request.outputs[choice]:  # The same tokens release the same text, so this skips what was sent.
            self.push(output, None)

    def push(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        delta = Delta(self._number, "", tokens, finish_reason=finish_reason)
        for count, token in enumerate(tokens, 1):
            if token not in self._special and token not in self._silent:
                self._held += self._decoder.decode(self._vocabulary[token])
            self._count += 1
            if not self._options.stop:
                delta.text, self._held = delta.text + self._held, ""
            elif self._release(delta):
                delta.token_ids, delta.finish_reason = tokens[:count], "stop"
                break
        else:
            if finish_reason:
                delta.text += self._held + self._decoder.decode(b"", final=True)
        if self._parser:
            self._parser.split(delta)
        return delta

    def unpack(self, scores: list[Score]) -> tuple[list[float], list[Likeliest] | None]:
        return [score[0] for score in scores], [score[1] for score in scores] if self._options.top_logprobs else None

    def _release(self, delta: Delta) -> bool:
        """Move what is safe from the held text to the delta. True if a stop string has come."""
        stops = self._options.stop if self._count > self._options.min_tokens else ()
        found = [place for stop in stops if (place := self._held.find(stop)) >= 0]
        safe = min(found or [possible_start(self._held, stop) for stop in self._options.stop])
        if not stops and self._held[safe:] in self._options.stop:  # Too early to count.
            safe = len(self._held)
        delta.text, self._held = delta.text + self._held[:safe], self._held[safe:]
        return bool(found)
