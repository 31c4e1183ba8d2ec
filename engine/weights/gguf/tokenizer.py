"""Reads and checks a GGUF file's vocabulary, and finds its special tokens and chat templates."""

import enum
from pathlib import Path

import msgspec
from msgspec import Struct

from chairlift.engine.errors import StartError
from chairlift.engine.weights.gguf.header import Metadata, damaged
from chairlift.engine.weights.gguf.pre_tokenizers import PRE_TOKENIZERS

MAX_TOKEN_LENGTH = 1024  # The time to find a token's merges grows with the square of its length.
# A GGUF file names only one of a model's end tokens. Like llama.cpp, we recognise the others by their text.
END_TOKENS = frozenset(
    {
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),  # Llama 3
        *("<|endoftext|>", "<|im_end|>"),  # Qwen, SmolLM
        *("<eos>", "<turn|>", "<|tool_response>"),  # Gemma 4
        *("<|return|>", "<|call|>"),  # gpt-oss
    }
)
TEMPLATE_KEYS = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}


class TokenType(enum.IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class GgufTokenizer(Struct, frozen=True):
    """Each field is a GGUF metadata key without its prefix `tokenizer.ggml.`. Older files lack many of them."""

    model: str
    tokens: list[str]
    token_type: list[TokenType]
    pre: str = "(unnamed)"  # The pre-tokenizer's name, a key of `PRE_TOKENIZERS`.
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    prepend_scheme: str = msgspec.field(default="always", name="metaspace.prepend_scheme")
    nfc: bool | None = msgspec.field(default=None, name="normalizer.nfc")

    @property
    def is_byte_level(self) -> bool:
        """A tokenizer that is not byte-level is like SentencePiece, with a mark for spaces and byte fallback."""
        return self.model == "gpt2"

    @property
    def adds_bos(self) -> bool:
        if self.model == "gemma4":  # Gemma 4 needs the BOS token, though its earliest files say otherwise.
            return True
        if self.add_bos_token is not None:
            return self.add_bos_token
        return not self.is_byte_level or PRE_TOKENIZERS[self.pre].adds_bos

    def special_tokens(self) -> dict[str, str]:
        """Each special token's text, by the names that chat templates use."""
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
        }
        valid_ids = range(len(self.tokens))
        return {name: self.tokens[token] for name, token in ids.items() if token is not None and token in valid_ids}

    def eos_token_ids(self) -> list[int]:
        ids = [token for token in (self.eos_token_id, self.eot_token_id, self.eom_token_id) if token is not None]
        return ids + [token for token, text in enumerate(self.tokens) if text in END_TOKENS]


def read_tokenizer(path: Path, metadata: Metadata) -> GgufTokenizer:
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if keys.get("model") not in ("gpt2", "llama", "gemma4"):
        raise StartError(f"The tokenizer of {path}, {keys.get('model', 'none')}, is not supported.")
    try:
        tokenizer = msgspec.convert(keys, GgufTokenizer)
    except msgspec.ValidationError as error:
        raise damaged(path, f"its tokenizer is not valid: {error}") from None
    if tokenizer.is_byte_level and tokenizer.pre not in PRE_TOKENIZERS:
        supported = ", ".join(PRE_TOKENIZERS)
        raise StartError(f"The pre-tokenizer of {path}, {tokenizer.pre}, is not supported. Supported: {supported}.")
    count = len(tokenizer.tokens)
    if len(set(tokenizer.tokens)) != count:
        raise damaged(path, "its vocabulary has a token twice")
    if max(map(len, tokenizer.tokens), default=0) > MAX_TOKEN_LENGTH:
        raise damaged(path, f"it has a token of more than {MAX_TOKEN_LENGTH} characters")
    if len(tokenizer.token_type) != count or (tokenizer.model == "llama" and len(tokenizer.scores) != count):
        raise damaged(path, "the lists that describe its tokens differ in length")
    if tokenizer.model != "llama" and "merges" not in keys:
        raise damaged(path, "its tokenizer has no merges")
    return tokenizer


def read_chat_templates(tokenizer: GgufTokenizer, metadata: Metadata) -> dict[str, str]:
    """Restores a BOS token that the exporter took out of a template because llama.cpp adds it to every prompt."""
    bos_token = tokenizer.special_tokens().get("bos_token")
    templates = {}
    for name, key in TEMPLATE_KEYS.items():
        source = str(metadata.get(key, ""))
        if "{" not in source:  # It may be only the name of a template that is built into llama.cpp.
            continue
        lacks_bos = bos_token and tokenizer.adds_bos and "bos_token" not in source and bos_token not in source
        templates[name] = "{{ bos_token }}" + source if lacks_bos else source
    return templates
