"""What the text streams of a request's `n` outputs share: token sets, stop strings and validators, each built once."""

import functools
import json

from chairlift.engine.encoded import OutputRules
from chairlift.engine.protocol import Options
from chairlift.engine.text.stop_strings import StopStrings
from chairlift.engine.text.structured.lark import MARKER
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.structured.validation import Validator
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, THINKING_SYNTAXES
from chairlift.engine.text.tool_calls.tools import read_tools
from chairlift.engine.text.vocabulary import Vocabulary


class StreamSetup:
    @classmethod
    def shared(cls, options: Options, rules: OutputRules, vocabulary: Vocabulary) -> "StreamSetup":
        """Reuse the setup of a live stream that has these same option objects, or else make a new setup."""
        # A setup keeps these objects alive, so Python cannot reuse their ids while the setup is in the table.
        key = (id(rules), id(options.stop), id(options.tools), options.skip_special_tokens)
        setup: StreamSetup | None = vocabulary.stream_setups.get(key)
        if setup is None:
            setup = vocabulary.stream_setups[key] = cls(options, rules, vocabulary)
        return setup

    def __init__(self, options: Options, rules: OutputRules, vocabulary: Vocabulary) -> None:
        self._options = options
        self._rules = rules
        self._tool_validators: dict[str, Validator] = {}
        self.eos_token_ids = frozenset(rules.eos_token_ids)
        self.special_ids = vocabulary.special if options.skip_special_tokens else frozenset()  # Ids to skip.

        marker_ids = vocabulary.ids_of(markers_of(rules))
        stop_ids = vocabulary.ids_of(options.stop)
        # A stop string that is one special token, or a marker such as `</think>`, stops the output at that token,
        # even in thinking or a tool call.
        self.stop_token_ids = (stop_ids & vocabulary.special) | (stop_ids & marker_ids)

        # Despite `skip_special_tokens`, a token is decoded if the parser needs it or a stop string contains its text.
        texts_in_stops = {text for stop in options.stop for text in MARKER.findall(stop)}
        ids_in_stops = vocabulary.ids_of(texts_in_stops & vocabulary.special_texts) & self.special_ids
        self.kept_special_ids = marker_ids | ids_in_stops
        self._stop_only_texts = {vocabulary.text_of(token) for token in ids_in_stops - marker_ids}

    def without_stop_only_tokens(self, text: str) -> str:
        """Remove the special tokens that were decoded only so that stop strings could match them."""
        if not self._stop_only_texts:
            return text
        return MARKER.sub(lambda marker: "" if marker[0] in self._stop_only_texts else marker[0], text)

    @functools.cached_property
    def stop_strings(self) -> StopStrings:
        return StopStrings(self._options.stop)

    @functools.cached_property
    def tools_to_validate(self) -> frozenset[str]:
        return frozenset(self._rules.checked_tools)

    @functools.cached_property
    def tools(self) -> dict[str, Schema]:
        """Each tool's schema, by name. A tool whose schema is faulty gets the empty schema, which allows anything."""
        return {
            function.name: function.schema if function.name in self.tools_to_validate else Schema({})
            for function in read_tools(self._options.tools)
        }

    def tool_validator(self, name: str) -> Validator:
        if name not in self._tool_validators:
            self._tool_validators[name] = Validator(self.tools[name])
        return self._tool_validators[name]

    @functools.cached_property
    def answer_validator(self) -> Validator:
        assert self._rules.checked_answer
        return Validator(Schema(json.loads(self._rules.checked_answer)))


def markers_of(rules: OutputRules) -> list[str]:
    """The markers, such as `<tool_call>` and `</think>`, that the parser looks for. They may be special tokens."""
    markers = []
    if rules.tool_format:
        markers += CALL_SYNTAXES[rules.tool_format].markers
    if rules.thinking:
        syntax = THINKING_SYNTAXES[rules.thinking.syntax]
        markers += [syntax.start, syntax.end]
    return markers
