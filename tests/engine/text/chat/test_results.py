"""Tool results reach the template behind their calls, in whatever order and form a client sends them."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from tests.support.chats import DIALECTS, TEXT_AFTER_RESULTS

USER = {"role": "user", "content": "Go"}
CITIES = ["Bergen123", "Porto1234", "Rome12345"]  # Each is also the id of its call.
BERGEN, PORTO, _ = CITIES
WITHOUT_IDS = DIALECTS["hermes"].template.replace("{{ m.tool_call_id }}", "")


def asked(*cities):
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in cities]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(city):
    return {"role": "tool", "tool_call_id": city, "content": f"Sun in {city}"}


def by_transformers(template, messages):
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    (text,), _ = render_jinja_template([messages], chat_template=template, add_generation_prompt=True, **tokens)
    return text


@pytest.mark.parametrize("name", [name for name in DIALECTS if name != "llama"])
@settings(max_examples=10, phases=[Phase.generate])
@given(sent=st.permutations([*map(result, CITIES), USER]), one_message=st.booleans())
def test_results_in_any_order_render_as_transformers_renders_them_in_order(with_template, name, sent, one_message):
    asking = [asked(*CITIES)] if one_message else list(map(asked, CITIES))
    expected = by_transformers(DIALECTS[name].template, [USER, asked(*CITIES), *map(result, CITIES), USER])
    assert with_template(name).render([USER, *asking, *sent]) == expected


def test_a_missing_result_does_not_let_the_next_one_take_its_place(with_template):
    prompt = with_template(WITHOUT_IDS).render([USER, asked(*CITIES), result(PORTO)])
    assert prompt.endswith(f"tool: This call has no result.</s>tool: Sun in {PORTO}</s>assistant: ")


def test_results_without_ids_are_paired_by_their_tools_name_and_else_by_position(with_template):
    asking = {"role": "assistant", "tool_calls": [{"function": {"name": name}} for name in "fgh"]}
    results = [{"role": "tool", "content": "1"}, {"role": "tool", "content": "2"}]
    prompt = with_template(WITHOUT_IDS).render([USER, asking, *results, {"role": "tool", "name": "f", "content": "3"}])
    assert prompt.endswith("tool: 3</s>tool: 1</s>tool: 2</s>assistant: ")


def test_a_late_result_names_its_call_and_comes_after_the_results_that_are_due(with_template):
    prompt = with_template(WITHOUT_IDS).render([USER, asked(BERGEN), USER, asked(PORTO), result(BERGEN), result(PORTO)])
    late = f'Result of the earlier call weather {{"city": "{BERGEN}"}}: Sun in {BERGEN}'
    assert prompt.endswith(f"tool: Sun in {PORTO}</s>tool: {late}</s>assistant: ")


def test_a_result_with_no_call_becomes_the_users_only_if_the_template_would_drop_it(with_template):
    messages = [USER, {"role": "assistant", "content": "I will look."}, result(PORTO)]
    assert with_template(WITHOUT_IDS).render(messages) == by_transformers(WITHOUT_IDS, messages)
    assert with_template(TEXT_AFTER_RESULTS).render(messages).endswith(f"user: Result of a call: Sun in {PORTO}|")


def test_the_older_form_of_a_call_and_its_result_renders_as_the_newer(with_template):
    function = asked(PORTO)["tool_calls"][0]["function"]
    answered = {"role": "function", "name": "weather", "content": f"Sun in {PORTO}"}
    prompt = with_template(WITHOUT_IDS).render([USER, {"role": "assistant", "function_call": function}, answered])
    assert prompt == by_transformers(WITHOUT_IDS, [USER, asked(PORTO), result(PORTO)])
