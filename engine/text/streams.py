"""Turns each choice's tokens into text as they come. Stop strings apply to the answer, not to thinking or calls."""

import codecs
import json

from chairlift.engine.messages import Encoded, Logprob
from chairlift.engine.protocol import Delta, FinishReason, TopLogprobs
from chairlift.engine.text.output_parser import OutputParser
from chairlift.engine.text.stop_strings import StopMatcher
from chairlift.engine.text.structured.lark import MARKER
from chairlift.engine.text.structured.validation import check_output
from chairlift.engine.text.vocabulary import Vocabulary

LONGEST_CHARACTER = 4  # in bytes, so also in tokens


class TextStream:
    """Holds back the bytes of an unfinished character, and whatever its parser and its stop strings are unsure of."""

    def __init__(self, request: Encoded, choice: int, vocabulary: Vocabulary) -> None:
        options, rules = request.options, request.rules
        self._number = request.request + choice
        self._vocabulary = vocabulary
        self._options = options
        self._rules = rules
        self._parser = OutputParser(request, choice) if rules.thinking or rules.tool_format else None
        self._stops = StopMatcher(options) if options.stop else None
        markers = vocabulary.ids_of(self._parser.markers if self._parser else ())
        # A stop that is the text of a special token or a marker fires on that token, wherever it comes.
        stop_ids = vocabulary.ids_of(options.stop)
        self._stop_tokens = (stop_ids & vocabulary.special) | (stop_ids & markers)
        self._silent = vocabulary.special if options.skip_special_tokens else frozenset()
        # A longer stop that holds such text must see it, and it is taken out afterwards.
        in_stops = vocabulary.ids_of(text for stop in options.stop for text in MARKER.findall(stop)) & self._silent
        self._hidden_texts = list(map(self._text_of, in_stops - markers))
        if markers or in_stops:
            self._silent -= markers | in_stops
        self._eos_token_ids = frozenset(rules.eos_token_ids)
        self._count = 0
        self._answer: list[str] = []  # Kept only if it is to be checked.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._decoder.decode(b"".join(vocabulary[token] for token in request.prompt[-LONGEST_CHARACTER:]))
        if output := request.outputs[choice]:  # The same tokens release the same text, so this skips what was sent.
            self.push(output, None)

    def push(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        if self._stops:
            delta = self._push_watching(tokens, finish_reason, self._stops)
        else:
            delta = self._decode(tokens, finish_reason)
        if self._rules.checked_answer:
            self._answer.append(delta.text)
        return delta

    def check(self, finish_reason: FinishReason) -> None:
        """Raises RequestError if an output that ended by itself does not fit its schema."""
        if finish_reason == "tool_calls" and self._parser:
            for call in self._parser.calls:
                if call.name in self._rules.checked_tools:
                    schema = self._parser.tools[call.name].root
                    check_output(call.arguments, schema, f"the model's call of {call.name}", "tools")
        elif finish_reason == "stop" and self._rules.checked_answer and not (self._stops and self._stops.found):
            schema = json.loads(self._rules.checked_answer)
            check_output("".join(self._answer), schema, "the model's answer", self._options.answer_field)

    def unpack(self, scores: list[Logprob]) -> tuple[list[float], list[TopLogprobs] | None]:
        return [score[0] for score in scores], [score[1] for score in scores] if self._options.top_logprobs else None

    def _decode(self, tokens: list[int], finish_reason: FinishReason | None, ending: str = "") -> Delta:
        text = ""
        for token in tokens:
            if token not in self._silent and token not in self._eos_token_ids:
                text += self._decoder.decode(self._vocabulary[token])
        if finish_reason:
            text += self._decoder.decode(b"", final=True) + ending
        delta = Delta(self._number, text, tokens, finish_reason=finish_reason)
        if self._parser:
            self._parser.split(delta)
        return delta

    def _push_watching(self, tokens: list[int], finish_reason: FinishReason | None, stops: StopMatcher) -> Delta:
        """One token at a time, so that none past a stop is kept."""
        delta = Delta(self._number, "", [])
        for count, token in enumerate(tokens, 1):
            self._count += 1
            may_stop = self._count > self._options.min_tokens
            if may_stop and token in self._stop_tokens:
                piece = self._decode(
                    [], "stop", self._text_of(token) if self._options.include_stop_str_in_output else ""
                )
                piece.token_ids = [token]
            else:
                piece = self._decode([token], finish_reason if count == len(tokens) else None)
            piece.text = stops.release(piece.text, may_stop)
            if stops.found:
                piece.finish_reason = "stop"
            else:
                piece.text += stops.held if piece.finish_reason else ""
                for hidden in self._hidden_texts:
                    piece.text = piece.text.replace(hidden, "")
            delta.extend(piece)
            if delta.finish_reason:
                break
        return delta

    def _text_of(self, token: int) -> str:
        return self._vocabulary[token].decode(errors="replace")
