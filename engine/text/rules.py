"""Works out the rules of a request's output: its end tokens, its grammar, its thinking, and how it calls tools."""

import sys
from typing import NamedTuple

from tokenizers import Tokenizer

from chairlift.engine.encoded import OutputRules, Thinking
from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.protocol import Options
from chairlift.engine.text.chat.templates import CallStyle, RenderedChat
from chairlift.engine.text.harmony import HarmonyChannels, HarmonyGrammar
from chairlift.engine.text.limits import MAX_GRAMMAR_BYTES, GrammarTooLarge, TimeLimit, too_large
from chairlift.engine.text.structured.answers import StructuredOutputs, answer_grammar, read_answer_form
from chairlift.engine.text.structured.grammar_check import GrammarChecker
from chairlift.engine.text.structured.lark import LarkWriter
from chairlift.engine.text.structured.schemas import SCHEMA_FAULTS, Schema
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, THINKING_SYNTAXES, turn_syntax
from chairlift.engine.text.tool_calls.grammar import CallGrammar
from chairlift.engine.text.tool_calls.schema_check import ToolSchemaChecker
from chairlift.engine.text.tool_calls.tools import read_tool_choice
from chairlift.engine.weights.checkpoint import Checkpoint

CACHE_BYTES = 32 << 20


class AllowedCalls(NamedTuple):
    syntax: str  # The model's format for tool calls, as a key of CALL_SYNTAXES.
    schemas: dict[str, Schema]  # The schemas that the grammar enforces, by the tool's name.
    checked_tools: list[str]  # The tools with a valid schema. Their finished calls are validated against it.
    required: bool  # The output must be a call.
    allows_several: bool  # The output may hold more than one call.


class OutputGrammar(NamedTuple):
    text: str | None = None  # The grammar in Lark, or None if the output is unconstrained.
    checked_answer: str | None = None  # The JSON schema to validate the answer with, if the grammar enforces only part.
    can_end: bool = False  # False if there is no grammar, or one that never completes.


class CachedRules(NamedTuple):
    """The part of `OutputRules` that is costly to make. It is cached for requests with the same schemas."""

    grammar: OutputGrammar
    tool_format: str | None  # A key of CALL_SYNTAXES, or None if no tool may be called.
    checked_tools: list[str]
    must_call: bool = False

    def size(self) -> int:
        texts = [self.grammar.text, self.grammar.checked_answer, *self.checked_tools]
        return sum(sys.getsizeof(text) for text in texts)


