"""Decodes the engine's ZeroMQ frames into events. Large options that many `Accepted` events repeat are decoded once."""

from typing import Any

from msgspec import Raw, msgpack, structs

from chairlift.engine.protocol import Accepted, Delta, EngineInfo, Event, Failure, Health, Options, Reserved, Tokens
from chairlift.engine.requests.backlog import RawAccepted

OPTION_TYPES = {field.name: field.type for field in structs.fields(Options)}
SMALL_TOTAL_BYTES = 2048  # Options that are smaller than this in total are decoded in one go.
LARGE_OPTION_BYTES = 256  # A single option is shared between requests only if it is larger than this.


class EventDecoder:
    """Requests with an equal large option, such as one schema for many prompts, share its decoded value."""

    def __init__(self) -> None:
        self._decoder = msgpack.Decoder(list[RawAccepted | Delta | Failure | EngineInfo | Tokens | Reserved | Health])
        self._last_values: dict[str, tuple[Raw, Any]] = {}  # Each option's last large value, encoded and decoded.

    def decode(self, frame: bytes) -> list[Event]:
        events: list[Any] = self._decoder.decode(frame)
        return [self._decode_accepted(each) if type(each) is RawAccepted else each for each in events]

    def _decode_accepted(self, event: RawAccepted) -> Accepted:
        token_ids = msgpack.decode(event.prompt_token_ids, type=list[int])
        return Accepted(event.id, event.request, token_ids, self._decode_options(event.options), event.model)

    def _decode_options(self, encoded: Raw) -> Options:
        if len(encoded) < SMALL_TOTAL_BYTES:
            return msgpack.decode(encoded, type=Options)
        fields = msgpack.decode(encoded, type=dict[str, Raw])
        large = [name for name in OPTION_TYPES if len(fields.get(name, b"")) > LARGE_OPTION_BYTES]
        shared = {name: self._shared_value(name, fields.pop(name)) for name in large}
        return structs.replace(msgpack.decode(msgpack.encode(fields), type=Options), **shared)

    def _shared_value(self, name: str, encoded: Raw) -> Any:
        if name not in self._last_values or self._last_values[name][0] != encoded:
            # The bytes are copied, because a view would keep the whole frame in memory.
            self._last_values[name] = (encoded.copy(), msgpack.decode(encoded, type=OPTION_TYPES[name]))
        return self._last_values[name][1]
