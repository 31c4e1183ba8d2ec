"""Made-up chats of a tool-calling agent. Sent as messages, they also time the server's template and tokenizer."""

import json
import random
from typing import Any, NamedTuple

Json = dict[str, Any]

# Each of these words is one token in any real vocabulary.
WORDS = (
    "the of and to in is for on with as at by from this that it be are was not or an all new more one time can will "
    "file line code test run name value list type data error read write check call result change work use first last"
)
SYSTEM_WORDS = 1200
TOOL_COUNT = 8
DESCRIPTION_WORDS = 40
RESULT_WORDS_RANGE = (30, 300)
TOOL_SECONDS_RANGE = (0.1, 1.0)
REPLY_TOKENS = 32


class AgentTurn(NamedTuple):
    messages: list[Json]
    tools: list[Json]
    max_tokens: int
    pause: float  # The seconds that the tool takes, between this request's answer and the next request.


class Conversation(NamedTuple):
    turns: list[AgentTurn]
    at: float = 0.0  # When it begins, in seconds from the start of the benchmark.


class ConversationMaker:
    """Makes conversations that share one system prompt and one list of tools.

    Each history has made-up tool calls in place of the model's own replies, so every server gets the same prompts.
    `length_rng` draws lengths and pauses, and `content_rng` the words, so the words can vary while the work does not.
    """

    def __init__(self, length_rng: random.Random, content_rng: random.Random) -> None:
        self._length_rng = length_rng
        self._content_rng = content_rng
        self._system = {"role": "system", "content": self._text(SYSTEM_WORDS)}
        self._tools = [self._tool(f"tool_{number}") for number in range(TOOL_COUNT)]

    def conversation(self, turns: int) -> Conversation:
        messages = [self._system, {"role": "user", "content": self._text(DESCRIPTION_WORDS)}]
        agent_turns = []
        for number in range(turns):
            tool_seconds = self._length_rng.uniform(*TOOL_SECONDS_RANGE)
            agent_turns.append(AgentTurn(messages, self._tools, REPLY_TOKENS, pause=tool_seconds))
            messages = [*messages, *self._call_and_result(id=f"call{number:05}")]
        return Conversation(agent_turns)

    def _tool(self, name: str) -> Json:
        parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
        function = {"name": name, "description": self._text(DESCRIPTION_WORDS), "parameters": parameters}
        return {"type": "function", "function": function}

    def _call_and_result(self, id: str) -> list[Json]:
        function = {
            "name": f"tool_{self._content_rng.randrange(TOOL_COUNT)}",
            "arguments": json.dumps({"query": self._text(6)}),
        }
        return [
            {"role": "assistant", "content": "", "tool_calls": [{"id": id, "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": id, "content": self._text(self._length_rng.randint(*RESULT_WORDS_RANGE))},
        ]

    def _text(self, words: int) -> str:
        return " ".join(self._content_rng.choices(WORDS.split(), k=words))
