import contextlib

from chairlift import AsyncClient

TOOLS = [{"type": "function", "function": {"name": "note", "description": "a" * 300}}]


async def test_accepted_repeats_the_tools_unless_the_request_asks_for_a_brief_one(client):
    options = {"tools": TOOLS, "tool_choice": "none", "n": 2, "seed": 7, "max_tokens": 3, "logprobs": True}
    used = []
    async with AsyncClient(client.endpoint) as engine:
        for brief in ({}, {"brief_accepted": True}):
            events = engine.events([{"role": "user", "content": "Hi"}], **options, **brief)
            async with contextlib.aclosing(events):
                used.append((await anext(events)).options)
    assert [each.tools for each in used] == [TOOLS, []]
    assert [(each.n, each.seed, each.max_tokens, each.logprobs) for each in used] == [(2, 7, 3, True)] * 2
