"""Conversations in the shapes that agents send: the same prompt in every dialect, and a cache that lasts."""

import itertools
import json
import random

import pytest

from tests.support.chats import teach_markers
from tests.support.checkpoints import DELTA_NET, TEMPLATE, save_checkpoint
from tests.support.http import fetch
from tests.support.scripted import MODEL, calling, scripted_model, thinking
from tests.support.scripted import TEMPLATE as TEMPLATE_WITH_TOOLS

SCHEMA = {"type": "object", "properties": {"line": {"type": "string"}}}
NAMES = ["run", "edit", "search"]
RULES = "Work with care, and say what you did. " * 20


def test_one_conversation_has_the_same_prompt_and_answer_in_every_dialect(model):
    options = {"model": MODEL, "extra_body": {"seed": 1, "ignore_eos": True, "cache_salt": "same"}}
    texts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "List it."}]
    call = {"name": "run", "arguments": '{"line": "ls"}'}
    chat = model.openai.chat.completions.create(
        messages=[
            {"role": "system", "content": RULES},
            {"role": "user", "content": texts},
            {
                "role": "assistant",
                "content": "On it.",
                "reasoning": "Hm.",
                "tool_calls": [{"id": "1", "function": call}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "a.txt"},
            {"role": "user", "content": "And?"},
        ],
        tools=[{"type": "function", "function": {"parameters": SCHEMA, "name": name}} for name in NAMES],
        max_tokens=40,
        **options,
    )
    response = model.openai.responses.create(
        instructions=RULES,
        input=[
            {"role": "user", "content": [text | {"type": "input_text"} for text in texts]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"role": "assistant", "content": "On it."},
            {"type": "function_call", "call_id": "1", **call},
            {"type": "function_call_output", "call_id": "1", "output": "a.txt"},
            {"role": "user", "content": "And?"},
        ],
        tools=[{"type": "function", "name": name, "parameters": SCHEMA, "strict": False} for name in NAMES],
        max_output_tokens=40,
        **options,
    )
    answer = [
        {"type": "thinking", "thinking": "Hm.", "signature": ""},
        {"type": "text", "text": "On it."},
        {"type": "tool_use", "id": "1", "name": "run", "input": {"line": "ls"}},
    ]
    result = {"type": "tool_result", "tool_use_id": "1", "content": "a.txt"}
    message = model.anthropic.messages.create(
        system=RULES,
        messages=[
            {"role": "user", "content": texts},
            {"role": "assistant", "content": answer},
            {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        ],
        tools=[{"name": name, "input_schema": SCHEMA} for name in NAMES],
        max_tokens=40,
        **options,
    )
    assert chat.choices[0].message.content == response.output_text == message.content[-1].text
    tokens = chat.usage.prompt_tokens
    cached = (tokens - 1) // 32 * 32  # The cache compares the tokens themselves.
    assert (response.usage.input_tokens, response.usage.input_tokens_details.cached_tokens) == (tokens, cached)
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (tokens - cached, cached)


@pytest.mark.parametrize("dialect", ["chat", "responses", "messages"])
def test_results_in_another_order_give_the_same_prompt(model, dialect):
    def cached_tokens(cities):
        calls = [(city, {"line": city}) for city in ("Bergen", "Porto")]
        results = [(city, f"{city} is wet. " * 9) for city in cities]
        route, body = tool_round(dialect, calls, results)
        _, reply = fetch(model, route, body | {"max_tokens": 1, "cache_salt": f"order in {dialect}"})
        usage = reply["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    cached_tokens(["Bergen", "Porto"])
    assert cached_tokens(["Porto", "Bergen"]) == cached_tokens(["Bergen", "Porto"]) > 400


def tool_round(dialect, calls, results):
    """The route and the body for a round of calls, given as ids with arguments, and results, as ids with texts."""
    user = {"role": "user", "content": "Weather?"}
    functions = [(id, {"name": "run", "arguments": json.dumps(arguments)}) for id, arguments in calls]
    if dialect == "chat":
        asked = {"role": "assistant", "tool_calls": [{"id": id, "function": function} for id, function in functions]}
        answered = [{"role": "tool", "tool_call_id": id, "content": text} for id, text in results]
        return "/v1/chat/completions", {"messages": [user, asked, *answered]}
    if dialect == "responses":
        asked = [{"type": "function_call", "call_id": id, **function} for id, function in functions]
        answered = [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results]
        return "/v1/responses", {"input": [user, *asked, *answered]}
    asked = [{"type": "tool_use", "id": id, "name": "run", "input": arguments} for id, arguments in calls]
    answered = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in results]
    turns = [{"role": "assistant", "content": asked}, {"role": "user", "content": answered}]
    return "/v1/messages", {"messages": [user, *turns]}


def turns_like_codex(model):
    """Yields each turn's count of prompt tokens, and of those that were cached."""
    items = [{"type": "message", "role": role, "content": RULES} for role in ("developer", "developer", "user")]
    tools = [{"type": "function", "name": name, "strict": False, "parameters": SCHEMA} for name in NAMES]
    for turn in itertools.count():
        random.Random(turn).shuffle(tools)
        body = {
            "input": items,
            "tools": [*tools, {"type": "namespace", "name": "more", "description": "Others.", "tools": tools}],
            "reasoning": {"summary": "auto"},
            "include": ["reasoning.encrypted_content"],
            "store": False,
            "client_metadata": {"turn_id": str(turn)},
        }
        _, response = fetch(model, "/v1/responses", body)
        yield response["usage"]["input_tokens"], response["usage"]["input_tokens_details"]["cached_tokens"]
        items += response["output"]
        items.append({"type": "function_call_output", "call_id": items[-1]["call_id"], "output": f"Result {turn}"})
        items.append({"type": "message", "role": "developer", "content": f"It is {turn} o'clock."})


def turns_like_claude_code(model):
    """Each turn loads one more deferred tool, which takes its place by name among the others."""
    messages = [{"role": "user", "content": "Hi"}, {"role": "system", "content": [{"type": "text", "text": RULES}]}]
    tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
    for turn in itertools.count():
        billing = f"x-anthropic-billing-header: cc_version=2.{turn}; cch={turn};"
        body = {
            "system": [
                {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in (billing, RULES)
            ],
            "messages": messages,
            "tools": sorted(tools, key=lambda tool: tool["name"]),
            "max_tokens": 1_000_000,
            "thinking": {"type": "adaptive", "display": "omitted"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "output_config": {"effort": "high"},
        }
        _, message = fetch(model, "/v1/messages?beta=true", body)
        cached = message["usage"]["cache_read_input_tokens"]
        yield message["usage"]["input_tokens"] + cached, cached
        tools.append({"name": f"fetch{turn}", "input_schema": SCHEMA, "defer_loading": True})
        loaded = [{"type": "tool_reference", "tool_name": f"fetch{turn}"}]
        result = {"type": "tool_result", "tool_use_id": message["content"][-1]["id"], "content": loaded}
        messages[1] = {"role": "system", "content": RULES}
        messages += [{"role": "assistant", "content": message["content"]}, {"role": "user", "content": [result]}]


def check_cache_shares(model, turns):
    model.will_say(*[thinking("Hm.") + calling("run", line="ls")] * 4)
    counts = list(itertools.islice(turns(model), 4))
    for (previous_prompt, _), (_, cached) in itertools.pairwise(counts):
        assert cached >= 0.95 * previous_prompt, json.dumps(counts)


@pytest.mark.parametrize("turns", [turns_like_codex, turns_like_claude_code])
def test_each_turn_finds_the_one_before_in_the_cache(model, turns):
    check_cache_shares(model, turns)


@pytest.mark.slow
@pytest.mark.parametrize("template", [TEMPLATE_WITH_TOOLS, TEMPLATE], ids=["its own tools", "described tools"])
def test_a_recurrent_model_finds_each_turn_in_the_cache_too(tmp_path, template):
    folder = save_checkpoint(tmp_path, "qwen3_5_text", **DELTA_NET, max_position_embeddings=8192)
    with scripted_model(teach_markers(folder, template), reasoning_parser="qwen3") as model:
        check_cache_shares(model, turns_like_codex)
        check_cache_shares(model, turns_like_claude_code)
        check_second_chat_finds_the_system_messages(model)


def check_second_chat_finds_the_system_messages(model):
    """The first end token comes early here, so it does not tell where the system messages end."""
    system = [{"role": "system", "content": text} for text in ("End each turn with </s>.", RULES)]
    first, second = (
        model.client.generate([*system, {"role": "user", "content": question * 20}], max_tokens=1)
        for question in ("Why? ", "How? ")
    )
    assert first.usage.cached_tokens == 0
    assert second.usage.cached_tokens > len(RULES) - 32  # A token is a byte.
