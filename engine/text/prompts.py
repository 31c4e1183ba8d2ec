"""Checks a request against the model, and encodes its prompt."""

import contextlib
import functools
import hashlib
import sys
import threading
from array import array
from collections.abc import Collection, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import UNSET, Meta, Raw, structs
from tokenizers import Tokenizer

from chairlift.engine.disk_cache.location import cache_location
from chairlift.engine.encoded import Encoded, PromptImage, Tokenized
from chairlift.engine.errors import RequestError
from chairlift.engine.images.sources import Download, refuse_download
from chairlift.engine.lru_cache import LruCache
from chairlift.engine.messages import GenerateTask, TokenizeTask
from chairlift.engine.protocol import (
    MAX_CHOICES,
    MAX_LISTED_TOKENS,
    UNREADABLE,
    Options,
    Resume,
    Tokens,
    resumed_choices,
)
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.messages import (
    ChatMessage,
    ImagePart,
    replace_images_with_marks,
    replace_images_with_notes,
)
from chairlift.engine.text.chat.sections import find_boundaries, split_sections
from chairlift.engine.text.chat.templates import ChatTemplates, RenderedChat
from chairlift.engine.text.limits import MAX_ENCODED_CHARACTERS, MAX_VALUES, count_values, too_large
from chairlift.engine.text.options import OptionReader, decode_field
from chairlift.engine.text.prompt_images import EncodeText, ImagePlacer
from chairlift.engine.text.rules import RuleMaker
from chairlift.engine.text.token_filter import make_token_filter
from chairlift.engine.text.vocabulary import Vocabulary
from chairlift.engine.weights.checkpoint import Checkpoint

MAX_TOKENIZE_LENGTH = 1 << 20  # The most characters or ids in a `tokenize` command.
MAX_TOKENIZE_TOKENS = 2 << 20  # The most tokens that a `tokenize` command's text may have.
MAX_CHARACTERS_PER_TOKEN = 64  # Text longer than this times the context length is never encoded whole.
# The tokenizer needs hundreds of bytes of memory for each token, so a long text's tokens are first counted in pieces.
PIECE_CHARACTERS = 1 << 16
MAX_TOKENS_PER_CUT = 64  # Cutting a text in two adds fewer than this many tokens to its count.
SECTION_CACHE_BYTES = 32 << 20  # A chat is cut at special tokens into sections, whose token ids are cached.
HUGE_TEXT_CHARACTERS = 1 << 20
MAX_PROMPT_TOP_LOGPROBS = 20 << 18  # Prompt tokens times `top_logprobs`. This many make a message of 70 MB.
USAGE_HINTS = {
    "generate": "It generates text. To embed or rerank, serve a checkpoint that has sentence-transformers files.",
    "embed": "It is an embedder, for /v1/embeddings and client.embed.",
    "rerank": "It is a reranker, for /v1/rerank and client.rerank.",
}
TextOrIds = TypeVar("TextOrIds", str, list[int])


class Prompt(NamedTuple):
    content: str | list[int]
    chat: RenderedChat | None = None  # Set if the text was rendered from messages.
    image_parts: Sequence[ImagePart] = ()  # The text has a numbered marker word in place of each of these.
    replaced_images: int = 0  # How many images were replaced by a line of text, because the model reads no images.


def truncate(content: TextOrIds, length: int, options: Options) -> TextOrIds:
    return content[:length] if options.truncation_side == "right" else content[-length:]


def check_characters(text: str) -> None:
    if len(text) > MAX_ENCODED_CHARACTERS:
        raise too_large("prompt", f"it has more than {MAX_ENCODED_CHARACTERS:,} characters")


