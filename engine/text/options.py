"""Reads a request's options from msgpack. A large option is read once, and shared by requests that repeat it."""

import difflib
import hashlib
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, structs

from chairlift.engine.errors import RequestError, first_line
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.protocol import UNREADABLE, Options
from chairlift.engine.text.limits import MAX_SCHEMA_OPTION_BYTES, count_values, too_large

OPTION_TYPES = {field.name: field.type for field in structs.fields(Options)}
SCHEMA_OPTIONS = ("tools", "tool_choice", "response_format", "structured_outputs")
RawOptions = Annotated[dict[str, Raw], Meta(max_length=1024)]  # A map of over 1024 keys is refused unread.
NULL = Raw(msgspec.msgpack.encode(None))
MAX_NESTING = 64
SMALL_OPTION_BYTES = 256  # An option up to this size is quicker to read again than to cache.
CACHE_BYTES = 64 << 20
BYTES_PER_VALUE = 100  # About what Python needs for a small string, list or dict.


class DecodedOptions(NamedTuple):
    values: dict[str, Any]  # Other requests may share these values, so they must not be changed.
    resume: Raw  # The option `resume`, still undecoded: the tokens of an interrupted answer that is to be continued.
    schemas_digest: bytes  # A hash of the `SCHEMA_OPTIONS` that were given, used as a cache key for their grammar.


class LargeOption(NamedTuple):
    value: Any
    size: int  # An estimate of its bytes in memory.


class OptionReader:
    def __init__(self) -> None:
        self._large_options: LruCache[LargeOption] = LruCache(CACHE_BYTES, size_of=lambda option: option.size)

    def read(self, raw: Raw) -> DecodedOptions:
        """Decode and check the options. An option that is null counts as left out."""
        fields: dict[str, Raw] = decode_field("options", raw, RawOptions)
        resume = fields.pop("resume", NULL)
        values = {}
        schemas_hash = hashlib.sha256()
        for name, field in fields.items():
            check_option_name(name)
            if field == NULL:
                continue
            if name in SCHEMA_OPTIONS:
                if len(field) > MAX_SCHEMA_OPTION_BYTES:
                    raise too_large(name, f"it is over the limit of {MAX_SCHEMA_OPTION_BYTES >> 20} MiB")
                schemas_hash.update(name.encode())
                schemas_hash.update(field)
            values[name] = self._read_cached(name, field)
        if values.get("top_p") == 0:  # The likeliest token is always kept, so top_p=0 means greedy sampling.
            values |= {"top_p": 1.0, "top_k": 1}
        if values.get("truncate_prompt_tokens") == 0:
            raise RequestError.invalid("truncate_prompt_tokens", "it must be a count of tokens, or -1 for all that fit")
        return DecodedOptions(values, resume, schemas_hash.digest())

    def _read_cached(self, name: str, raw: Raw) -> Any:
        if len(raw) <= SMALL_OPTION_BYTES:
            return read_option(name, raw)
        key = (name, hashlib.sha256(raw).digest())
        return self._large_options.get(key, lambda: read_large_option(name, raw)).value


def decode_field(name: str, raw: Raw, expected_type: Any) -> Any:
    try:
        return msgspec.msgpack.decode(raw, type=expected_type)
    except UNREADABLE as error:
        raise RequestError.invalid(name, first_line(error)) from None


def convert_option(name: str, value: Any, expected_type: Any) -> Any:
    try:
        return msgspec.convert(value, expected_type, str_keys=name == "logit_bias")  # In JSON, these keys are strings.
    except msgspec.ValidationError as error:
        raise RequestError.invalid(name, first_line(error)) from None


def check_option_name(name: str) -> None:
    if name in OPTION_TYPES:
        return
    shown = name[:64]
    similar = difflib.get_close_matches(shown, [*OPTION_TYPES, "resume"], n=1)
    hint = f"; did you mean {similar[0]}?" if similar else ""
    raise RequestError.invalid(shown, f"no such option{hint}")


def read_large_option(name: str, raw: Raw) -> LargeOption:
    size = len(raw) + BYTES_PER_VALUE * count_values(name, raw)
    return LargeOption(read_option(name, raw), size)


def read_option(name: str, raw: Raw) -> Any:
    value = decode_field("options", raw, Any)
    check_nesting(name, value)
    if name == "stop" and isinstance(value, str):
        value = [value]
    if name == "stop" and isinstance(value, list):
        value = [stop for stop in value if stop != ""]
    return convert_option(name, value, OPTION_TYPES[name])


def check_nesting(name: str, value: Any) -> None:
    current_level = [value]
    for _ in range(MAX_NESTING + 1):
        next_level: list[Any] = []
        for each in current_level:
            if isinstance(each, dict):
                next_level += each.values()
            elif isinstance(each, list):
                next_level += each
        if not next_level:
            return
        current_level = next_level
    raise RequestError.invalid(name, f"it is nested more than {MAX_NESTING} deep")
