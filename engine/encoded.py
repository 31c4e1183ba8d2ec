"""A request after the tokenizer, in two forms: as plain values, and packed into bytes to be sent and queued."""

import functools
import sys
from array import array
from collections.abc import Sequence
from typing import Literal
from weakref import WeakValueDictionary

from msgspec import Struct, field, msgpack, structs

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Options, Tokens


class Tokenized(Struct):
    """The result of a request that asks only for its prompt's tokens."""

    request: int
    tokens: Tokens


class Thinking(Struct, frozen=True, array_like=True):
    """The tokens that enclose a model's reasoning."""

    start: int
    end: int
    state: Literal["open", "possible"]  # Whether the prompt ends inside the reasoning, or the model may start it.
    syntax: str = "think"  # A key of THINKING_SYNTAXES, the ways in which models mark their reasoning.
    line_breaks: list[int] = []  # The tokens of the blank line that chat templates write after `end`.


class TokenFilter(Struct, frozen=True, array_like=True):
    """The tokens that may be sampled, given `allowed_token_ids` and `bad_words`."""

    mask: bytes  # A bit for each token, in words of 32 bits, as the sampler takes them.
    bad_sequences: list[list[int]]  # The last token of a bad sequence may not follow its other tokens.


class OutputRules(Struct, frozen=True, array_like=True):
    """What the tokenizer has worked out about the form of the output."""

    eos_token_ids: list[int] = []
    grammar: str | None = None  # The grammar is in llguidance's Lark syntax.
    thinking: Thinking | None = None
    tool_format: str | None = None  # The key in CALL_SYNTAXES of the syntax in which tool calls are parsed.
    checked_tools: list[str] = []  # The tools with a valid schema, against which each finished call is validated.
    checked_answer: str | None = None  # The answer's schema as JSON, if the grammar enforces only a part of it.
    first_text_tokens: int = sys.maxsize  # In a reranker's pair of texts, the tokens before the document.
    must_call: bool = False  # The grammar allows nothing but tool calls.
    token_filter: TokenFilter | None = None


class Tile(Struct, frozen=True, array_like=True, gc=False):
    """A rectangle of an image that the vision tower encodes as a whole, and the prompt's tokens that stand for it.

    The token in row r and column c of the tile is at position `start + r * row_stride + c` of the prompt.
    """

    start: int
    rows: int
    columns: int
    row_stride: int  # More than `columns` if the model puts a text token after each row.

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def end(self) -> int:
        """The position after the tile's last token."""
        return self.start + (self.rows - 1) * self.row_stride + self.columns


class PromptImage(Struct, frozen=True, array_like=True, gc=False):
    digest: bytes  # A SHA-256 hash of `file`, and of the settings that decide its pixels.
    file: bytes  # The image as the client sent it, such as a PNG file.
    tiles: list[Tile]  # In the prompt's order.


class Encoded(Struct):
    """A request that the tokenizer has checked. It is sent and queued as a `PackedRequest`."""

    request: int  # The request's internal number.
    tenant: int  # The number of the client or user, for fair scheduling.
    prompt: Sequence[int]
    options: Options
    rules: OutputRules = OutputRules()
    outputs: dict[int, list[int]] = field(default_factory=lambda: {0: []})  # Each unfinished choice's output.
    key: str = ""  # The name of the client's API key.
    finished_tokens: int = 0  # If the client is resuming an interrupted answer: its finished choices' token count.
    opening_tokens: int = 0  # The tokens before a chat's first turn: its system messages and tools.
    images: list[PromptImage] = []  # In the prompt's order.
    replaced_images: int = 0  # How many images in tools' results became notes, because the model reads no images.


