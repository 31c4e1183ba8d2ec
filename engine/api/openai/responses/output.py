"""Writes a Responses API answer, whole or as events. Each block (thinking, text or a tool call) is one output item."""

import io
import itertools
from collections.abc import Iterator

import msgspec
from msgspec import Raw

from chairlift.engine.api.blocks import Block, BlockResponder, blocks_of, read_arguments, sse_event
from chairlift.engine.api.dialect import KEEP_ALIVE_COMMENT
from chairlift.engine.api.fields import without_nulls
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.responses.builtin_tools import BuiltinTool
from chairlift.engine.api.openai.responses.items import PLAIN_TEXT_PREFIX
from chairlift.engine.api.openai.responses.tools import CUSTOM_ARGUMENT, Callee, ToolName
from chairlift.engine.api.replies import BufferedChoice, Reply
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import UNREADABLE, Delta, ErrorCode

FIELD_NAMES = {  # For error messages: from the engine's name for a field to this API's name.
    "prompt": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}
FAILURE_CODES: dict[ErrorCode, str] = {  # Any other error has the code `server_error`.
    "invalid_request": "invalid_prompt",
    "too_large": "invalid_prompt",
    "overloaded": "rate_limit_exceeded",
}
ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
CONTENT_EVENTS = {  # From an item's type to its events' name, which is followed by `.delta` or `.done`.
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}
# Calls of custom (free-text) and built-in tools are not streamed. They are sent whole, once they are parsed.
STREAMED_ITEMS = ("reasoning", "message", "function_call")


def content_part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def custom_tool_input(arguments: str) -> str:
    text = read_arguments(arguments, partial_mode="trailing-strings").get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else ""