class PromptEncoder:
    """Several threads may use one encoder at once."""

    def __init__(
        self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings, download: Download = refuse_download
    ) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._vocabulary = Vocabulary(tokenizer)
        self._templates = ChatTemplates(checkpoint, self._vocabulary.added_tokens, settings)
        self._rule_maker = RuleMaker(checkpoint, tokenizer, self._vocabulary.added_tokens)
        self._option_reader = OptionReader()
        self._section_boundaries = find_boundaries(tokenizer)
        self._section_cache: LruCache[array[int]] = LruCache(SECTION_CACHE_BYTES, size_of=sys.getsizeof)
        self._image_placer = None
        if preprocessing := checkpoint.preprocessing:
            added_tokens = self._vocabulary.added_tokens
            disk = cache_location(settings, checkpoint)
            self._image_placer = ImagePlacer(preprocessing, added_tokens, settings.max_images, download, disk)
        self._huge_text_lock = threading.Lock()
        longest_resume = max(checkpoint.max_model_len, MAX_CHOICES)
        self._resume_type = Annotated[Resume, Meta(max_length=longest_resume)] | None

    def tokenize(self, task: TokenizeTask) -> Tokenized:
        options = Options(**self._option_reader.read(task.options).values)
        prompt = self._read_prompt(task.prompt, options)
        length = len(prompt.content)
        is_too_long = length > MAX_TOKENIZE_LENGTH
        if not is_too_long and isinstance(prompt.content, str):
            is_too_long = self._characters_exceeding(MAX_TOKENIZE_TOKENS, prompt.content, options) < length
        if is_too_long:
            raise too_large("prompt", f"at a length of {length:,} it is far too long")
        if prompt.image_parts:
            encode = functools.partial(self._encode_text, add_special_tokens=False)
            ids, _ = self._encode_with_images(prompt, options, task.key, encode, MAX_TOKENIZE_TOKENS)
        else:
            ids = self._token_ids(prompt, options)
        return Tokenized(task.request, Tokens(0, ids, [self._vocabulary[token] for token in ids]))

    def encode(self, task: GenerateTask) -> Encoded:
        context = self._checkpoint.max_model_len
        given = self._option_reader.read(task.options)
        options = self._with_defaults({"seed": task.seed, **given.values})
        self._check_options(options, task)
        prompt = self._read_prompt(task.prompt, options)
        opening_tokens = 0  # The tokens before the user's first message: the system messages and the tools.
        images: list[PromptImage] = []
        encodes_whole_text = options.truncate_prompt_tokens or options.add_special_tokens
        if (chat := prompt.chat) and (prompt.image_parts or not encodes_whole_text):
            encode = functools.partial(self._encode_chat, options=options, key=task.key)
            if prompt.image_parts:
                ids, images = self._encode_with_images(prompt, options, task.key, encode, context)
            else:
                ids = encode(chat.text)
            prompt = prompt._replace(content=ids)
            if chat.opening:  # The opening's last token is not counted, because it may merge with the text after it.
                opening_tokens = len(encode(chat.opening)) - 1
        elif isinstance(prompt.content, str):
            prompt = prompt._replace(content=self._fit_to_context(prompt.content, options))
        ids = self._token_ids(prompt, options)
        if not ids:
            raise RequestError.invalid("prompt", "it is empty")
        if len(ids) >= context:
            raise RequestError.too_long(f"its {len(ids)} tokens", context)
        options = structs.replace(options, max_tokens=min(options.max_tokens, context - len(ids)))
        if options.min_tokens > options.max_tokens:
            raise RequestError.invalid("min_tokens", f"it is above max_tokens, which is {options.max_tokens}")
        if options.prompt_logprobs and len(ids) * options.top_logprobs > MAX_PROMPT_TOP_LOGPROBS:
            limit = MAX_PROMPT_TOP_LOGPROBS // len(ids)
            raise too_large("top_logprobs", f"with a prompt of {len(ids):,} tokens, it can be at most {limit}")
        rules = self._rule_maker.make(options, given.schemas_digest, prompt.chat)
        encode_word = functools.partial(self._encode_text, add_special_tokens=False)
        token_filter = make_token_filter(options, encode_word, self._checkpoint.config.vocab_size)
        rules = structs.replace(rules, token_filter=token_filter)
        choices = resumed_choices(decode_field("resume", given.resume, self._resume_type), options.n)
        finished_choice_lengths = [each for each in choices if isinstance(each, int)]
        return Encoded(
            request=task.request,
            tenant=task.tenant,
            prompt=ids,
            options=options,
            rules=rules,
            outputs=self._resumed_outputs(choices, options, rules.eos_token_ids),
            key=task.key,
            finished_tokens=sum(min(max(count, 0), context) for count in finished_choice_lengths),
            opening_tokens=opening_tokens,
            images=images,
            replaced_images=prompt.replaced_images,
        )

    def _with_defaults(self, given: dict[str, Any]) -> Options:
        """Apply the model's defaults. The request's `logit_bias` is merged into the model's, which bans some tokens."""
        defaults = self._checkpoint.default_options
        biases = {**defaults.get("logit_bias", {}), **given.get("logit_bias", {})}
        if len(biases) > MAX_LISTED_TOKENS:
            problem = f"with the tokens that the model suppresses, it has more than {MAX_LISTED_TOKENS}"
            raise RequestError.invalid("logit_bias", problem)
        return Options(**{**defaults, **given, "logit_bias": biases})

    def _check_task(self, options: Options) -> None:
        served = self._checkpoint.task
        if options.task != served:
            raise RequestError.invalid("model", f"this model cannot {options.task}. {USAGE_HINTS[served]}")

    def _check_options(self, options: Options, task: GenerateTask) -> None:
        self._check_task(options)
        if options.n != task.choices:  # Two decoders can disagree on `n` only if the msgpack map repeats it.
            raise RequestError.invalid("options", "the option n is given twice")
        self._check_ids("stop_token_ids", options.stop_token_ids)
        self._check_ids("logit_bias", options.logit_bias)
        self._check_ids("allowed_token_ids", options.allowed_token_ids or ())
        if options.top_logprobs and not (options.logprobs or options.prompt_logprobs):
            raise RequestError.invalid("top_logprobs", "it needs logprobs")

    def _resumed_outputs(
        self, choices: list[list[int] | int], options: Options, eos_token_ids: list[int]
    ) -> dict[int, list[int]]:
        """The output so far of each choice that is unfinished."""
        outputs = {choice: ids for choice, ids in enumerate(choices) if isinstance(ids, list)}
        if len(choices) != options.n or not outputs:
            problem = f"it needs a list of ids, or null, for each of the {options.n} choices"
            raise RequestError.invalid("resume", problem)
        eos_ids = set(eos_token_ids)
        for ids in outputs.values():
            self._check_ids("resume", ids)
            if len(ids) >= options.max_tokens or not eos_ids.isdisjoint(ids):
                raise RequestError.invalid("resume", "that answer has already ended")
        return outputs

    def _read_prompt(self, raw: Raw, options: Options) -> Prompt:
        with contextlib.suppress(*UNREADABLE):  # Try text or ids first. A chat fails this attempt at once.
            return Prompt(msgspec.msgpack.decode(raw, type=str | list[int]))
        if len(raw) > MAX_VALUES:  # Every value takes at least one byte.
            count_values("prompt", raw)  # Raises RequestError if there are too many.
        messages = decode_field("prompt", raw, str | list[int | ChatMessage])
        if any(isinstance(message, int) for message in messages):
            raise RequestError.invalid("prompt", "it mixes token ids and chat messages")
        image_parts = replace_images_with_marks(messages) if self._image_placer else []
        replaced_images = 0 if self._image_placer else replace_images_with_notes(messages)
        chat = self._templates.render(messages, options)
        return Prompt(chat.text, chat, image_parts, replaced_images)

    def _encode_with_images(
        self, prompt: Prompt, options: Options, key: str, encode: EncodeText, max_tokens: int
    ) -> tuple[list[int], list[PromptImage]]:
        assert self._image_placer
        assert isinstance(prompt.content, str)
        tower = self._checkpoint.tower
        if options.add_special_tokens:
            raise RequestError.invalid("add_special_tokens", "it does not go with images")
        # With `whole_images`, an image's tokens attend to later ones, so their logits are not next-token predictions.
        if options.prompt_logprobs and tower and tower.whole_images:
            raise RequestError.invalid("prompt_logprobs", "this model cannot give them for a prompt with images")
        check_characters(prompt.content)
        files = self._image_placer.read_files(prompt.image_parts)
        # The frontend sends one huge text at a time, because encoding it takes so much memory. It cannot tell how much
        # of a prompt with images is text, so such prompts take turns here.
        with self._huge_text_lock if len(prompt.content) > HUGE_TEXT_CHARACTERS else contextlib.nullcontext():
            ids, images = self._image_placer.place(prompt.content, files, encode, max_tokens, (key, options.cache_salt))
        if len(self._truncated(ids, options)) < len(ids):
            problem = f"the prompt has {len(ids):,} tokens, and a prompt with images cannot be truncated"
            raise RequestError.invalid("truncate_prompt_tokens", problem)
        return ids, images

    def _encode_chat(self, text: str, options: Options, key: str) -> list[int]:
        """Encode a chat in cached sections. The cache is per API key and salt, so timing cannot leak others' text."""
        context = self._checkpoint.max_model_len
        ids: list[int] = []
        for section in split_sections(text, self._section_boundaries):
            if len(ids) >= context:
                raise RequestError.too_long(f"its first {len(ids)} tokens", context)
            digest = hashlib.sha256(msgspec.msgpack.encode((key, options.cache_salt, section))).digest()
            ids += self._section_cache.get(digest, functools.partial(self._encode_section, section, options))
        check_characters(text)
        return ids

    def _encode_section(self, section: str, options: Options) -> "array[int]":
        return array("i", self._encode_text(self._fit_to_context(section, options), add_special_tokens=False))

    def _fit_to_context(self, text: str, options: Options) -> str:
        """Refuse text that is clearly too long for the context, or shorten it if the request allows truncation."""
        context = self._checkpoint.max_model_len
        candidate = truncate(text, MAX_CHARACTERS_PER_TOKEN * context, options)
        if options.truncate_prompt_tokens:
            text = truncate(candidate, self._characters_exceeding(context, candidate, options), options)
        elif len(candidate) < len(text) or self._characters_exceeding(context, text, options) < len(text):
            raise RequestError.too_long(f"its {len(text):,} characters", context)
        check_characters(text)
        return text

    def _characters_exceeding(self, tokens: int, text: str, options: Options) -> int:
        """How many characters of `text` surely hold more than `tokens` tokens, or `len(text)` if no shorter part does.

        Characters are counted from whichever end truncation keeps.
        """
        counted = 0
        for length in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            start = length - PIECE_CHARACTERS if options.truncation_side == "right" else len(text) - length
            counted += len(self._encode_text(text[start : start + PIECE_CHARACTERS], add_special_tokens=False))
            counted -= MAX_TOKENS_PER_CUT
            if counted > tokens:
                return length
        return len(text)

    def _token_ids(self, prompt: Prompt, options: Options) -> list[int]:
        if isinstance(prompt.content, list):
            ids = prompt.content
        elif prompt.content:
            # A chat template writes its own special tokens.
            wants_special = prompt.chat is None if options.add_special_tokens is UNSET else options.add_special_tokens
            bos_token = self._templates.special_tokens.get("bos_token")
            has_bos = bos_token and prompt.content.startswith(bos_token)
            ids = self._encode_text(prompt.content, add_special_tokens=wants_special and not has_bos)
        else:
            ids = []
        self._check_ids("prompt", ids)
        return self._truncated(ids, options)

    def _truncated(self, ids: list[int], options: Options) -> list[int]:
        length = options.truncate_prompt_tokens
        if length is UNSET:
            return ids
        if length == -1:
            context = self._checkpoint.max_model_len
            length = context - options.max_tokens if options.max_tokens < context else context - 1
        return truncate(ids, length, options)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """Uses the batch call even for one text, because that call releases the GIL and skips the offsets."""
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _check_ids(self, field: str, ids: Collection[int]) -> None:
        if not ids:
            return
        size = self._checkpoint.config.vocab_size
        for token in (min(ids), max(ids)):
            if not 0 <= token < size:
                raise RequestError.invalid(field, f"token id {token} is outside the vocabulary, 0 to {size - 1}")
