"""Works out the form of a request's output: its grammar, its thinking, and how it calls tools."""

import functools
import json
from typing import Annotated, Any, Literal

import llguidance
from msgspec import Meta, Struct
from tokenizers import Tokenizer

from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.messages import Rules, Thinking
from chairlift.engine.protocol import Options
from chairlift.engine.text.chat.templates import Chat
from chairlift.engine.text.structured.lark import LarkWriter, either, regex
from chairlift.engine.text.structured.schemas import Schema
from chairlift.engine.text.structured.validation import make_validator
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, THINKING_SYNTAXES
from chairlift.engine.text.tool_calls.grammar import CallGrammar
from chairlift.engine.text.tool_calls.tools import ToolChoice, read_option, read_tool_choice

MAX_GRAMMAR_BYTES = 256 << 10
BAD_SCHEMA = (TypeError, AttributeError, ValueError, LookupError, OverflowError, RecursionError)
ANY_OBJECT = {"type": "object"}


class NamedSchema(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None


class RuleMaker:
    def __init__(self, tokenizer: Tokenizer, eos_token_ids: list[int]) -> None:
        self._added = {entry.content: token for token, entry in tokenizer.get_added_tokens_decoder().items()}
        self._eos_token_ids = eos_token_ids
        blank_lines = [tokenizer.encode(text, add_special_tokens=False).ids for text in ("\n", "\n\n")]
        self._line_breaks = sorted({ids[-1] for ids in blank_lines if ids})
        self._fault_in_tool = functools.lru_cache(256)(self._find_fault_in_tool)

    def make(self, options: Options, chat: Chat | None) -> Rules:
        choice, lark = read_tool_choice(options), LarkWriter(self._added)
        if options.tools and chat is None:
            raise RequestError.invalid("tools", "they need a prompt of chat messages")
        must_call = bool(choice and choice.required)
        field = "tools" if must_call else options.answer_field
        answer, unheld_schema = (None, None) if must_call else answer_grammar(options, lark)
        forms, checked_tools = [answer] if answer else [], []
        if choice and chat:
            schemas = self._tool_schemas(choice, chat.call_syntax)
            checked_tools = [name for name, schema in schemas.items() if schema.root is not ANY_OBJECT]
            calls = CallGrammar(CALL_SYNTAXES[chat.call_syntax], schemas, choice.several and chat.knows_calls, lark)
            forms.append(calls.required() if must_call or answer else calls.optional())
        grammar = lark.grammar(" | ".join(forms)) if forms else None
        if grammar and (refusal := self._refuse_grammar(grammar, options, field)):
            if must_call or answer:
                raise refusal
            grammar = None  # Calls are then only checked at the end.
        if options.ignore_eos and not (must_call or answer):
            grammar = None  # It could not end.
        ends = [*options.stop_token_ids, *(() if options.ignore_eos and not grammar else self._eos_token_ids)]
        return Rules(
            eos_token_ids=ends,
            grammar=grammar,
            thinking=self._thinking(chat),
            tool_format=chat.call_syntax if choice and chat else None,
            checked_tools=checked_tools,
            checked_answer=unheld_schema,
        )

    def _refuse_grammar(self, grammar: str, options: Options, field: str) -> RequestError | None:
        if len(grammar) > MAX_GRAMMAR_BYTES:
            return RequestError.invalid(field, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 10} KiB", "too_large")
        if options.min_tokens or not self._eos_token_ids:
            return RequestError.invalid(field, "a grammar needs a model with an end token, and no min_tokens")
        return None

    def _tool_schemas(self, choice: ToolChoice, syntax: str) -> dict[str, Schema]:
        """Other servers never read the schema of a tool that is only offered, so a faulty one allows any arguments."""
        schemas = {}
        for function in choice.functions:
            try:
                fault = self._fault_in_tool(json.dumps(function.schema.root), syntax)
            except BAD_SCHEMA as error:
                fault = first_line(error)
            if fault and (choice.required or function.strict):
                raise RequestError.invalid("tools", f"the schema of {function.name} is not valid: {fault}")
            schemas[function.name] = Schema(ANY_OBJECT) if fault else function.schema
        return schemas

    def _find_fault_in_tool(self, schema_json: str, syntax: str) -> str | None:
        """An agent sends the same tools at every turn, so the answers are kept."""
        schema, lark = Schema(json.loads(schema_json)), LarkWriter({})
        make_validator(schema.root)
        grammar = lark.grammar(CALL_SYNTAXES[syntax].body.grammar("name", schema, lark))
        return first_line(llguidance.LLMatcher.validate_grammar(grammar)) or None

    def _thinking(self, chat: Chat | None) -> Thinking | None:
        if not (chat and chat.thinking_syntax and chat.thinking_state):
            return None
        syntax = THINKING_SYNTAXES[chat.thinking_syntax]
        start, end = self._added[syntax.start], self._added[syntax.end]
        return Thinking(start, end, chat.thinking_state, chat.thinking_syntax, self._line_breaks)


def answer_grammar(options: Options, lark: LarkWriter) -> tuple[str | None, str | None]:
    """The expression for the answer if it has a form, and its schema if the grammar holds only a part of that."""
    wanted = read_option("structured_outputs", options.structured_outputs or {}, StructuredOutputs)
    form = read_option("response_format", options.response_format or {"type": "text"}, ResponseFormat)
    if (form.type == "json_schema") != bool(form.json_schema):
        raise RequestError.invalid("response_format", "the type json_schema and the field json_schema go together")
    schemas = [wanted.json, form.json_schema and form.json_schema.schema]
    schemas += [ANY_OBJECT for asked in (wanted.json_object, form.type == "json_object") if asked]
    given = [each for each in (*schemas, wanted.regex, wanted.choice) if each is not None]
    if len(given) > 1:
        raise RequestError.invalid("structured_outputs", "give only one of json, regex, choice and response_format")
    try:
        if wanted.regex is not None:
            return regex(wanted.regex), None
        if wanted.choice:
            return either(map(lark.text, wanted.choice)), None
        if not given:
            return None, None
        schema = Schema(json.loads(given[0]) if isinstance(given[0], str) else given[0])
        expression = lark.json(schema.for_grammar(schema.root))
        if schema.fully_held:
            return expression, None
        make_validator(schema.root)
        return expression, json.dumps(schema.root)
    except BAD_SCHEMA as error:
        raise RequestError.invalid(options.answer_field, f"its schema is not valid: {first_line(error)}") from None