class RuleMaker:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, added_tokens: dict[str, int]) -> None:
        self._added_tokens = added_tokens
        self._eos_token_ids = checkpoint.eos_token_ids
        line_breaks = [tokenizer.encode(text, add_special_tokens=False).ids for text in ("\n", "\n\n")]
        self._line_break_ids = sorted({ids[-1] for ids in line_breaks if ids})
        self._tool_checker = ToolSchemaChecker()
        self._grammar_checker = GrammarChecker(checkpoint.config.vocab_size)
        self._cache: LruCache[CachedRules] = LruCache(CACHE_BYTES, size_of=CachedRules.size)

    def make(self, options: Options, schemas_digest: bytes, chat: RenderedChat | None) -> OutputRules:
        call_style = chat.call_style if chat else None
        # Only for harmony, gpt-oss's format, which has separate channels for thinking, the answer and tool calls.
        channels = HarmonyChannels.of(options) if call_style and turn_syntax(call_style.syntax) else None
        # The key must hold everything that `_make_rules` depends on.
        key = (
            schemas_digest,
            call_style,
            channels,
            options.parallel_tool_calls,
            options.min_tokens > 0,
            options.ignore_eos,
        )
        cached_rules = self._cache.get(key, lambda: self._make_rules(options, call_style, channels))
        eos_token_ids = list(options.stop_token_ids)
        if cached_rules.grammar.can_end or not options.ignore_eos:  # Only an end token may follow a completed grammar.
            eos_token_ids += self._end_token_ids(call_style)
        return OutputRules(
            eos_token_ids=eos_token_ids,
            grammar=cached_rules.grammar.text,
            thinking=None if channels else self._thinking(chat),
            # Harmony's headers must be parsed out even if no tool may be called.
            tool_format=call_style.syntax if call_style and channels else cached_rules.tool_format,
            checked_tools=cached_rules.checked_tools,
            checked_answer=cached_rules.grammar.checked_answer,
            must_call=cached_rules.must_call,
        )

    def _end_token_ids(self, call_style: CallStyle | None) -> list[int]:
        turn = turn_syntax(call_style.syntax) if call_style else None
        markers = turn.end_markers if turn else ()
        return [*self._eos_token_ids, *(self._added_tokens[each] for each in markers if each in self._added_tokens)]

    def _make_rules(
        self, options: Options, call_style: CallStyle | None, channels: HarmonyChannels | None
    ) -> CachedRules:
        field = options.grammar_field
        time_limit = TimeLimit.for_schemas(field)
        calls = self._allowed_calls(options, call_style, time_limit)
        must_call = calls is not None and calls.required
        answer = None if must_call else read_answer_form(options)
        # A harmony model needs a grammar to keep to a thinking budget, or to `tool_choice: none`.
        restricts_harmony = channels and (channels.limits_thinking or options.tools)
        if must_call or answer:
            grammar = self._make_grammar(options, answer, calls, channels, time_limit)
        elif channels and channels.limits_thinking and (options.min_tokens or options.ignore_eos):
            grammar = self._endless_grammar(call_style, calls, channels, time_limit)
        elif (calls or restricts_harmony) and not options.ignore_eos:
            try:
                grammar = self._make_grammar(options, None, calls, channels, time_limit)
            except RequestError:  # Optional calls can run without a grammar. They are still validated at the end.
                grammar = OutputGrammar()
        else:
            grammar = OutputGrammar()
        if calls is None:
            return CachedRules(grammar, tool_format=None, checked_tools=[])
        return CachedRules(grammar, tool_format=calls.syntax, checked_tools=calls.checked_tools, must_call=must_call)

    def _allowed_calls(
        self, options: Options, call_style: CallStyle | None, time_limit: TimeLimit
    ) -> AllowedCalls | None:
        callable_tools = read_tool_choice(options)
        if options.tools and call_style is None:
            raise RequestError.invalid("tools", "they need a prompt of chat messages")
        if callable_tools is None or call_style is None:
            return None
        valid_schemas = self._tool_checker.valid_schemas(callable_tools, call_style.syntax, time_limit)
        any_arguments = Schema({"type": "object"})
        return AllowedCalls(
            syntax=call_style.syntax,
            schemas={
                function.name: valid_schemas.get(function.name, any_arguments) for function in callable_tools.functions
            },
            checked_tools=list(valid_schemas),
            required=callable_tools.required,
            allows_several=callable_tools.allows_several and call_style.is_native,
        )

    def _endless_grammar(
        self, call_style: CallStyle | None, calls: AllowedCalls | None, channels: HarmonyChannels, time_limit: TimeLimit
    ) -> OutputGrammar:
        """A grammar that limits a harmony model's thinking and never completes, for `min_tokens` and `ignore_eos`."""
        lark = LarkWriter(self._added_tokens, time_limit)
        turn = HarmonyGrammar(lark, channels).endless_turn(self._end_token_ids(call_style), may_call=calls is not None)
        return OutputGrammar(lark.grammar(turn))

    def _make_grammar(
        self,
        options: Options,
        answer: StructuredOutputs | None,
        calls: AllowedCalls | None,
        channels: HarmonyChannels | None,
        time_limit: TimeLimit,
    ) -> OutputGrammar:
        field = options.grammar_field
        lark = LarkWriter(self._added_tokens, time_limit)
        try:
            grammar = write_grammar(answer, options.answer_field, calls, channels, lark)
        except GrammarTooLarge:
            raise too_large(field, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 10} KiB") from None
        if options.min_tokens or not self._eos_token_ids:
            raise RequestError.invalid(field, "a grammar needs a model with an end token, and no min_tokens")
        assert grammar.text
        if fault := self._grammar_checker.find_fault(grammar.text):
            raise RequestError.invalid(field, fault)
        return grammar

    def _thinking(self, chat: RenderedChat | None) -> Thinking | None:
        if not (chat and chat.thinking_syntax) or chat.thinking_state == "closed":
            return None
        syntax = THINKING_SYNTAXES[chat.thinking_syntax]
        return Thinking(
            start=self._added_tokens[syntax.start],
            end=self._added_tokens[syntax.end],
            state=chat.thinking_state,
            syntax=chat.thinking_syntax,
            line_breaks=self._line_break_ids,
        )


def write_grammar(
    answer: StructuredOutputs | None,
    answer_field: str,
    calls: AllowedCalls | None,
    channels: HarmonyChannels | None,
    lark: LarkWriter,
) -> OutputGrammar:
    expression, checked_answer = answer_grammar(answer, answer_field, lark) if answer else (None, None)
    try:
        if channels:
            harmony = HarmonyGrammar(lark, channels)
            start = harmony.turn(expression, calls.schemas if calls else {}, must_call=bool(calls and calls.required))
        else:
            start = answer_or_calls(expression, calls, lark)
    except SCHEMA_FAULTS as error:  # Schemas that are valid one by one can still exceed a limit together.
        raise RequestError.invalid("tools", f"their schemas are not valid: {first_line(error)}") from None
    return OutputGrammar(lark.grammar(start), checked_answer, can_end=True)


def answer_or_calls(answer: str | None, calls: AllowedCalls | None, lark: LarkWriter) -> str:
    """A Lark expression for either `answer` or tool calls. Without `answer`, free text may precede optional calls."""
    alternatives = [answer] if answer else []
    if calls:
        call_grammar = CallGrammar(CALL_SYNTAXES[calls.syntax], calls.schemas, calls.allows_several, lark)
        alternatives.append(call_grammar.required() if calls.required or answer else call_grammar.optional())
    return " | ".join(alternatives)
