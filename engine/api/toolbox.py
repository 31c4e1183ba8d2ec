"""The tools of an OpenAI Responses or Anthropic Messages request, with those that its conversation adds or removes.

A tool that the conversation adds is described to the model where it is added, not at the start of the prompt. So an
agent can load a tool without losing its cached prefix. Tools here have the chat form, `{"function": {"name": ...}}`.
"""

from chairlift.engine.api.chat_forms import allowed_tools
from chairlift.engine.api.fields import json_of
from chairlift.engine.api.json_pieces import Json


class Toolbox:
    """`load`, `add_later` and `remove` each return the text that tells the model about the change."""

    def __init__(self) -> None:
        self._callable: dict[str, Json] = {}
        self._deferred: dict[str, Json] = {}  # Tools that stay hidden until a tool search finds and loads them.
        self._shown_at_start: set[str] = set()
        self._removed: set[str] = set()

    def add_initial(self, tool: Json, is_deferred: bool = False) -> None:
        """Registers a tool that the request lists before its conversation."""
        name = tool["function"]["name"]
        if is_deferred:
            self._deferred[name] = tool
        else:
            self._callable[name] = tool
            self._shown_at_start.add(name)

    def load(self, name: str) -> str:
        if name in self._deferred:
            return self.add_later(self._deferred.pop(name))
        self._removed.discard(name)
        return f"The tool {name} is described above."

    def add_later(self, tool: Json) -> str:
        name = tool["function"]["name"]
        self._callable[name] = tool
        self._removed.discard(name)
        definition = {key: value for key, value in tool["function"].items() if key != "strict"}
        return f"<function>{json_of('tools', definition).decode()}</function>"

    def remove(self, name: str) -> str:
        self._removed.add(name)
        return f"The tool {name} is no longer available."

    def options(self, choice: str | Json) -> Json:
        """The engine's `tools` and `tool_choice`. A removed tool stays in the prompt, but cannot be called."""
        # A chat template explains the call syntax only if it lists a tool. So with no initial tool, we list them all.
        shown = self._shown_at_start or self._callable
        tools = [tool if name in shown else tool | {"defer_loading": True} for name, tool in self._callable.items()]
        if tools and self._removed and choice in ("auto", "required"):
            choice = allowed_tools(str(choice), [name for name in self._callable if name not in self._removed])
        return {"tools": tools, "tool_choice": choice}
