"""gpt-oss's messages. Thinking, the answer and calls are parsed, held to the grammar, and rendered back."""

import json
import shutil

import jsonschema
import llguidance
import openai
import pytest

from chairlift import StartError, launch
from tests.support.chats import HARMONY_TEMPLATE, TextSide, as_message, calls_of, teach_markers, tool
from tests.support.checkpoints import END

USER = [{"role": "user", "content": "Go"}]
CITY = {"city": {"enum": ["Oslo", "Rome"]}}
TOOLS = [tool("weather", CITY, ["city"]), tool("weather_map")]
SCHEMA = TOOLS[0]["function"]["parameters"]
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": SCHEMA}}}

NEXT = "<|end|><|start|>assistant"
THINK = f"<|channel|>analysis<|message|>Hm.{NEXT}"
PREAMBLE = f"<|channel|>commentary<|message|>Wait.{NEXT}"
FINAL = "<|channel|>final<|message|>"
OSLO = '{"city": "Oslo"}'
CALLS = [
    f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}",
    f"<|channel|>commentary to=functions.weather<|message|>{OSLO}",
    f"<|channel|>analysis to=functions.weather<|constrain|>json<|message|>{OSLO}",
    f" to=functions.weather<|channel|>commentary json<|message|>{OSLO}",
]
CALL = CALLS[0]
CALLED = [("weather", {"city": "Oslo"})]


@pytest.fixture(scope="module")
def side(with_template):
    return with_template(HARMONY_TEMPLATE)


@pytest.mark.parametrize("piece", [1, 3, 1000])
@pytest.mark.parametrize(("options", "text", "expected"), [
    ({"tools": []}, f"{THINK}{FINAL}Yes. ", ("Hm.", "Yes. ", [])),
    ({"skip_special_tokens": False}, f"{FINAL}to=functions.weather", ("", "to=functions.weather", [])),
    ({}, f"{THINK}<|channel|>final <|constrain|>JSON<|message|>{OSLO}<|end|>", ("Hm.", OSLO, [])),
    ({}, f"{THINK}{THINK}{PREAMBLE}{FINAL}Yes.", ("Hm.\nHm.", "Wait.\nYes.", [])),
    ({}, f"{FINAL}Write <|end|> last.", ("", "Write <|end|> last.", [])),
    ({}, "Plain <text>.", ("", "Plain <text>.", [])),
    ({}, f"{THINK}{PREAMBLE}{CALL}", ("Hm.", "Wait.", CALLED)),
    ({}, "<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
    ({}, CALL.replace("weather", "unknown"), ("", OSLO, [])),
    ({"tool_choice": "none"}, CALL, ("", OSLO, [])),
    *[({}, f"{THINK}{call}<|call|>", ("Hm.", "", CALLED)) for call in CALLS],
])  # fmt: skip
def test_messages_are_split_the_same_however_they_arrive(side, piece, options, text, expected):
    whole = side.parse(side.encode(USER, **{"tools": TOOLS} | options), text, piece)
    assert (whole.reasoning, whole.text, calls_of(whole)) == expected
    assert whole.finish_reason == ("tool_calls" if expected[2] else "stop")


@pytest.mark.parametrize("call", CALLS)
def test_a_required_call_that_is_cut_anywhere_leaves_no_markup_in_the_text(side, call):
    request = side.encode(USER, tools=TOOLS, tool_choice="required")
    for output in (call, THINK + call):
        assert {whole.text for whole in side.cut_everywhere(request, output)} == {""}


@pytest.mark.parametrize("ending", [f"{FINAL}Yes.", CALL])
def test_no_part_of_a_header_shows_wherever_the_output_is_cut(side, ending):
    request = side.encode(USER, tools=TOOLS)
    tokens = side.ids(THINK + ending)
    for count in range(1, len(tokens)):
        whole = side.parse(request, side.tokenizer.decode(tokens[:count], False), finish_reason="length")
        assert "Hm.".startswith(whole.reasoning)
        assert "Yes.".startswith(whole.text)
        assert all(OSLO.startswith(call.arguments) for call in whole.tool_calls or ())


def test_only_the_analysis_counts_as_tokens_of_thinking(side):
    request = side.encode(USER)
    assert side.parse(request, f"{PREAMBLE}{FINAL}An analysis.").reasoning_tokens == 0
    thinking = side.ids(THINK.removesuffix("<|start|>assistant"))
    assert side.parse(request, f"{THINK}{FINAL}Yes.", piece=4).reasoning_tokens == len(thinking)


@pytest.mark.parametrize(("options", "allowed", "refused"), [
    ({"tools": TOOLS}, [f"{FINAL}Yes", f"{THINK}{PREAMBLE}{CALL}", *CALLS, *(THINK + call for call in CALLS)],
     ["Yes", THINK, CALL.replace("Oslo", "Bern"), CALL.replace("weather", "unknown"), f"{CALL}{NEXT}{CALL}"]),
    ({"tools": TOOLS, "tool_choice": "none"}, [f"{THINK}{FINAL}Yes"], [CALL]),
    ({"tools": TOOLS, "tool_choice": "required"}, [THINK + CALL], [f"{FINAL}Yes", PREAMBLE + CALL]),
    ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather_map"}}},
     [THINK + CALL.replace("weather", "weather_map").replace(OSLO, "{}")], [CALL]),
    (AS_JSON, [FINAL + OSLO, f"{THINK}<|channel|>final <|constrain|>json<|message|>{OSLO}"],
     [OSLO, f"{FINAL}Yes", PREAMBLE + FINAL + OSLO]),
    (AS_JSON | {"tools": TOOLS}, [THINK + FINAL + OSLO, THINK + CALL], [f"{FINAL}Yes"]),
    ({"structured_outputs": {"regex": "a+"}}, [f"{THINK}{FINAL}aa"], ["aa", f"{FINAL}ab"]),
    ({"reasoning_effort": "none"}, [f"{FINAL}Yes"], [f"{THINK}{FINAL}Yes"]),
    ({"thinking_token_budget": 3}, [f"{THINK}{FINAL}Yes, it is.", f"{THINK.replace('Hm.', 'H')}{FINAL}Yes"],
     [f"{THINK.replace('Hm.', 'Hmm.')}{FINAL}Yes"]),
])  # fmt: skip
def test_the_grammar_covers_the_headers_and_leaves_thinking_free(side, allows, options, allowed, refused):
    request = side.encode(USER, **options)
    assert [text for text in allowed + refused if allows(side, request, text)] == allowed