class SharedOptions:
    """Options in msgpack. The prompts of one API call have equal options, so each process holds one copy."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def pack(cls, options: Options, rules: OutputRules) -> "SharedOptions":
        return cls(msgpack.encode((options, rules)))

    @functools.cached_property
    def unpacked(self) -> tuple[Options, OutputRules]:
        return msgpack.decode(self.data, type=tuple[Options, OutputRules])


class SharedOptionsTable:
    """Keeps a single copy of equal options, for as long as any request refers to that copy."""

    def __init__(self) -> None:
        self._copies: WeakValueDictionary[bytes, SharedOptions] = WeakValueDictionary()

    def intern(self, data: bytes) -> SharedOptions:
        return self._copies.setdefault(data, SharedOptions(data))


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return array("i", tokens).tobytes()


def unpack_tokens(data: bytes) -> "array[int]":
    return array("i", data)


def count_tokens(data: bytes) -> int:
    return len(data) // 4


class PackedRequest(Struct, tag=True, array_like=True, gc=False):
    """An `Encoded` request as bytes, which are cheap to send and take a tenth of the memory while it waits."""

    request: int
    tenant: int
    key: str
    prompt: bytes
    outputs: dict[int, bytes]  # Each unfinished choice's output. After a crash, the tokens already sent to the client.
    sampling: SharedOptions  # The options that the executor reads.
    text: SharedOptions  # The options that the detokenizer reads.
    seed: int
    max_tokens: int
    priority: int
    cache_salt: str
    prompt_logprobs: bool
    has_grammar: bool
    generates: bool  # False for an embedding or a score, which samples no token.
    first_turn_tokens: int  # The tokens before the first turn. A recurrent model saves its state there for reuse.
    recovered: bool = False  # The client had been sent tokens before the engine crashed and restarted.
    adapter_path: str = ""  # The server's own copy of the request's LoRA adapter, if it uses one.
    adapter_hash: str = ""  # A hash of that adapter's files. Unlike the path, it survives a server restart.
    images: list[PromptImage] = []  # In the prompt's order.

    @classmethod
    def pack(cls, encoded: Encoded, first_turn_tokens: int = 0) -> "PackedRequest":
        options = encoded.options
        rules = encoded.rules
        # Clear what only the tokenizer needs, and the seed and max_tokens, which differ between one call's prompts.
        # Of the two output formats, later stages need to know only whether one was given.
        common = structs.replace(
            options,
            seed=0,
            max_tokens=1,
            chat_template_kwargs={},
            allowed_token_ids=None,
            bad_words=(),
            response_format=options.response_format and {"given": True},
            structured_outputs=options.structured_outputs and {"given": True},
            tool_choice=options.tool_choice if isinstance(options.tool_choice, str) else "required",
        )
        sampling = SharedOptions.pack(
            structs.replace(common, tools=[], stop=()),
            structs.replace(rules, checked_tools=[], checked_answer=None),
        )
        text = SharedOptions.pack(
            structs.replace(common, tools=options.tools if rules.tool_format else [], logit_bias={}),
            structs.replace(rules, grammar=None, token_filter=None),
        )
        return cls(
            request=encoded.request,
            tenant=encoded.tenant,
            key=encoded.key,
            prompt=pack_tokens(encoded.prompt),
            outputs={choice: pack_tokens(output) for choice, output in encoded.outputs.items()},
            sampling=sampling,
            text=text,
            seed=options.seed,
            max_tokens=options.max_tokens,
            priority=options.priority,
            cache_salt=options.cache_salt,
            prompt_logprobs=options.prompt_logprobs,
            has_grammar=rules.grammar is not None,
            generates=options.task == "generate",
            first_turn_tokens=first_turn_tokens,
            images=encoded.images,
        )

    @property
    def cache_scope(self) -> tuple[str, str, str]:
        """Only requests with the same scope share cached prefixes."""
        return self.key, self.cache_salt, self.adapter_hash

    @property
    def prompt_tokens(self) -> int:
        return count_tokens(self.prompt)

    @property
    def image_bytes(self) -> int:
        return sum(len(image.file) for image in self.images)

    @property
    def longest_tokens(self) -> int:
        """The length of the prompt plus that of the longest output that the request resumes from."""
        return self.prompt_tokens + max(map(count_tokens, self.outputs.values()))

    def check_fits(self, longest_sequence: int) -> None:
        min_output_tokens = 1 if self.generates else 0
        if self.longest_tokens + min_output_tokens > longest_sequence:
            raise RequestError.too_long(f"its {self.longest_tokens} tokens", longest_sequence)

    def unpack(self, shared: SharedOptions) -> tuple[Options, OutputRules]:
        """Decode `self.sampling` or `self.text`, and put this request's own seed and max_tokens back in."""
        options, rules = shared.unpacked
        return structs.replace(options, seed=self.seed, max_tokens=self.max_tokens), rules
