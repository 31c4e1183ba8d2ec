"""Writes the answers and errors of Anthropic's Messages API, as one JSON body or as a stream of events."""

from collections.abc import Iterator

from chairlift.engine.api.blocks import Block, BlockResponder, blocks_of, read_arguments, sse_event
from chairlift.engine.api.dialect import status_of
from chairlift.engine.api.fields import with_field_renamed
from chairlift.engine.api.json_pieces import Json
from chairlift.engine.api.replies import BufferedChoice, Reply
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Delta

PLACEHOLDER_SIGNATURE = "unsigned"  # Some clients drop a thinking block from their history if it has no signature.
ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "invalid_request_error",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
FIELD_NAMES = {  # For error messages: from the engine's name for a field to this API's name.
    "prompt": "messages",
    "continue_final_message": "messages",
    "stop": "stop_sequences",
    "reasoning_effort": "output_config.effort",
    "response_format": "output_config.format",
}
DELTA_TYPES = {  # For each kind of block: its delta's type, and the field that holds the content.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def error_body(error: RequestError) -> Json:
    message = str(with_field_renamed(error, FIELD_NAMES))
    return {"type": "error", "error": {"type": ERROR_TYPES[status_of(error)], "message": message}}


def content_block(block: Block, content: str) -> Json:
    """A block is one part of an answer: its reasoning, its text, or a tool call, whose content is its arguments."""
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": content, "signature": PLACEHOLDER_SIGNATURE if content else ""}
    if block.kind == "text":
        return {"type": "text", "text": content}
    return {
        "type": "tool_use",
        "id": block.call_id,
        "name": block.tool_name,
        "input": read_arguments(content, partial_mode="on"),
    }


class MessagesResponder(BlockResponder):
    keep_alive = sse_event({"type": "ping"})

    def __init__(self, max_tokens: int | None, reply: Reply) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._reply = reply
        self._header = {"id": f"msg_{reply.id}", "type": "message", "role": "assistant", "model": reply.model}

    def whole(self, choices: list[BufferedChoice]) -> Json:
        answer = choices[0].delta
        content = [content_block(block, content) for block, content in blocks_of(answer)]
        return {**self._header, "content": content, **self._stop_fields(answer), "usage": self._usage(answer)}

    def first_events(self) -> bytes:
        """Usage starts at 0, since a later count may not be lower, and the cache hits to exclude are not known yet."""
        usage = {"input_tokens": 0, "output_tokens": 0}
        message: Json = {**self._header, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return sse_event({"type": "message_start", "message": message})

    def error_events(self, error: RequestError) -> bytes:
        return sse_event(error_body(error))

    def _block_start(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": self._block_index, "content_block": content_block(block, "")}

    def _block_content(self, block: Block, content: str) -> Iterator[Json]:
        delta_type, field = DELTA_TYPES[block.kind]
        yield self._block_delta({"type": delta_type, field: content})

    def _block_stop(self, block: Block, is_truncated: bool) -> Iterator[Json]:
        if block.kind == "reasoning":
            yield self._block_delta({"type": "signature_delta", "signature": PLACEHOLDER_SIGNATURE})
        yield {"type": "content_block_stop", "index": self._block_index}

    def _answer_end(self, last: Delta) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(last), "usage": self._usage(last)}
        yield {"type": "message_stop"}

    def _block_delta(self, delta: Json) -> Json:
        return {"type": "content_block_delta", "index": self._block_index, "delta": delta}

    def _stop_fields(self, last: Delta) -> Json:
        return {"stop_reason": self._stop_reason(last), "stop_sequence": last.stop_string}

    def _stop_reason(self, last: Delta) -> str:
        if last.stop_string:
            return "stop_sequence"
        if last.finish_reason == "tool_calls":
            return "tool_use"
        if last.finish_reason != "length":
            return "end_turn"
        usage = self._reply.usage
        if self._max_tokens is None:  # The limit that was hit is the context's, or the model's `max_new_tokens`.
            is_context_full = usage.prompt_tokens + usage.completion_tokens >= self._reply.max_model_len
        else:
            is_context_full = usage.completion_tokens < self._max_tokens
        return "model_context_window_exceeded" if is_context_full else "max_tokens"

    def _usage(self, last: Delta) -> Json:
        """In this API, `input_tokens` excludes the cached tokens."""
        usage = self._reply.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": last.reasoning_tokens},
        }
