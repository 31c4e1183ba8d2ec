"""The format that a request requires of its answer, from OpenAI's `response_format` or vLLM's `structured_outputs`."""

import json
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import Meta, Struct, structs

from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.protocol import Options
from chairlift.engine.text.limits import MAX_PATTERN_CHARACTERS, too_large
from chairlift.engine.text.options import convert_option
from chairlift.engine.text.structured.client_grammars import as_lark
from chairlift.engine.text.structured.lark import LarkWriter, either, regex
from chairlift.engine.text.structured.schemas import SCHEMA_FAULTS, Schema
from chairlift.engine.text.structured.validation import Validator


class JsonSchemaField(Struct):
    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaField | None = None


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    whitespace_pattern: Annotated[str, Meta(max_length=256)] | None = None
    # These three are accepted and ignored. White space is always fixed, unlisted keys are always forbidden, and
    # there is no other grammar backend to fall back to.
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None
    disable_fallback: bool | None = None


class AnswerGrammar(NamedTuple):
    expression: str  # In Lark, llguidance's grammar language.
    checked_schema: str | None = None  # The JSON schema to validate the answer with, if the grammar enforces only part.


def read_answer_form(options: Options) -> StructuredOutputs | None:
    """The required form, with exactly one of `json`, `regex`, `choice` and `grammar` set. None for free text."""
    outputs = convert_option("structured_outputs", options.structured_outputs or {}, StructuredOutputs)
    response = convert_option("response_format", options.response_format or {"type": "text"}, ResponseFormat)
    if (response.type == "json_schema") != (response.json_schema is not None):
        raise RequestError.invalid("response_format", "the type json_schema and the field json_schema go together")
    if outputs.structural_tag:
        problem = "structural_tag is not supported; use tools, or write the tags as a grammar"
        raise RequestError.invalid("structured_outputs", problem)
    forms = []
    if outputs.json is not None:
        forms.append(StructuredOutputs(json=outputs.json))
    if outputs.json_object:
        forms.append(StructuredOutputs(json={"type": "object"}))
    if outputs.regex is not None:
        forms.append(StructuredOutputs(regex=outputs.regex))
    if outputs.choice:
        forms.append(StructuredOutputs(choice=outputs.choice))
    if outputs.grammar is not None:
        forms.append(StructuredOutputs(grammar=outputs.grammar))
    if response.json_schema:
        forms.append(StructuredOutputs(json=response.json_schema.schema))
    if response.type == "json_object":
        forms.append(StructuredOutputs(json={"type": "object"}))
    if len(forms) > 1:
        problem = "give only one of json, regex, choice, grammar and response_format"
        raise RequestError.invalid("structured_outputs", problem)
    return structs.replace(forms[0], whitespace_pattern=outputs.whitespace_pattern) if forms else None


def answer_grammar(form: StructuredOutputs, field: str, lark: LarkWriter) -> AnswerGrammar:
    for name, text in (("regex", form.regex), ("grammar", form.grammar)):
        if text and len(text) > MAX_PATTERN_CHARACTERS:
            raise too_large(field, f"its {name} has more than {MAX_PATTERN_CHARACTERS:,} characters")
    if form.grammar is not None:
        try:
            return AnswerGrammar(lark.rule(f"%lark {{\n{as_lark(form.grammar)}\n}}"))
        except (ValueError, OverflowError) as error:
            raise RequestError.invalid(field, f"its grammar is not valid: {first_line(error)}") from None
    try:
        if form.regex is not None:
            return AnswerGrammar(regex(form.regex))
        if form.choice:
            return AnswerGrammar(either(map(lark.text, form.choice)))
        root: Any = json.loads(form.json) if isinstance(form.json, str) else form.json
        schema = Schema(root)
        expression = lark.json(schema, root, form.whitespace_pattern)
        if lark.is_exact:
            return AnswerGrammar(expression)
        Validator(schema)  # Raises ValueError now, before generation, if the schema is not valid.
        return AnswerGrammar(expression, checked_schema=json.dumps(root))
    except SCHEMA_FAULTS as error:
        raise RequestError.invalid(field, f"its schema is not valid: {first_line(error)}") from None
