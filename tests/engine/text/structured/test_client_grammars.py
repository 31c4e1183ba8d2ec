"""vLLM's `structured_outputs.grammar`, in GBNF and in Lark, and the other keys beside it."""

import itertools
import re

import pytest

from chairlift import RequestError
from tests.support.chats import HARMONY_TEMPLATE, tool

USER = [{"role": "user", "content": "Go"}]
TEXTS = ["".join(letters) for length in range(5) for letters in itertools.product("abé\n", repeat=length)]
SUMS = """
    ?sum: NUMBER | "(" sum "+" sum ")"  // It has no rule named start. }
    %import common.NUMBER
    %ignore " "
"""


def with_grammar(side, grammar, **options):
    return side.encode(USER, structured_outputs={"grammar": grammar}, **options)


@pytest.mark.parametrize(("grammar", "pattern"), [
    ('root ::= word "b"\nword ::= [a-b]+', "[ab]+b"),
    ('root ::= ("a" | "ab") "bé"', "(a|ab)bé"),
    ('root ::= "a" root "b" | "é"?', "é?|aé?b|aabb"),
    ('root ::= "a" root | word "\\n"\nword ::= "ab" | [b\\n]*', "a*(ab|[b\n]*)\n"),
    ('  # A "comment"\n  root ::= "\\x61" start-2{1, 2}\n  start-2 ::= [\\u00e9\\-]\n    | .', "(?s)a.{1,2}"),
    ('root ::= gap [^a\\n] "ab"*\ngap ::= | "\\u00e9"', "é?[bé](ab)*"),
], ids=range(6))  # fmt: skip
def test_a_gbnf_grammar_allows_the_same_texts_as_its_regex_in_python(with_template, allows, grammar, pattern):
    side = with_template("mistral_ids")
    request = with_grammar(side, grammar)
    assert [text for text in TEXTS if allows(side, request, text)] == [
        text for text in TEXTS if re.fullmatch(pattern, text)
    ]


def test_a_lark_grammar_holds_the_answer_beside_tools_and_in_harmony(with_template, allows):
    side = with_template("hermes")
    request = with_grammar(side, SUMS, tools=[tool("f")])
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert [allows(side, request, text) for text in ("(1 + (2+3))", call, "(1 + 2", "Hi")] == [True, True, False, False]
    side = with_template(HARMONY_TEMPLATE)
    request = with_grammar(side, SUMS)
    assert [allows(side, request, f"<|channel|>final<|message|>{text}") for text in ("(1+2)", "Hi")] == [True, False]


@pytest.mark.parametrize(("outputs", "words"), [
    ({"grammar": 'start ::= "a"'}, "no rule named root"),
    ({"grammar": "root ::= missing"}, "no rule named missing"),
    ({"grammar": "root ::= \"a\"\nother ::= 'b'"}, "line 2"),
    ({"grammar": 'root ::= ("a"'}, "grammar is not valid"),
    ({"grammar": 'root ::= "\\UFFFFFFFF"'}, "grammar is not valid"),
    ({"grammar": 'root ::= "\\ud800"'}, "grammar is not valid"),
    ({"grammar": "start: missing"}, "missing"),
    ({"grammar": 'start: "a"\n}\nother: %lark {\nstart: "b"'}, "grammar is not valid"),
    ({"grammar": "start: %json {}"}, "structured_outputs.json"),
    ({"grammar": "".join(f"A{n}: A{n + 1}\n" for n in range(2000))}, "more than 1,000 rules"),
    ({"grammar": 'root ::= "a"', "regex": "a"}, "only one"),
    ({"structural_tag": "{}"}, "structural_tag is not supported"),
], ids=lambda value: ascii(value)[:40])  # fmt: skip
def test_what_cannot_be_enforced_is_refused_with_its_cause(with_template, outputs, words):
    with pytest.raises(RequestError, match=f"^structured_outputs: .*{words}"):
        with_template("hermes").encode(USER, structured_outputs=outputs)


def test_the_white_space_in_json_follows_a_pattern_if_there_is_one(with_template, allows):
    side = with_template("hermes")
    texts = ('{"a": 1}', '{"a":1}', '{\n"a":\n1}')
    switches = dict.fromkeys(["disable_any_whitespace", "disable_additional_properties", "disable_fallback"], True)
    for keys, expected in ((switches, [True, False, False]), ({"whitespace_pattern": "\n?"}, [False, True, True])):
        request = side.encode(USER, structured_outputs={"json_object": True, **keys})
        assert [allows(side, request, text) for text in texts] == expected
