"""Schemas as pydantic and zod write them: held by the grammar where it can, and otherwise checked at the end."""

import enum
import json
from pathlib import Path
from typing import Annotated, Literal

import pydantic
import pytest

from chairlift import RequestError
from tests.support.chats import DIALECTS, tool

USER = [{"role": "user", "content": "Go"}]
Colour = enum.StrEnum("Colour", ["red", "blue"])


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Everything(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(regex_engine="python-re")
    tags: set[int] = set()
    counts: dict[Colour, int] = {}
    names: dict[Annotated[str, pydantic.Field(max_length=2)], int] = {}
    path: Path = Path()
    password: Annotated[str, pydantic.Field(pattern=r"^(?=.*\d).+$")] = "1"
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")] = Cat(kind="cat")
    pair: tuple[int, str] = (0, "")


def answering(side, schema):
    return side.encode("Go", response_format={"type": "json_schema", "json_schema": {"schema": schema}})


A, B = ({"properties": {key: {"type": "integer"}}} for key in "ab")
OBJECT = {"type": "object"}


@pytest.mark.parametrize(("schema", "right", "wrong"), [
    (Cat.model_json_schema(), {"kind": "cat"}, {"kind": "cat", "more": 1}),
    (Dog.model_json_schema(), {"kind": "dog", "friend": {"kind": "dog"}},
     {"kind": "dog", "friend": {"kind": "dog", "x": 1}}),
    (Everything.model_json_schema(), {"counts": {"red": 1}, "path": "a/b"}, {"counts": {"green": 1}}),
    (OBJECT | A | {"additionalProperties": True}, {"a": 1, "z": 1}, {"a": "x"}),
    (OBJECT | A | {"required": ["z"]}, {"a": 1, "z": 1}, {"z": 1, "y": 1}),
    (OBJECT | {"allOf": [{"$ref": "#/$defs/a"}, B], "$defs": {"a": A}}, {"a": 1, "b": 2}, {"a": 1, "c": 2}),
    (OBJECT | A | {"anyOf": [B, {"required": ["a"]}]}, {"a": 1, "b": 2}, {"a": 1, "c": 2}),
    (OBJECT | {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/properties/a"}}}, {"b": 1}, {"b": "x"}),
    (OBJECT | {"properties": {"format": {"type": "integer"}, "not": {"type": "null"}}}, {"format": 1}, {"not": 1}),
    (OBJECT, {"any": [1]}, [1]),
], ids=lambda value: str(value)[-40:])  # fmt: skip
def test_the_grammar_allows_the_listed_keys_and_no_others(with_template, allows, schema, right, wrong):
    side = with_template("hermes")
    assert allows(side, answering(side, schema), json.dumps(right))
    assert not allows(side, answering(side, schema), json.dumps(wrong))


@pytest.mark.parametrize(("right", "wrong"), [
    ({"tags": [1, 2]}, {"tags": [1, 1]}), ({"names": {"ab": 1}}, {"names": {"abc": 1}}),
    ({"password": "a1"}, {"password": "ab"}),
], ids=str)  # fmt: skip
def test_what_the_grammar_cannot_hold_is_checked_at_the_end_by_the_propertys_name(with_template, allows, right, wrong):
    side = with_template("hermes")
    request = answering(side, Everything.model_json_schema())
    assert allows(side, request, json.dumps(right))
    assert side.parse(request, json.dumps(right)).text == json.dumps(right)
    with pytest.raises(RequestError, match=f"^response_format: .* at {next(iter(wrong))}: "):
        side.parse(request, json.dumps(wrong))
    assert side.parse(request, json.dumps(wrong), finish_reason="length").finish_reason == "length"


@pytest.mark.parametrize("name", DIALECTS)
def test_every_syntax_has_a_grammar_for_such_a_schema(with_template, allows, name):
    side = with_template(name)
    tools = [
        {"type": "function", "function": {"name": "f", "strict": True, "parameters": model.model_json_schema()}}
        for model in (Everything, Dog)
    ]
    for each in (*tools, tool("g", {"anything": True})):
        assert not allows(side, side.encode(USER, tools=[each], tool_choice="required"), "Hi")
        assert not allows(side, side.encode(USER, tools=[each], response_format={"type": "json_object"}), "Hi")
        assert allows(side, side.encode(USER, tools=[each]), "Hi")


@pytest.mark.parametrize("name", ["hermes", "xml", "gemma4"])
@pytest.mark.parametrize("schema", [{"type": "dict"}, {"$ref": "#/nowhere"}, 7, {"$ref": "#/properties/a"}], ids=str)
def test_a_faulty_schema_is_refused_only_where_calls_must_be_held_to_it(with_template, allows, name, schema):
    side = with_template(name)
    tools = [tool("f", {"a": schema})]
    assert allows(side, side.encode(USER, tools=tools), "Hi")
    with pytest.raises(RequestError, match=r"^tools: the schema of f is not valid"):
        side.encode(USER, tools=tools, tool_choice="required")


def test_a_reference_is_never_fetched(with_template):
    with pytest.raises(RequestError, match="not a part of it"):
        answering(with_template("hermes"), {"$ref": "file:///schema.json"})


def test_a_pattern_that_backtracks_without_end_is_given_up(with_template):
    side = with_template("hermes")
    with pytest.raises(RequestError, match=r"^response_format"):
        side.parse(answering(side, {"type": "string", "pattern": r"^(?=a)(a+)+\1$"}), json.dumps("a" * 60 + "!"))


def test_allowed_tools_narrow_the_choice(with_template, allows):
    side = with_template("hermes")
    tools = [tool("f"), tool("g")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"function": {"name": "g"}}]}}
    request = side.encode(USER, tools=tools, tool_choice=choice)
    calls = [f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call>' for name in "fg"]
    assert [allows(side, request, text) for text in (*calls, "Hi")] == [False, True, False]


def test_a_misfit_is_found_deep_in_an_answer_and_quickly_in_a_schema_that_branches_at_every_level(with_template):
    side = with_template("hermes")
    unique = {"type": "array", "uniqueItems": True}
    nested = {"properties": {"a/b": {"items": {"$ref": "#/$defs/d"}}}, "$defs": {"d": {"properties": {"c": unique}}}}
    with pytest.raises(RequestError, match=r"at a/b\.1\.c: \[1, 1\]"):
        side.parse(answering(side, nested), '{"a/b": [{"c": [1]}, {"c": [1, 1]}]}')
    branching = {"anyOf": [unique | {"items": {"$ref": "#"}, "minItems": least} for least in (0, 1)]}
    with pytest.raises(RequestError, match="at the top level"):
        side.parse(answering(side, branching), "[" * 50 + "1" + "]" * 50)


def test_a_schema_that_doubles_at_every_reference_is_refused(with_template):
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(30)} | {"30": OBJECT}
    with pytest.raises(RequestError, match="more than 100,000 parts"):
        answering(with_template("hermes"), {"$ref": "#/$defs/0", "$defs": doubling})


@pytest.mark.parametrize("last", [OBJECT, {"items": {"$ref": "#/$defs/0"}}], ids=["chain", "cycle"])
def test_a_schema_whose_references_would_overflow_the_stack_is_refused(with_template, last):
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(600)} | {"600": last}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain}
    with pytest.raises(RequestError, match="nested more than 1,000 deep"):
        answering(with_template("hermes"), schema)
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with pytest.raises(RequestError, match="nested more than 1,000 deep"):
        with_template("hermes").encode(USER, tools=tools, tool_choice="required")


def test_a_call_of_a_tool_with_a_faulty_schema_is_still_parsed(with_template):
    side = with_template("xml")
    request = side.encode(USER, tools=[tool("f", {"a": {"$ref": "#/nowhere"}})])
    assert (
        side.parse(request, "<function=f>\n<parameter=a>\nx\n</parameter>\n</function>").tool_calls[0].arguments
        == '{"a": "x"}'
    )
