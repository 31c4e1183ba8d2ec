"""Limits on what one request may cost the tokenizer process. A request past a limit is refused as `too_large`.

A byte of msgpack can become a hundred bytes of Python objects, and a small schema or conversation can take minutes to
expand. So limiting a request's size does not limit its cost.
"""

import time

from msgspec import Raw

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_MESSAGE_BYTES, MAX_TEXT_REQUEST_BYTES

ENVELOPE_BYTES = 4096  # Room in a request on the wire for the fields besides the prompt and the options.
MAX_SCHEMA_OPTION_BYTES = 2 << 20  # The msgpack size of each option that can hold a schema, such as `tools`.
MAX_VALUES = 500_000  # The msgpack values, keys and containers included, in a chat or in any option but `resume`.
MAX_MESSAGES = 50_000  # The messages in one chat.
MAX_ARGUMENT_VALUES = 1_000_000  # The JSON values in the arguments of a chat's earlier tool calls.
MAX_RENDERED_CHARACTERS = 32 << 20  # The output of a chat template.
MAX_ENCODED_CHARACTERS = 8 << 20  # The text to tokenize. Each character takes about 50 bytes of memory.
MAX_GRAMMAR_BYTES = 256 << 10
# The length of a `regex`, or of a schema's distinct patterns together. Compiling one character can take kilobytes.
MAX_PATTERN_CHARACTERS = 32 << 10
MAX_TEMPLATE_SECONDS = 5.0
MAX_SCHEMA_SECONDS = 3.0

# These three tables give the size of a msgpack value from its first byte. A list's or map's entries are not included.
SHORT_STRINGS = range(0xA0, 0xC0)  # The first byte holds the string's length.
LENGTH_FIELD_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4, 0xD9: 1, 0xDA: 2, 0xDB: 4}
FIXED_BYTES = {
    0xC7: 1, 0xC8: 1, 0xC9: 1,  # An extension's type.
    0xCA: 4, 0xCB: 8,  # Floats.
    0xCC: 1, 0xCD: 2, 0xCE: 4, 0xCF: 8, 0xD0: 1, 0xD1: 2, 0xD2: 4, 0xD3: 8,  # Integers.
    0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17,  # Extensions of a fixed size.
    0xDC: 2, 0xDD: 4, 0xDE: 2, 0xDF: 4,  # The length of a list or a map.
}  # fmt: skip


class GrammarTooLarge(Exception):
    """A grammar is past `MAX_GRAMMAR_BYTES`. If tool calls are optional, the request runs without a grammar."""


def too_large(field: str, problem: str) -> RequestError:
    return RequestError.invalid(field, problem, "too_large")


def check_request_size(prompt: Raw, options: Raw, with_images: bool) -> None:
    size = len(prompt) + len(options)
    if size + ENVELOPE_BYTES > MAX_MESSAGE_BYTES or (len(options) if with_images else size) > MAX_TEXT_REQUEST_BYTES:
        limit = f"{MAX_TEXT_REQUEST_BYTES >> 20} MiB, or {MAX_MESSAGE_BYTES >> 20} MiB with its images"
        raise too_large("prompt", f"the request is over the limit of {limit}")


def count_values(field: str, raw: Raw | memoryview, max_values: int = MAX_VALUES) -> int:
    """Count the values in some msgpack, without decoding them. Raises RequestError past `max_values`."""
    data = memoryview(raw)
    position = 0
    for count in range(max_values + 1):
        if position >= len(data):
            return count
        first_byte = data[position]
        position += 1
        if first_byte in SHORT_STRINGS:
            position += first_byte - SHORT_STRINGS.start
        elif first_byte in LENGTH_FIELD_BYTES:
            length = data[position : position + LENGTH_FIELD_BYTES[first_byte]]
            position += len(length) + int.from_bytes(length)
        position += FIXED_BYTES.get(first_byte, 0)
    raise too_large(field, f"it holds more than {max_values:,} values")


class TimeLimit:
    """A limit on this thread's processor time from now on. Waiting for a busy processor does not count against it."""

    def __init__(self, seconds: float, field: str, work: str) -> None:
        self._deadline = time.thread_time() + seconds
        self._field = field
        self._problem = f"{work} takes more than {seconds:g} seconds"

    @classmethod
    def for_template(cls) -> "TimeLimit":
        return cls(MAX_TEMPLATE_SECONDS, "prompt", "rendering these messages with the chat template")

    @classmethod
    def for_schemas(cls, field: str) -> "TimeLimit":
        return cls(MAX_SCHEMA_SECONDS, field, "making its grammar")

    def check(self) -> None:
        if time.thread_time() > self._deadline:
            raise too_large(self._field, self._problem)
