import pytest

from tests.support.scripted import MODEL, calling, thinking


@pytest.fixture
def agents(model, monkeypatch):
    import agents  # Slow to import.

    monkeypatch.setenv("OPENAI_BASE_URL", f"{model.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    agents.set_tracing_disabled(True)
    return agents


@pytest.mark.slow
@pytest.mark.asyncio(loop_scope="module")  # The SDK keeps one pool of connections.
@pytest.mark.parametrize("streamed", [False, True])
async def test_the_agents_sdk_finishes_a_tool_task_on_its_defaults(model, agents, streamed):
    @agents.function_tool
    def weather(city: str) -> str:
        return f"Snow in {city}"

    agent = agents.Agent(name="Guide", instructions="Help.", model=MODEL.upper(), tools=[weather])
    model.will_say(thinking("Hm.") + calling("weather", city="Oslo"), "It snows.")
    if streamed:
        result = agents.Runner.run_streamed(agent, "Weather?")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Weather?")
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert (outputs, result.final_output) == (["Snow in Oslo"], "It snows.")
    first, second = (response.usage for response in result.raw_responses)
    assert second.input_tokens_details.cached_tokens >= 0.95 * first.input_tokens


@pytest.mark.slow
@pytest.mark.asyncio(loop_scope="module")
async def test_the_agents_sdk_runs_its_shell_and_patch_tools(model, agents):
    class Editor:
        def update_file(self, operation):
            return agents.apply_diff("a\nb\n", operation.diff)

    tools = [
        agents.ShellTool(executor=lambda request: f"Ran {request.data.action.commands}"),
        agents.LocalShellTool(executor=lambda request: f"Ran {request.data.action.command}"),
        agents.ApplyPatchTool(editor=Editor()),
    ]
    model.will_say(
        calling("shell", commands=["ls"]),
        calling("local_shell", command=["pwd"]),
        calling("apply_patch", operation="update_file", path="x", diff="@@\n a\n-b\n+c"),
        "Done.",
    )
    result = await agents.Runner.run(agents.Agent(name="Coder", model=MODEL, tools=tools), "Fix it.")
    outputs = [item.output for item in result.new_items if item.type == "tool_call_output_item"]
    assert (outputs, result.final_output) == (["Ran ['ls']", "Ran ['pwd']", "a\nc\n"], "Done.")
