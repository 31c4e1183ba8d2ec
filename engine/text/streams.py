"""Turns the tokens of a choice (one of a request's `n` outputs) into text as they come.

Stop strings apply to the answer, not to thinking or tool calls.
"""

import codecs

from chairlift.engine.encoded import Encoded, Thinking
from chairlift.engine.messages import Logprob
from chairlift.engine.protocol import Delta, FinishReason, TopLogprobs
from chairlift.engine.text.harmony import AnalysisCounter
from chairlift.engine.text.output_parser import OutputParser
from chairlift.engine.text.stop_strings import StopMatcher
from chairlift.engine.text.stream_setup import StreamSetup
from chairlift.engine.text.syntaxes import turn_syntax
from chairlift.engine.text.vocabulary import Vocabulary

MAX_CHARACTER_BYTES = 4  # A UTF-8 character has at most this many bytes, so it spans at most this many tokens.


class ThinkingCounter:
    """Counts a choice's tokens of thinking, including the start and end markers, such as `<think>`."""

    def __init__(self, thinking: Thinking) -> None:
        self._thinking = thinking
        self._state: str = thinking.state  # "open", "closed", or "possible" if the next token may open it.
        self._thinking_tokens = 0

    def count(self, delta: Delta) -> None:
        """Count the delta's tokens. The choice's last delta gets the total in `reasoning_tokens`."""
        for token in delta.token_ids:
            if self._state == "closed" or (self._state == "possible" and token != self._thinking.start):
                self._state = "closed"
                break
            self._state = "closed" if token == self._thinking.end else "open"
            self._thinking_tokens += 1
        if delta.finish_reason:
            delta.reasoning_tokens = self._thinking_tokens


class TextStream:
    """Incremental detokenization of one choice.

    The stream holds back an unfinished character, and text that may be the start of a tag or a stop string. The
    same tokens always release the same text, however they are divided among the calls of `push`.
    """

    def __init__(self, request: Encoded, choice: int, vocabulary: Vocabulary) -> None:
        options = request.options
        rules = request.rules
        self._choice_number = request.request + choice  # A request's choices have consecutive numbers.
        self._vocabulary = vocabulary
        self._options = options
        self._rules = rules
        self._setup = StreamSetup.shared(options, rules, vocabulary)
        self._parser: OutputParser | None = None
        if rules.thinking or rules.tool_format:
            self._parser = OutputParser(request, choice, self._setup.tools if rules.tool_format else {})
        self._stop_matcher: StopMatcher | None = None
        if options.stop:
            self._stop_matcher = StopMatcher(self._setup.stop_strings, bool(options.include_stop_str_in_output))
        self._thinking_counter: ThinkingCounter | AnalysisCounter | None = None
        if turn := turn_syntax(rules.tool_format):  # Only gpt-oss, whose thinking is a message with its own header.
            self._thinking_counter = turn.thinking_counter(vocabulary)
        elif rules.thinking:
            self._thinking_counter = ThinkingCounter(rules.thinking)
        self._token_count = 0
        self._answer_pieces: list[str] = []  # The answer is kept only if `check` must compare it with a schema.
        # The bytes of a character that is not complete yet. The prompt can end inside one.
        prompt_end = b"".join(vocabulary[token] for token in request.prompt[-MAX_CHARACTER_BYTES:])
        _, decoded_bytes = codecs.utf_8_decode(prompt_end, "replace", False)
        self._undecoded = prompt_end[decoded_bytes:]

    def push(self, tokens: list[int], finish_reason: FinishReason | None) -> Delta:
        if self._stop_matcher:
            delta = self._decode_until_stop(tokens, finish_reason, self._stop_matcher)
        else:
            delta = self._decode(tokens, finish_reason)
        if self._rules.checked_answer:
            self._answer_pieces.append(delta.text)
        if self._thinking_counter:
            self._thinking_counter.count(delta)
        return delta

    def check(self, finish_reason: FinishReason) -> None:
        """Raises RequestError if the output does not fit its schema. Output that was cut off is not checked."""
        setup = self._setup
        ended_at_stop_string = self._stop_matcher is not None and self._stop_matcher.found
        if finish_reason == "tool_calls" and self._parser:
            for call in self._parser.calls:
                if call.name in setup.tools_to_validate:
                    setup.tool_validator(call.name).check(call.arguments, f"the model's call of {call.name}", "tools")
        elif finish_reason == "stop" and self._rules.checked_answer and not ended_at_stop_string:
            setup.answer_validator.check("".join(self._answer_pieces), "the model's answer", self._options.answer_field)

    def split_logprobs(self, scores: list[Logprob]) -> tuple[list[float], list[TopLogprobs] | None]:
        """The tokens' log-probabilities, and each position's likeliest tokens if `top_logprobs` is set."""
        logprobs = [logprob for logprob, _ in scores]
        if not self._options.top_logprobs:
            return logprobs, None
        return logprobs, [top for _, top in scores]

    def _decode(self, tokens: list[int], finish_reason: FinishReason | None, kept_stop_string: str = "") -> Delta:
        setup = self._setup
        data = self._undecoded
        for token in tokens:
            if token in setup.eos_token_ids or (token in setup.special_ids and token not in setup.kept_special_ids):
                continue
            data += self._vocabulary[token]
        text, decoded_bytes = codecs.utf_8_decode(data, "replace", finish_reason is not None)
        self._undecoded = data[decoded_bytes:]
        delta = Delta(self._choice_number, text, tokens)
        if finish_reason:
            delta.finish_reason = finish_reason
            delta.text += kept_stop_string
        if self._parser:
            self._parser.split(delta)
        return delta

    def _decode_until_stop(
        self, tokens: list[int], finish_reason: FinishReason | None, stop_matcher: StopMatcher
    ) -> Delta:
        """Decodes one token at a time, so that no token after a stop string is delivered."""
        if len(tokens) <= 1:
            return self._decode_and_match(tokens, finish_reason, stop_matcher)
        delta = Delta(self._choice_number, "", [])
        for count, token in enumerate(tokens, 1):
            is_last = count == len(tokens)
            delta.extend(self._decode_and_match([token], finish_reason if is_last else None, stop_matcher))
            if delta.finish_reason:
                break
        return delta

    def _decode_and_match(
        self, tokens: list[int], finish_reason: FinishReason | None, stop_matcher: StopMatcher
    ) -> Delta:
        """Decode at most one token, and end the choice if that token completes a stop string."""
        self._token_count += len(tokens)
        may_stop = self._token_count > self._options.min_tokens
        if may_stop and not self._setup.stop_token_ids.isdisjoint(tokens):
            stop_string = self._vocabulary.text_of(tokens[0])
            kept_stop_string = stop_string if self._options.include_stop_str_in_output else ""
            delta = self._decode([], "stop", kept_stop_string)
            delta.stop_string = stop_string
        else:
            delta = self._decode(tokens, finish_reason)
        delta.token_ids = list(tokens)
        delta.text = stop_matcher.release(delta.text, may_stop)
        if stop_matcher.found:
            delta.finish_reason = "stop"
            delta.stop_string = stop_matcher.found
            return delta
        if delta.finish_reason:
            delta.text += stop_matcher.held
        delta.text = self._setup.without_stop_only_tokens(delta.text)
        return delta
