"""From the bytes of a request's body to its JSON.

The parser holds the GIL, and its time and memory grow with the count of values more than with the bytes. So the values
of a large body are counted first. The parser also releases the GIL between numbers, as token id lists can be long.
"""

import codecs
import json
from collections.abc import Callable
from typing import Any

import msgspec

from chairlift.engine.api.json_pieces import Json
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_TEXT_REQUEST_BYTES

MAX_VALUES = 1_100_000  # Enough for the longest list of token ids that a detokenize request may have.
MAX_STRINGS_AND_CONTAINERS = 200_000
BYTES_BETWEEN_PAUSES = 16 << 10
DIGITS_BETWEEN_PAUSES = 2048


def read_body(data: bytes | bytearray, **parser_hooks: Any) -> Json:
    """Uses `json`, which accepts NaN and lone surrogates, so that a later check can name the field that has them.

    A body that is large enough to be mostly images goes to msgspec instead, which parses the bytes in place. `json`
    needs them as one string first, and a single emoji makes that string take four bytes for each character.
    """
    try:
        if len(data) > MAX_TEXT_REQUEST_BYTES:
            start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
            body = msgspec.json.decode(memoryview(data)[start:])
        else:
            body = json.loads(data.decode("utf-8-sig", "surrogatepass"), **parser_hooks)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise RequestError(f"The body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    return body


def read_large_body(data: bytes | bytearray, pause: Callable[[], None]) -> Json:
    """`read_body` for a worker thread. `pause` is called often, and should let other threads have the GIL."""
    check_value_count(data, pause)
    return read_body(data, parse_int=pausing(int, pause), parse_float=pausing(float, pause))


def pausing(parse_number: Callable[[str], float], pause: Callable[[], None]) -> Callable[[str], float]:
    digits = 0

    def parse(text: str) -> float:
        nonlocal digits
        digits += len(text)
        if digits > DIGITS_BETWEEN_PAUSES:
            digits = 0
            pause()
        return parse_number(text)

    return parse


def check_value_count(data: bytes | bytearray, pause: Callable[[], None]) -> None:
    """Counts quotes, and the commas and brackets that are outside strings."""
    quotes = 0
    commas = 0
    containers = 0
    open_escape = b""  # A backslash that ended the last piece.
    for start in range(0, len(data), BYTES_BETWEEN_PAUSES):
        piece = open_escape + data[start : start + BYTES_BETWEEN_PAUSES]
        if quotes % 2 and b'"' not in piece and b"\\" not in piece:
            continue  # The piece lies inside a long string, such as an image in base64.
        piece = piece.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        open_escape = b"\\" if piece.endswith(b"\\") else b""
        stretches = piece.split(b'"')  # The stretches alternate between inside and outside a string.
        first_outside = quotes % 2
        outside = b"".join(stretches[first_outside::2])
        quotes += len(stretches) - 1
        commas += outside.count(b",")
        containers += outside.count(b"[") + outside.count(b"{")
        if quotes // 2 + containers > MAX_STRINGS_AND_CONTAINERS:
            raise too_many_error(MAX_STRINGS_AND_CONTAINERS, "strings, lists and objects")
        if commas + containers > MAX_VALUES:
            raise too_many_error(MAX_VALUES, "values")
        pause()


def too_many_error(limit: int, what: str) -> RequestError:
    return RequestError(f"The body is over the limit of {limit:,} JSON {what}.", "too_large")


def is_token_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {int}


def read_messages(messages: list[Any] | None) -> list[Any]:
    if not messages or not all(isinstance(message, dict) for message in messages):
        raise RequestError.invalid("messages", "it must be a list of one or more messages")
    return messages
