"""Loads the tokenizer, and gives the bytes that each token stands for."""

import json
import re
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from chairlift.engine.errors import StartError
from chairlift.engine.weights.checkpoint import read_tokenizer_json

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def load_tokenizer(model: Path) -> Tokenizer:
    source = read_tokenizer_json(model)
    try:
        tokenizer = Tokenizer.from_str(source)
    except Exception as error:  # The library raises nothing narrower.
        raise StartError(f"Cannot read the tokenizer of {model}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def byte_level_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a printable byte as itself, and the others as U+0100 onwards."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    alphabet = {chr(byte): bytes([byte]) for byte in printable}
    return alphabet | {chr(256 + index): bytes([byte]) for index, byte in enumerate(others)}


def decoder_stages(tokenizer: Tokenizer) -> list[dict[str, Any]]:
    if not tokenizer.decoder:
        return []
    decoder = json.loads(tokenizer.decoder.__getstate__())
    return list(decoder.get("decoders", [decoder]))


class Vocabulary(dict[int, bytes]):
    """Maps token ids to bytes, as the tokenizer's decoder would in the middle of a text. Filled on demand."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.added_tokens = {entry.content: token for token, entry in added.items()}
        self.special = frozenset(token for token, entry in added.items() if entry.special)  # The special tokens' ids.
        self.special_texts = frozenset(added[token].content for token in self.special)
        # Caches the token sets and stop strings that `stream_setup.py` builds, which suit only this vocabulary.
        self.stream_setups: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()
        self._alphabet: dict[str, bytes] = {}
        self._replacements: list[tuple[str, str]] = []
        self._has_byte_fallback = False
        self._subword_prefix = ""
        self._separator = b"" if tokenizer.decoder else b" "  # Without a decoder, tokens are words.
        for stage in decoder_stages(tokenizer):
            self._add_stage(stage)

    def _add_stage(self, stage: dict[str, Any]) -> None:
        match stage:
            case {"type": "ByteLevel"}:
                self._alphabet = byte_level_alphabet()
            case {"type": "Metaspace", "replacement": mark}:
                self._replacements.append((mark, " "))
            case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                self._replacements.append((old, new))
            case {"type": "ByteFallback"}:
                self._has_byte_fallback = True
            case {"type": "WordPiece", "prefix": prefix}:
                self._subword_prefix = prefix
                self._separator = b" "
            case {"type": "Fuse"} | {"type": "Strip", "stop": 0}:
                pass  # Fuse only joins tokens. This Strip trims only the whole text's start, which is in the prompt.
            case _:
                raise StartError(f"The tokenizer's {stage['type']} decoder is not supported.")

    def ids_of(self, texts: Iterable[str]) -> set[int]:
        """The token id of each text that is a single token. Other texts are skipped."""
        tokens = map(self._tokenizer.token_to_id, texts)
        return {token for token in tokens if token is not None}

    def text_of(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def __missing__(self, token: int) -> bytes:
        piece = self._tokenizer.id_to_token(token) or ""  # A model's vocabulary can be padded past the tokenizer's.
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self._has_byte_fallback and (byte := BYTE_TOKEN.fullmatch(piece)):
            self[token] = bytes.fromhex(byte[1])
        elif self._subword_prefix and piece.startswith(self._subword_prefix):
            self[token] = piece.removeprefix(self._subword_prefix).encode()
        elif all(character in self._alphabet for character in piece):
            self[token] = b"".join(self._alphabet[character] for character in piece)
        else:
            self[token] = self._separator + piece.encode()
        return self[token]
