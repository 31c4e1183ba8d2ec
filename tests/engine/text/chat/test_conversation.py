"""Conversations as clients send them, on templates that cannot render all of that."""

import typing

import pytest
from openai.types import ReasoningEffort
from transformers.utils.chat_template_utils import render_jinja_template

from chairlift import RequestError, StartError
from chairlift.engine.settings import ReasoningParser, ToolCallParser
from chairlift.engine.text.syntaxes import CALL_SYNTAXES, EFFORTS, THINKING_SYNTAXES
from tests.support.chats import DIALECTS, TextSide, calls_of, tool
from tests.support.checkpoints import TEMPLATE

TOOLS = [tool("weather", {"city": {"type": "string"}})]
EACH = "{% for m in messages %}{{ m.role }}: BODY|{% endfor %}"
PLAIN = EACH.replace("BODY", "{{ m.content }}")
WITH_PARTS = EACH.replace("BODY", "{{ m.content if m.content is string else m.content | join('+', 'text') }}")
PARTS = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def asked(*cities):
    calls = [{"id": city, "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}} for city in cities]
    results = [say("tool", f"Sun in {city}", tool_call_id=city) for city in reversed(cities)]
    return [say("user", "Go"), say("assistant", None, tool_calls=calls), *results]


def refusing(condition):
    return EACH.replace("BODY", "{{ raise_exception('no') if " + condition + " }}{{ m.content }}")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_template_that_ignores_tools_has_them_written_into_the_conversation(with_template, choice):
    side = with_template(TEMPLATE)
    prompt = side.render([say("system", "Be kind."), *asked("Oslo", "Rome")], tools=TOOLS, tool_choice=choice)
    system, _, calls, results, _ = prompt.split("</s>")
    assert system.startswith("<s>system: Be kind.\n\n")
    assert '"description": "The weather."' in system
    assert results.startswith("user: Result of weather: Sun in Oslo\n\nResult of weather: Sun in Rome\n\nNow answer")
    whole = side.parse(side.encode([say("user", "Go")], tools=TOOLS), calls.removeprefix("assistant: "))
    assert calls_of(whole) == [("weather", {"city": "Oslo"}), ("weather", {"city": "Rome"})]


def test_a_longer_conversation_with_written_out_calls_starts_with_the_shorter_ones_prompt(with_template):
    side = with_template(TEMPLATE)
    tools = [*TOOLS, tool("time")]
    shorter = side.render(asked("Oslo"), tools=tools)
    assert "also needs time" in shorter
    assert side.render([*asked("Oslo"), *asked("Rome")[1:], *asked("Bern")], tools=tools).startswith(shorter)


def test_tools_that_may_not_be_called_are_not_described(with_template):
    side = with_template(TEMPLATE)
    assert side.render([say("user", "Go")], tools=TOOLS, tool_choice="none") == side.render([say("user", "Go")])


def test_a_template_that_fails_on_a_tool_has_it_described_instead(with_template):
    picky = "{% for t in tools %}{{ t.function.parameters.items() }}{% endfor %}"
    side = with_template(picky + DIALECTS["hermes"].template)
    assert "nameless_wonder" in side.render(asked("Oslo"), tools=[{"function": {"name": "nameless_wonder"}}])


def test_two_calls_become_two_turns_on_a_template_that_takes_one(with_template):
    turns = with_template("llama").render(asked("Oslo", "Rome"), tools=TOOLS).split("</s>")[2:-1]
    assert [(turn.partition(":")[0], "Oslo" in turn) for turn in turns] == [
        ("assistant", True), ("tool", True), ("assistant", False), ("tool", False),
    ]  # fmt: skip


def test_another_servers_ids_are_shortened_alike_in_the_call_and_its_result(with_template):
    _, _, call, result, _ = with_template("mistral_ids").render(asked("Oslo"), tools=TOOLS).split("</s>")
    assert call.partition("[CALL_ID]")[2][:9] == result.removeprefix("tool:")[:9]


@pytest.mark.parametrize(("template", "expected"), [
    (PLAIN, "system: A|system: B|user: C|assistant: D|system: E|user: F|"),
    (refusing("m.role == 'system' and not loop.first"), "system: A\n\nB|user: C|assistant: D|user: E|user: F|"),
    (EACH.replace("BODY", "{{ m.content if m.role != 'system' or loop.first }}"),
     "system: A\n\nB|user: C|assistant: D|user: E|user: F|"),
    ("{{ (messages | selectattr('role', 'eq', 'system') | list or [{}]) | last | tojson }}"
     + "{{ messages | rejectattr('role', 'eq', 'system') | join('', 'content') }}",
     '{"role": "system", "content": "A\\n\\nB"}CDEF'),
    (refusing("m.role != loop.cycle('user', 'assistant')"), "user: A\n\nB\n\nC|assistant: D|user: E\n\nF|"),
], ids=["any", "one-system", "drops-systems", "last-system", "alternating"])  # fmt: skip
def test_no_system_message_is_refused_or_dropped(with_template, template, expected):
    roles = ["system", "developer", "user", "assistant", "system", "user"]
    assert with_template(template).render(list(map(say, roles, "ABCDEF"))) == expected


def test_parts_go_to_a_template_that_reads_them_and_are_joined_for_another(with_template):
    messages = [say("system", PARTS), say("user", PARTS)]
    assert [with_template(WITH_PARTS).render(messages)] == render_jinja_template([messages], chat_template=WITH_PARTS)[
        0
    ]
    assert with_template(PLAIN).render(messages) == "system: a\nb|user: a\nb|"


@pytest.mark.parametrize(("body", "expected"), [
    ("{{ 'nothing' if m.content is none else m.content }}", "nothing<"), ("{{ m.content }}", "<"),
    ("{{ m.content + '' }}", "<"),
])  # fmt: skip
def test_null_content_beside_calls_stays_null_unless_the_template_would_print_it_or_fail(with_template, body, expected):
    template = DIALECTS["hermes"].template.replace("{{ m.content or '' }}", body)
    assert f"assistant: {expected}tool_call>" in with_template(template).render(asked("Oslo"), tools=TOOLS)


def test_unknown_keys_are_ignored_and_a_refusal_is_text(with_template):
    messages = [
        say("user", [{"type": "input_text", "text": "A", "cache_control": {}}], id="m1", provider_specific_fields={}),
        say("assistant", [{"type": "refusal", "refusal": "No."}]),
        say("assistant", None, refusal="Never."),
    ]
    assert with_template(PLAIN).render(messages) == "user: A|assistant: No.|assistant: Never.|"


@pytest.mark.parametrize("body", ["{{ m.content }}", "{{ m.content | trim }}"])
@pytest.mark.parametrize("option", [{"continue_final_message": True}, {"add_generation_prompt": False}], ids=str)
def test_a_final_message_is_continued_or_closed_as_in_transformers(with_template, body, option):
    template = EACH.replace("BODY", body) + "{{ 'assistant: ' if add_generation_prompt }}"
    messages = [say("user", "Count."), say("assistant", "One, ")]
    expected, _ = render_jinja_template([messages], chat_template=template, **{"add_generation_prompt": False} | option)
    assert [with_template(template).render(messages, **option)] == expected


def test_a_continued_message_is_thinking_only_if_it_has_opened_it(with_template):
    def thinking(content):
        return with_template("hermes").encode([say("assistant", content)], continue_final_message=True).rules.thinking

    assert thinking("<think>So").state == "open"
    assert thinking("<think>So</think>Yes") is thinking("Yes") is None
    with pytest.raises(RequestError, match="continue_final_message"):
        with_template("hermes").encode([say("user", "A")], continue_final_message=True, add_generation_prompt=True)


def test_the_reasoning_effort_reaches_the_template_and_switches_thinking(with_template):
    side = with_template("{{ reasoning_effort }} {{ enable_thinking }}.")
    chat = [say("user", "Go")]
    assert [side.render(chat, reasoning_effort=each) for each in ("high", "none", None)] == [
        "high True.",
        "none False.",
        " .",
    ]
    assert side.render(chat, reasoning_effort="low", chat_template_kwargs={"enable_thinking": False}) == "low False."


def taking_efforts(*efforts):
    check = f"{{{{ raise_exception('no') if enable_thinking and reasoning_effort not in {list(efforts)} }}}}"
    return check + "{{ reasoning_effort }}"


@pytest.mark.parametrize(("taken", "expected"), [
    (("low", "medium", "xhigh"), "low low low medium xhigh xhigh xhigh"),
    (("none", "high"), "none high high high high high high"),
    (("low", "high", "max"), "low low low high high max max"),
], ids=str)  # fmt: skip
def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes(with_template, taken, expected):
    side = with_template(taking_efforts(*taken))
    assert [side.render([say("user", "Go")], reasoning_effort=effort) for effort in EFFORTS] == expected.split()


def test_our_efforts_are_those_of_openais_package_in_its_order():
    assert typing.get_args(typing.get_args(ReasoningEffort)[0]) == EFFORTS


def test_a_role_that_the_template_would_drop_is_refused(with_template):
    messages = [say("user", "A"), say("human", "B")]
    assert with_template(PLAIN).render(messages) == "user: A|human: B|"
    with pytest.raises(RequestError, match="would drop the message with the role 'human'"):
        with_template(EACH.replace("BODY", "{{ m.content if m.role == 'user' }}")).render(messages)


def test_the_parsers_can_be_chosen_by_name(with_template):
    side = with_template("hermes", tool_call_parser="qwen3_coder", reasoning_parser="mistral")
    rules = side.encode(asked("Oslo"), tools=TOOLS).rules
    prompt = side.render(asked("Oslo"), tools=TOOLS)
    assert (rules.tool_format, rules.thinking.syntax) == ("xml", "mistral")
    assert "<function=weather>\n<parameter=city>\nOslo\n</parameter>" in prompt
    assert (
        with_template("mistral_ids", tool_call_parser="mistral").encode(asked("A"), tools=TOOLS).rules.tool_format
        == "mistral_ids"
    )
    assert with_template("hermes", reasoning_parser="none").encode(asked("A")).rules.thinking is None


def test_the_flags_name_exactly_the_syntaxes_that_there_are(tiny):
    assert set(typing.get_args(ToolCallParser)) == {name for each in CALL_SYNTAXES.values() for name in each.parsers}
    thinking = {name for each in THINKING_SYNTAXES.values() for name in each.parsers}
    assert set(typing.get_args(ReasoningParser)) == {*thinking, "none"}
    with pytest.raises(StartError, match="needs the tokens <think>"):
        TextSide(tiny, reasoning_parser="qwen3")