@pytest.mark.parametrize("option", [{"min_tokens": 500}, {"ignore_eos": True}], ids=str)
def test_thinking_keeps_its_budget_in_an_output_that_may_not_end(side, option):
    request = side.encode(USER, tools=TOOLS, thinking_token_budget=3, **option)
    checkpoint = side.checkpoint
    tokenizer = llguidance.LLTokenizer(side.tokenizer.to_str(), checkpoint.config.vocab_size, checkpoint.eos_token_ids)

    def goes_on_after(text):
        matcher = llguidance.LLMatcher(tokenizer, request.rules.grammar, log_level=0)
        fits = all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in side.ids(text))
        return fits and not matcher.is_accepting()

    ends = ["<|end|>", "<|return|>", side.tokenizer.id_to_token(END)]
    for message in (f"{FINAL}Yes", *CALLS):
        assert all(goes_on_after(f"{THINK}{message}{end}<|start|>assistant{FINAL}More") for end in ends)
    assert not goes_on_after(THINK.replace("Hm.", "Hmm."))
    assert not goes_on_after(f"{FINAL}Yes{NEXT}{THINK}")
    assert (END in request.rules.eos_token_ids) == ("min_tokens" in option)


def test_an_answer_that_is_continued_has_no_header(side, allows):
    chat = [*USER, {"role": "assistant", "content": "It is"}]
    request = side.encode(chat, continue_final_message=True, tools=TOOLS)
    assert side.render(chat, continue_final_message=True).endswith(f"{FINAL}It is")
    assert allows(side, request, " cold.")
    assert side.parse(request, " cold.").text == " cold."


