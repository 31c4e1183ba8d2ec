"""Earlier thinking and results are given to a template in the way that it takes them."""

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chats import DIALECTS, TEXT_AFTER_RESULTS, tool

USER = {"role": "user", "content": "Go"}
CALL = {"id": "abcdefghi", "function": {"name": "f", "arguments": {}}}
ASKED = {"role": "assistant", "content": "Plan A or B?", "tool_calls": [CALL]}
ANSWER = {"role": "assistant", "content": "It snows."}
RESULT = {"role": "tool", "tool_call_id": "abcdefghi", "content": "Snow"}
THINKING_IN_PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ '[THINK]' + part.thinking + '[/THINK]' if part.type == 'thinking' else part.text }}{% endfor %}{% endif %}"
)
NO_USER_AFTER_RESULT = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' and not loop.first "
    "and loop.previtem.role == 'tool' %}{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("text", [None, "Wait."])
def test_thinking_becomes_a_part_of_the_content_if_the_template_looks_there(with_template, text):
    template = DIALECTS["mistral_ids"].template.replace("{{ m.content or '' }}", THINKING_IN_PARTS)
    asked = {"role": "assistant", "content": text, "reasoning": "Hm.", "tool_calls": [CALL]}
    history = with_template(template).render([USER, asked, RESULT], tools=[tool("f")])
    assert f"[THINK]Hm.[/THINK]{text or ''}[TOOL_CALLS]f" in history


def test_a_template_that_would_print_the_parts_is_not_given_thinking_as_one(with_template):
    asked = {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": [CALL]}
    assert "assistant: Wait.[TOOL_CALLS]f" in with_template("mistral_ids").render([USER, asked, RESULT])


def test_text_that_the_template_would_write_after_the_last_results_joins_the_thinking(with_template):
    history = with_template(TEXT_AFTER_RESULTS).render([USER, ASKED, RESULT])
    assert history.endswith("<|channel>thought\nPlan A or B?\n<channel|><|tool_call>call:f{}<tool_call|>Snow")


@pytest.mark.parametrize("later", [[USER], [ANSWER, USER]], ids=["at once", "after an answer"])
def test_once_the_user_has_spoken_such_a_template_renders_the_text_as_in_transformers(with_template, later):
    messages = [USER, ASKED, RESULT, *later]
    history = with_template(TEXT_AFTER_RESULTS).render(messages)
    assert [history] == render_jinja_template([messages], chat_template=TEXT_AFTER_RESULTS)[0]
    assert "Plan A or B?" in history


@pytest.mark.parametrize(("later", "answer"), [([USER], "Plan A or B?"), ([ANSWER, USER], "Plan A or B?\n\nIt snows.")])
def test_text_that_the_template_would_drop_beside_calls_begins_the_answer(with_template, later, answer):
    template = DIALECTS["mistral"].template.replace("m.content or ''", "m.content if not m.tool_calls")
    history = with_template(NO_USER_AFTER_RESULT + template).render([USER, ASKED, RESULT, *later])
    assert f"Snow</s>assistant: {answer}</s>user: Go" in history


def test_a_system_message_that_the_template_would_drop_before_a_result_becomes_the_users(with_template):
    shown = "m.content if m.content and (m.role != 'system' or messages[-1].role == 'user')"
    side = with_template(DIALECTS["mistral"].template.replace("m.content or ''", shown))
    system = {"role": "system", "content": "Be kind."}
    assert "system: Be kind." in side.render([system, USER])
    assert "user: Be kind." in side.render([system, USER, ASKED, RESULT])


@pytest.mark.parametrize(("rule", "between"), [("", ""), (NO_USER_AFTER_RESULT, "assistant: Done.</s>")])
def test_a_user_may_speak_after_a_result_even_if_roles_must_alternate(with_template, rule, between):
    side = with_template(rule + DIALECTS["mistral"].template)
    history = side.render([USER, {"role": "assistant", "tool_calls": [CALL]}, RESULT, USER], tools=[tool("f")])
    assert f"Snow</s>{between}user: Go" in history
