import json

import pytest

from chairlift import RequestError
from chairlift.engine.text import syntaxes
from chairlift.engine.text.structured.grammar_check import GrammarChecker
from chairlift.engine.text.syntaxes import CallSyntax, ThinkingSyntax
from chairlift.engine.text.tool_calls.bodies import NamedBody
from chairlift.engine.text.tool_calls.json_arguments import JsonArguments
from tests.support.chats import Dialect, calls_of, tool

USER = [{"role": "user", "content": "Go"}]


def as_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema}}


@pytest.fixture
def checked_grammars(monkeypatch):
    grammars = []
    original = GrammarChecker.find_fault

    def recorded(checker, grammar):
        grammars.append(grammar)
        return original(checker, grammar)

    monkeypatch.setattr(GrammarChecker, "find_fault", recorded)
    return grammars


def test_requests_with_one_schema_share_its_reading_and_its_grammar(with_template, checked_grammars):
    side = with_template("hermes")
    form = as_format({"enum": [f"value{number}" for number in range(15_000)]})
    first, *others = [side.encode(f"Prompt {seed}", response_format=form, seed=seed) for seed in range(20)]
    assert all(other.options.response_format is first.options.response_format for other in others)
    assert all(other.rules.grammar is first.rules.grammar for other in others)
    assert len(checked_grammars) == 1


def test_requests_with_the_same_tools_still_get_rules_of_their_own(with_template):
    side = with_template("hermes")
    tools = [tool("f")]
    variants = [{}, {"parallel_tool_calls": False}, {"tool_choice": "required"}]
    assert len({side.encode(USER, tools=tools, **options).rules.grammar for options in variants} - {None}) == 3
    for options in ({"min_tokens": 1}, {"ignore_eos": True}):
        rules = side.encode(USER, tools=tools, **options).rules
        assert (rules.grammar, rules.checked_tools) == (None, ["f"])
    with pytest.raises(RequestError, match="they need a prompt of chat messages"):
        side.encode("Go", tools=tools)


UNSATISFIABLE = {"type": "string", "minLength": 3, "maxLength": 1}
FAULTY = {
    "a broken regex": ("structured_outputs", {"structured_outputs": {"regex": "(("}}),
    "a regex that fails at the first mask": ("structured_outputs", {"structured_outputs": {"regex": r"[^\s\S]"}}),
    "an unsatisfiable schema": ("response_format", {"response_format": as_format(UNSATISFIABLE)}),
    "one beside tools": ("response_format", {"response_format": as_format(UNSATISFIABLE), "tools": [tool("f")]}),
}


@pytest.mark.parametrize(("field", "options"), FAULTY.values(), ids=FAULTY)
def test_a_faulty_grammar_is_refused_at_once_and_checked_only_once(with_template, checked_grammars, field, options):
    for _ in range(2):
        with pytest.raises(RequestError, match=f"^{field}: ") as caught:
            with_template("hermes").encode(USER, **options)
        assert (caught.value.field, caught.value.code) == (field, "invalid_request")
    assert len(checked_grammars) == 1


def test_a_grammar_may_name_only_the_tokens_that_the_model_has():
    checker = GrammarChecker(vocab_size=300)
    assert not checker.find_fault("start: <[299]>")
    assert "too large" in checker.find_fault("start: <[300]>")


@pytest.mark.parametrize(("divisor", "is_enforced"), [(3600, True), (0.25, True), (999_983, False)])
def test_a_large_divisor_is_checked_at_the_end_and_not_by_the_grammar(with_template, allows, divisor, is_enforced):
    side = with_template("hermes")
    request = side.encode("Go", response_format=as_format({"type": "number", "multipleOf": divisor}))
    assert allows(side, request, json.dumps(3 * divisor))
    assert allows(side, request, "7.13") != is_enforced
    if not is_enforced:
        with pytest.raises(RequestError, match="does not fit its schema"):
            side.parse(request, "7.13")


def test_a_new_syntax_needs_only_its_description(with_template, allows, monkeypatch):
    body = NamedBody(opening="", after_name="(", arguments=JsonArguments(), closing=")")
    call_syntax = CallSyntax(parsers=("new",), start="@run ", body=body, end=";")
    thinking_syntax = ThinkingSyntax(parsers=("new",), start="[ARGS]", end="[CALL_ID]")
    monkeypatch.setitem(syntaxes.CALL_SYNTAXES, "new", call_syntax)
    monkeypatch.setitem(syntaxes.THINKING_SYNTAXES, "new", thinking_syntax)
    dialect = Dialect("@run {{ f.name }}({{ f.arguments | tojson }});", "[ARGS]{{ m.reasoning_content }}[CALL_ID]")
    side = with_template(dialect.template)

    request = side.encode(USER, tools=[tool("f", {"a": {"type": "integer"}})])
    assert allows(side, request, 'Yes. @run f({"a": 1});')
    assert not allows(side, request, 'Yes. @run f({"a": "1"});')
    whole = side.parse(request, '[ARGS]Hm.[CALL_ID]Yes. @run f({"a": 1});')
    assert (whole.reasoning, whole.text, calls_of(whole)) == ("Hm.", "Yes.", [("f", {"a": 1})])