def test_a_call_and_an_answer_end_the_turn_although_the_config_lists_neither(side):
    ends = side.encode(USER).rules.eos_token_ids
    assert {*side.ids("<|call|><|return|>")} <= {*ends}
    assert side.ids("<|end|>")[0] not in ends


def test_thinking_and_results_are_rendered_back_and_each_call_gets_a_message(side):
    asked = as_message(side.parse(side.encode(USER, tools=TOOLS), THINK + PREAMBLE + CALL))
    asked["tool_calls"].append({"id": "b", "function": {"name": "weather_map", "arguments": "{}"}})
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Snow"} for call in asked["tool_calls"]]
    _, history = side.render([*USER, asked, *results], tools=TOOLS).split("Go<|end|>")
    assert history == (
        f"<|start|>assistant<|channel|>analysis<|message|>Hm.\nWait.{NEXT}{CALLS[-1]}<|call|>"
        f"<|start|>tool<|message|>Snow{NEXT} to=functions.weather_map<|channel|>commentary json<|message|>{{}}<|call|>"
        f"<|start|>tool<|message|>Snow{NEXT}"
    )


def test_a_tool_without_a_description_is_still_shown_by_a_template_that_needs_one(with_template):
    comments = "{% for t in tools or [] %}{{ '// ' + t.function.description }}{% endfor %}"
    side = with_template(comments + HARMONY_TEMPLATE)
    assert side.render(USER, tools=[{"function": {"name": "f", "description": None}}]).startswith("// <|start|>")


@pytest.mark.parametrize(("effort", "known"), [("minimal", "low"), ("medium", "medium"), ("max", "high")])
def test_the_template_gets_an_effort_that_the_model_knows(side, effort, known):
    assert f"Reasoning: {known}<" in side.render(USER, reasoning_effort=effort)


@pytest.mark.parametrize("flag", [{"tool_call_parser": "openai"}, {"reasoning_parser": "openai_gptoss"}], ids=str)
def test_either_of_vllms_parser_names_selects_it_if_the_tokenizer_has_its_markers(with_template, tiny, flag):
    side = with_template("{{ messages }}", **flag)
    whole = side.parse(side.encode(USER, tools=TOOLS), THINK + CALL)
    assert (whole.reasoning, calls_of(whole)) == ("Hm.", CALLED)
    with pytest.raises(StartError, match="needs the tokens"):
        TextSide(tiny, **flag)


@pytest.mark.slow
def test_over_http_a_model_with_random_weights_gives_clean_answers_and_calls(tiny, tmp_path):
    folder = teach_markers(shutil.copytree(tiny, tmp_path / "model"), HARMONY_TEMPLATE)
    with launch(folder, device="cpu", http="127.0.0.1:0", served_model_name="m") as client:
        chat = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none").chat.completions
        thoughts = []
        for seed in range(12):
            asked = {"model": "m", "messages": USER, "seed": seed, "extra_body": {"thinking_token_budget": 8}}
            answer = chat.create(**asked, **AS_JSON).choices[0].message
            jsonschema.validate(json.loads(answer.content), SCHEMA)
            chunks = chat.create(**asked, **AS_JSON, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == answer.content
            thoughts.append(getattr(answer, "reasoning", None))

            (choice,) = chat.create(**asked, tools=TOOLS[:1], tool_choice="required").choices
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
            jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
        assert any(thoughts)

        end_soon = dict.fromkeys([END, *client.tokenize("<|return|>").token_ids], 20)
        for budget in (0, 4):
            asked = {"thinking_token_budget": budget, "max_tokens": 200, "logit_bias": end_soon, "seed": 1}
            endless = client.generate(USER, ignore_eos=True, **asked)
            assert (len(endless.token_ids), endless.finish_reason) == (200, "length")
            longer = client.generate(USER, min_tokens=80, **asked)
            assert (len(longer.token_ids) > 80, longer.finish_reason) == (True, "stop")
            assert max(len(endless.reasoning), len(longer.reasoning)) <= budget
