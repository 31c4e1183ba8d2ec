"""Works out the form of a request's output: its grammar, its thinking, and how it calls tools."""

import json
from typing import Annotated, Any, Literal

import llguidance
import msgspec
from msgspec import Meta, Struct
from tokenizers import Tokenizer

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Rules, Thinking
from chairlift.engine.protocol import Options
from chairlift.engine.text.chat import Tool
from chairlift.engine.text.tool_formats import TOOL_FORMATS, ToolFormat

MAX_GRAMMAR_BYTES = 256 << 10
THINK, END_THINK = "<think>", "</think>"
# With free white space, a weak model can fill its whole answer with it.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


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


def read(options: Options, field: str, kind: Any) -> Any:
    try:
        return msgspec.convert(getattr(options, field), kind)
    except msgspec.ValidationError as error:
        raise RequestError.invalid(field, error) from None


class LarkWriter:
    def __init__(self, added_tokens: dict[str, int]) -> None:
        self._added, self._rules = added_tokens, ["ANY_TEXT: /(?s:.*)/"]

    def text(self, text: str) -> str:
        return f"<[{self._added[text]}]>" if text in self._added else json.dumps(text, ensure_ascii=False)

    def json(self, schema: dict[str, Any]) -> str:
        return self._rule("", f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE})}")

    def through(self, marker: str) -> str:
        return self._rule("[lazy]", f"ANY_TEXT {self.text(marker)}")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules, ""])

    def _rule(self, attributes: str, body: str) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name


class RuleMaker:
    def __init__(self, tokenizer: Tokenizer, template: str, end_tokens: list[int]) -> None:
        self._added = {entry.content: token for token, entry in tokenizer.get_added_tokens_decoder().items()}
        self._end_tokens = end_tokens
        self._can_think = THINK in self._added and END_THINK in self._added and END_THINK in template
        self._tool_format = next((name for name, form in TOOL_FORMATS.items() if form.sign in template), None)

    def make(self, options: Options, chat_text: str | None) -> Rules:
        """`chat_text` is the rendered prompt, if the request is a chat."""
        tool_format, lark = self._choose_tool_format(options, chat_text), LarkWriter(self._added)
        must_call = options.tool_choice not in ("auto", "none")
        field = "tools" if must_call else "structured_outputs" if options.structured_outputs else "response_format"
        try:
            start = calls(options, TOOL_FORMATS[tool_format], lark) if tool_format and must_call else None
            start = start or answer(options, lark)
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            raise RequestError.invalid(field, f"its schema is not valid: {error}") from None
        if start and tool_format and not must_call:
            start = f"{start} | {calls(options, TOOL_FORMATS[tool_format], lark)}"
        grammar = start and lark.grammar(start)
        if grammar and len(grammar) > MAX_GRAMMAR_BYTES:
            raise RequestError.invalid(field, f"it is over the limit of {MAX_GRAMMAR_BYTES >> 10} KiB", "too_large")
        if grammar and (options.min_tokens or not self._end_tokens):
            raise RequestError.invalid(field, "a grammar needs a model with an end token, and no min_tokens")
        ends = [*options.stop_token_ids, *(() if options.ignore_eos and not grammar else self._end_tokens)]
        return Rules(ends, grammar, self._thinking(chat_text), tool_format)

    def _choose_tool_format(self, options: Options, chat_text: str | None) -> str | None:
        read(options, "tools", list[Tool])
        if not options.tools and options.tool_choice not in ("auto", "none"):
            raise RequestError.invalid("tool_choice", "it needs tools")
        if options.tools and chat_text is None:
            raise RequestError.invalid("tools", "they need a prompt of chat messages")
        if not options.tools or options.tool_choice == "none":
            return None
        if options.tool_choice == "auto" and not self._tool_format:
            problem = (
                "this model's chat template has no known format for tool calls, so a call must be required or named"
            )
            raise RequestError.invalid("tool_choice", problem)
        return self._tool_format or "llama"

    def _thinking(self, chat_text: str | None) -> Thinking | None:
        if not self._can_think or chat_text is None or chat_text.rstrip().endswith(END_THINK):
            return None
        opened = chat_text.rstrip().endswith(THINK)
        return Thinking(self._added[THINK], self._added[END_THINK], "open" if opened else "possible")


def calls(options: Options, form: ToolFormat, lark: LarkWriter) -> str:
    functions = [tool.function for tool in read(options, "tools", list[Tool])]
    named = isinstance(options.tool_choice, dict) and read(options, "tool_choice", Tool).function.name
    if named and not (functions := [function for function in functions if function.name == named]):
        raise RequestError.invalid("tool_choice", f"there is no tool {named}")
    call = f"({' | '.join(form.grammar(function, lark) for function in functions)})"
    several = form.separator and options.parallel_tool_calls and not named
    return f"{call} ({lark.text(form.separator or '')} {call})*" if several else call


def answer(options: Options, lark: LarkWriter) -> str | None:
    wanted: StructuredOutputs = read(options, "structured_outputs", StructuredOutputs | None) or StructuredOutputs()
    form: ResponseFormat = read(options, "response_format", ResponseFormat | None) or ResponseFormat("text")
    if (form.type == "json_schema") != bool(form.json_schema):
        raise RequestError.invalid("response_format", "the type json_schema and the field json_schema go together")
    schemas = [json.loads(wanted.json) if isinstance(wanted.json, str) else wanted.json]
    schemas += [form.json_schema and form.json_schema.schema]
    schemas += [{"type": "object"}] * (bool(wanted.json_object) + (form.type == "json_object"))
    forms = [lark.json(schema) for schema in schemas if schema is not None]
    if wanted.regex is not None:
        forms.append(f"/{llguidance.regex_to_lark(wanted.regex, 'd')}/")
    if wanted.choice:
        forms.append(" | ".join(map(lark.text, wanted.choice)))
    if len(forms) > 1:
        raise RequestError.invalid("structured_outputs", "give only one of json, regex, choice and response_format")
    return forms[0] if forms else None
