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
    syntax: str
    schemas: dict[str, Schema]  # The schemas that the grammar enforces, by the tool's name.
    checked_tools: list[str]  # The tools with a valid schema. Their finished calls are validated against it.
    required: bool  # The output must be a call.
    allows_several: bool  # The output may hold more than one call.


class OutputGrammar(NamedTuple):
    text: str | None = None
    checked_answer: str | None = None  # The answer's schema as JSON, if the grammar enforces only a part of it.
    can_end: bool = False  # False if there is no grammar, or one that never completes.


class SharedRules(NamedTuple):
    """The part of `OutputRules` that is costly to make. It is cached for requests with the same schemas."""

    grammar: OutputGrammar
    tool_format: str | None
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
        self._cache: LruCache[SharedRules] = LruCache(CACHE_BYTES, size_of=SharedRules.size)

    def make(self, options: Options, schemas_digest: bytes, chat: RenderedChat | None) -> OutputRules:
        style = chat.call_style if chat else None
        # Only for harmony, gpt-oss's format, which has separate channels for thinking, the answer and tool calls.
        channels = HarmonyChannels.of(options) if style and turn_syntax(style.syntax) else None
        # The key must hold everything that `_make_rules` depends on.
        key = (schemas_digest, style, channels, options.parallel_tool_calls, options.min_tokens > 0, options.ignore_eos)
        shared_rules = self._cache.get(key, lambda: self._make_rules(options, style, channels))
        eos_token_ids = list(options.stop_token_ids)
        if shared_rules.grammar.can_end or not options.ignore_eos:  # Only an end token may follow a completed grammar.
            eos_token_ids += self._end_token_ids(style)
        return OutputRules(
            eos_token_ids=eos_token_ids,
            grammar=shared_rules.grammar.text,
            thinking=None if channels else self._thinking(chat),
            # Harmony always needs parsing.
            tool_format=style.syntax if style and channels else shared_rules.tool_format,
            checked_tools=shared_rules.checked_tools,
            checked_answer=shared_rules.grammar.checked_answer,
            must_call=shared_rules.must_call,
        )

    def _end_token_ids(self, style: CallStyle | None) -> list[int]:
        turn = turn_syntax(style.syntax) if style else None
        markers = turn.end_markers if turn else ()
        return [*self._eos_token_ids, *(self._added_tokens[each] for each in markers if each in self._added_tokens)]

    def _make_rules(self, options: Options, style: CallStyle | None, channels: HarmonyChannels | None) -> SharedRules:
        field = options.grammar_field
        time_limit = TimeLimit.for_schemas(field)
        calls = self._allowed_calls(options, style, time_limit)
        must_call = calls is not None and calls.required
        answer = None if must_call else read_answer_form(options)
        # A harmony model needs a grammar to keep to a thinking budget, or to `tool_choice: none`.
        restricts_harmony = channels and (channels.limits_thinking or options.tools)
        if must_call or answer:
            grammar = self._make_grammar(options, answer, calls, channels, time_limit)
        elif channels and channels.limits_thinking and (options.min_tokens or options.ignore_eos):
            grammar = self._endless_grammar(style, calls, channels, time_limit)
        elif (calls or restricts_harmony) and not options.ignore_eos:
            try:
                grammar = self._make_grammar(options, None, calls, channels, time_limit)
            except RequestError:  # Optional calls can run without a grammar. They are still validated at the end.
                grammar = OutputGrammar()
        else:
            grammar = OutputGrammar()
        if calls is None:
            return SharedRules(grammar, tool_format=None, checked_tools=[])
        return SharedRules(grammar, tool_format=calls.syntax, checked_tools=calls.checked_tools, must_call=must_call)

    def _allowed_calls(self, options: Options, style: CallStyle | None, time_limit: TimeLimit) -> AllowedCalls | None:
        choice = read_tool_choice(options)
        if options.tools and style is None:
            raise RequestError.invalid("tools", "they need a prompt of chat messages")
        if choice is None or style is None:
            return None
        valid = self._tool_checker.valid_schemas(choice, style.syntax, time_limit)
        any_arguments = Schema({"type": "object"})
        return AllowedCalls(
            syntax=style.syntax,
            schemas={function.name: valid.get(function.name, any_arguments) for function in choice.functions},
            checked_tools=list(valid),
            required=choice.required,
            allows_several=choice.allows_several and style.is_native,
        )

    def _endless_grammar(
        self, style: CallStyle | None, calls: AllowedCalls | None, channels: HarmonyChannels, time_limit: TimeLimit
    ) -> OutputGrammar:
        """A grammar that limits a harmony model's thinking and never completes, for `min_tokens` and `ignore_eos`."""
        lark = LarkWriter(self._added_tokens, time_limit)
        turn = HarmonyGrammar(lark, channels).endless_turn(self._end_token_ids(style), may_call=calls is not None)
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