class ResponsesResponder(BlockResponder):
    keep_alive = KEEP_ALIVE_COMMENT

    def __init__(self, echoed: dict[str, Raw], callees: dict[str, Callee], reply: Reply) -> None:
        super().__init__()
        self._echoed = echoed  # The request's fields that the response repeats.
        self._callees = callees  # The model sees every tool as a function. This maps its name to the request's tool.
        self._reply = reply
        self._sequence_numbers = itertools.count()
        self._output: list[Json] = []  # The items that are done.
        self._content = io.StringIO()  # The open block's text so far.

    def whole(self, choices: list[BufferedChoice]) -> Json:
        answer = choices[0].delta
        blocks = list(blocks_of(answer))
        for index, (block, content) in enumerate(blocks):
            is_truncated = answer.finish_reason == "length" and index == len(blocks) - 1
            builtin = self._builtin(block)
            if not builtin:
                self._output.append(self._item(block, content, "incomplete" if is_truncated else "completed"))
            elif item := self._builtin_item(block, builtin, content):
                self._output.append(item)
        return self._final_response(answer)

    def first_events(self) -> bytes:
        response = self._response("in_progress")
        events = [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]
        return b"".join(map(self._encode_event, events))

    def error_events(self, error: RequestError) -> bytes:
        """Sends two events: the `openai` package raises on the `error` event, and Codex reads `response.failed`."""
        body = error_body(error, FIELD_NAMES)
        message = body["error"]["message"].encode(errors="backslashreplace").decode()
        failure = {"code": FAILURE_CODES.get(error.code, "server_error"), "message": message}
        events = [
            {**body["error"], **body, "type": "error"},
            {"type": "response.failed", "response": self._response("failed") | {"error": failure}},
        ]
        return b"".join(map(self._encode_event, events))

    def _encode_event(self, event: Json) -> bytes:
        return sse_event(event | {"sequence_number": next(self._sequence_numbers)})

    def _block_start(self, block: Block) -> Iterator[Json]:
        self._content = io.StringIO()
        if not self._builtin(block):
            yield self._item_event("added", self._item(block, "", "in_progress"))
        if block.kind != "call":
            yield {"type": "response.content_part.added", **self._position(block), "part": content_part(block, "")}

    def _block_content(self, block: Block, content: str) -> Iterator[Json]:
        self._content.write(content)
        if self._item_type(block) in STREAMED_ITEMS:
            yield self._content_event(block, "delta", {"delta": content})

    def _block_stop(self, block: Block, is_truncated: bool) -> Iterator[Json]:
        content = self._content.getvalue()
        builtin = self._builtin(block)
        if not builtin:
            item = self._item(block, content, "incomplete" if is_truncated else "completed")
            yield from self._content_done_events(block, content, item)
        elif item := self._builtin_item(block, builtin, content):
            yield self._item_event("added", item | {"status": "in_progress"})
        else:
            return
        yield self._item_event("done", item)
        self._output.append(item)

    def _content_done_events(self, block: Block, content: str, item: Json) -> Iterator[Json]:
        if item["type"] == "function_call":
            yield self._content_event(block, "done", {"name": item["name"], "arguments": content})
        elif item["type"] == "custom_tool_call":
            yield self._content_event(block, "delta", {"delta": item["input"]})
            yield self._content_event(block, "done", {"input": item["input"]})
        else:
            yield self._content_event(block, "done", {"text": content})
            yield {"type": "response.content_part.done", **self._position(block), "part": content_part(block, content)}

    def _answer_end(self, last: Delta) -> Iterator[Json]:
        response = self._final_response(last)
        yield {"type": f"response.{response['status']}", "response": response}

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": len(self._output), "item": item}

    def _content_event(self, block: Block, stage: str, fields: Json) -> Json:
        event = {"type": f"{CONTENT_EVENTS[self._item_type(block)]}.{stage}", **self._position(block), **fields}
        if block.kind == "text":
            event["logprobs"] = []
        return event

    def _position(self, block: Block) -> Json:
        position = {"item_id": self._item_id(block), "output_index": len(self._output)}
        if block.kind != "call":
            position["content_index"] = 0
        return position

    def _callee(self, block: Block) -> Callee:
        """An unknown name is reported as a plain function, because a model without a grammar can invent a tool."""
        return self._callees.get(block.tool_name) or Callee(ToolName(block.tool_name))

    def _builtin(self, block: Block) -> BuiltinTool | None:
        return self._callee(block).builtin if block.kind == "call" else None

    def _item_type(self, block: Block) -> str:
        if block.kind == "call":
            return self._callee(block).item_type
        return "message" if block.kind == "text" else "reasoning"

    def _item_id(self, block: Block) -> str:
        """The id of the item that is being written."""
        builtin = self._builtin(block)
        prefix = builtin.id_prefix if builtin else ID_PREFIXES[self._item_type(block)]
        return f"{prefix}_{self._reply.id}-{len(self._output)}"

    def _item(self, block: Block, content: str, status: str) -> Json:
        item = {"type": self._item_type(block), "id": self._item_id(block), "status": status}
        if block.kind == "call":
            tool = self._callee(block).tool
            is_custom = item["type"] == "custom_tool_call"
            names = without_nulls({"call_id": block.call_id, "name": tool.name, "namespace": tool.namespace})
            return item | names | ({"input": custom_tool_input(content)} if is_custom else {"arguments": content})
        parts = [content_part(block, content)] if content else []
        if block.kind == "reasoning":
            return item | {"summary": [], "content": parts, "encrypted_content": PLAIN_TEXT_PREFIX + content}
        return item | {"role": "assistant", "content": parts}

    def _builtin_item(self, block: Block, builtin: BuiltinTool, content: str) -> Json:
        """Returns {} for a truncated call, because otherwise the client would run half a command or half a patch."""
        try:
            arguments = msgspec.json.decode(content, type=Json)
        except UNREADABLE:
            return {}
        item = {"type": self._item_type(block), "id": self._item_id(block), "status": "completed"}
        return item | {"call_id": block.call_id} | builtin.item_fields(arguments)

    def _response(self, status: str) -> Json:
        return {
            "id": f"resp_{self._reply.id}",
            "object": "response",
            "created_at": self._reply.created,
            "model": self._reply.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": self._output,
            "usage": None,
            "store": False,
            **self._echoed,
        }

    def _final_response(self, last: Delta) -> Json:
        usage = self._reply.usage
        response = self._response("incomplete" if last.finish_reason == "length" else "completed")
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": last.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        return response
