"""The Responses and Messages APIs both write an answer as a list of blocks: thinking, text, and each tool call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal, NamedTuple

import jiter
import msgspec

from chairlift.engine.api.json_pieces import Json
from chairlift.engine.protocol import Delta


class Block(NamedTuple):
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    tool_name: str = ""


def blocks_of(delta: Delta) -> Iterator[tuple[Block, str]]:
    """Yields each block with its text or arguments. A tool call that began in an earlier delta is left out."""
    if delta.reasoning:
        yield Block("reasoning"), delta.reasoning
    if delta.text:
        yield Block("text"), delta.text
    for call in delta.tool_calls or ():
        if call.id:
            yield Block("call", call.id, call.name), call.arguments


def read_arguments(text: str, partial_mode: Literal["on", "trailing-strings"]) -> Json:
    """Parses as much of a tool call's arguments as it can, because `max_tokens` may have cut them short.

    `partial_mode` is jiter's: "on" drops a string that is cut short, and "trailing-strings" keeps it.
    """
    try:
        arguments = jiter.from_json(text.encode(), partial_mode=partial_mode)
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def sse_event(event: Json) -> bytes:
    """A server-sent event that is named after its type."""
    try:
        data = msgspec.json.encode(event)
    except UnicodeEncodeError:  # An error can quote a lone surrogate, which only Python's own encoder can write.
        data = json.dumps(event).encode()
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), data)


class BlockResponder(ABC):
    """Streams one block at a time. Each API's subclass supplies the events that open, extend and close a block."""

    def __init__(self) -> None:
        self._open_block: Block | None = None
        self._block_index = 0  # The index of the open block, or of the next block if none is open.

    def events(self, prompt: int, delta: Delta) -> bytes:
        return b"".join(map(self._encode_event, self._events(delta)))

    def last_events(self) -> bytes:
        """There are none, because `_answer_end` has already ended the stream."""
        return b""

    def _events(self, delta: Delta) -> Iterator[Json]:
        if self._open_block and delta.tool_calls and not delta.tool_calls[0].id:  # No id: the open tool call continues.
            yield from self._block_content(self._open_block, delta.tool_calls[0].arguments)
        for block, content in blocks_of(delta):
            if block != self._open_block:
                yield from self._close_block(is_truncated=False)
                self._open_block = block
                yield from self._block_start(block)
            if content:
                yield from self._block_content(block, content)
        if delta.finish_reason:
            yield from self._close_block(is_truncated=delta.finish_reason == "length")
            yield from self._answer_end(delta)

    def _close_block(self, is_truncated: bool) -> Iterator[Json]:
        if self._open_block:
            yield from self._block_stop(self._open_block, is_truncated)
            self._open_block = None
            self._block_index += 1

    def _encode_event(self, event: Json) -> bytes:
        return sse_event(event)

    @abstractmethod
    def _block_start(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _block_content(self, block: Block, content: str) -> Iterator[Json]: ...

    @abstractmethod
    def _block_stop(self, block: Block, is_truncated: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _answer_end(self, last: Delta) -> Iterator[Json]:
        """The events that follow the last block."""
