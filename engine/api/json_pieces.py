"""JSON that is built and encoded a piece at a time, so that a long response never exists whole."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

Json = dict[str, Any]
Pieces = bytes | Iterator[bytes]  # Encoded JSON: plain bytes, unless it contains a LongList or a LongText.
PLACEHOLDER = b"\0"  # Encoded JSON never holds this byte.


class LongList:
    """A lazy list. Its items are made a batch at a time while it is encoded, so it can be encoded only once."""

    def __init__(self, batches: Iterable[list[Any]]) -> None:
        self._batches = batches

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        separator = b""
        for batch in filter(None, self._batches):
            encoded, postponed = _encode_short_parts(batch)
            yield from _fill_in(separator + encoded[1:-1], postponed)
            separator = b","
        yield b"]"

    def whole(self) -> list[Any]:
        return list(itertools.chain.from_iterable(self._batches))


class LongText:
    """A lazy string. Its parts are made while it is encoded, so it can be encoded only once."""

    def __init__(self, parts: Iterable[str]) -> None:
        self._parts = parts

    def pieces(self) -> Iterator[bytes]:
        yield b'"'
        for part in self._parts:
            yield msgspec.json.encode(part)[1:-1]
        yield b'"'

    def whole(self) -> str:
        return "".join(self._parts)


def encode_json(value: Any, before: bytes = b"", after: bytes = b"") -> Pieces:
    try:
        return before + msgspec.json.encode(value) + after
    except TypeError:  # The value contains a LongList or a LongText.
        encoded, postponed = _encode_short_parts(value)
        return _fill_in(before + encoded + after, postponed)


def materialized(value: Json) -> Json:
    """A copy of the value in which every `LongList`, `LongText` and `Raw` has become a plain value."""

    def plain(part: LongList | LongText | msgspec.Raw) -> Any:
        return msgspec.json.decode(part) if isinstance(part, msgspec.Raw) else part.whole()

    whole: Json = msgspec.to_builtins(value, enc_hook=plain)
    return whole


def _encode_short_parts(value: Any) -> tuple[bytes, list[LongList | LongText]]:
    """Returns the JSON with a placeholder for each `LongList` or `LongText`, and a list of the values left out."""
    postponed: list[LongList | LongText] = []

    def postpone(long_value: LongList | LongText) -> msgspec.Raw:
        postponed.append(long_value)
        return msgspec.Raw(PLACEHOLDER)

    return msgspec.json.encode(value, enc_hook=postpone), postponed


def _fill_in(encoded: bytes, postponed: list[LongList | LongText]) -> Iterator[bytes]:
    *parts, last = encoded.split(PLACEHOLDER)
    for part, long_value in zip(parts, postponed, strict=True):
        yield part
        yield from long_value.pieces()
    yield last
