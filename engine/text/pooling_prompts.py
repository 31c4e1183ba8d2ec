"""Checks and encodes requests for an embedder or a reranker. A reranker's input is a pair: a query and a document.

A `task` parameter is the message that carries a request. The option `task` is the pooling task: embed or rerank.
"""

import secrets
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import UNSET, Raw, structs
from tokenizers import Encoding, Tokenizer, normalizers

from chairlift.engine.encoded import Encoded, OutputRules, Tokenized
from chairlift.engine.errors import RequestError, StartError, first_line
from chairlift.engine.messages import GenerateTask, Task, TokenizeTask
from chairlift.engine.protocol import OPTIONS_BY_POOLING_TASK, Options, Tokens
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.jinja import LimitedTemplate
from chairlift.engine.text.chat.template_files import find_sources
from chairlift.engine.text.limits import TimeLimit
from chairlift.engine.text.options import decode_field
from chairlift.engine.text.prompts import PromptEncoder, truncate
from chairlift.engine.weights.checkpoint import Checkpoint

ALL_THAT_FITS = -1  # As `truncate_prompt_tokens`, this means: truncate to the model's context length.
MIN_KEPT_TOKENS = 2  # Truncation must leave a token for the query and one for the document.
TRUNCATE_THE_END = Options(truncate_prompt_tokens=ALL_THAT_FITS, truncation_side="right")
INPUT_TYPE_ALIASES = {"search_query": "query", "search_document": "document", "passage": "document"}
# A seed has no effect on pooling. It is allowed because a cluster of engines (docs/scaling.md) adds one for retries.
ALLOWED_OPTIONS = {task: {"task", "seed", *names} for task, names in OPTIONS_BY_POOLING_TASK.items()}


class SpecialTokenWrap(NamedTuple):
    """The special tokens that the tokenizer puts around a text or a pair."""

    before: Sequence[int] = ()
    between: Sequence[int] = ()
    after: Sequence[int] = ()

    @classmethod
    def of(cls, encoding: Encoding) -> "SpecialTokenWrap":
        in_text = [index for index, text_id in enumerate(encoding.sequence_ids) if text_id is not None]
        between = [encoding.ids[index] for index in range(in_text[0], in_text[-1]) if index not in in_text]
        return cls(encoding.ids[: in_text[0]], between, encoding.ids[in_text[-1] + 1 :])

    @property
    def token_count(self) -> int:
        return sum(map(len, self))


class PairTemplate:
    """The chat template of a language model used as a reranker. The template's roles are `query` and `document`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._template = LimitedTemplate(find_sources(checkpoint).get("default", ""))
        self._special_tokens = checkpoint.special_tokens
        self._document_placeholder = secrets.token_hex()
        try:
            self.around_document(instruction="", query="query")
        except Exception as error:
            problem = "This reranker needs a chat template that writes a `query` message, and then a `document` one"
            raise StartError(f"{problem}. Give one with --chat-template. ({first_line(error)})") from None

    def around_document(self, instruction: str, query: str) -> tuple[str, str]:
        """The rendered text before the document, and the text after it."""
        contents = {"system": instruction} if instruction else {}
        contents |= {"query": query, "document": self._document_placeholder}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        text = self._template.render({"messages": messages, **self._special_tokens}, TimeLimit.for_template())
        before, after = text.split(self._document_placeholder)
        return before, after


class PoolingPromptEncoder(PromptEncoder):
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings) -> None:
        assert checkpoint.pooling
        self._pooling = checkpoint.pooling
        if self._pooling.lower_case:
            own_normalizers = [tokenizer.normalizer] if tokenizer.normalizer else []
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own_normalizers])
        super().__init__(checkpoint, tokenizer, settings)
        self._text_wrap = SpecialTokenWrap.of(tokenizer.encode("a"))
        pair = tokenizer.encode("a", "a")
        self._pair_wrap = SpecialTokenWrap.of(pair)
        encoder = checkpoint.config.encoder  # Set only for a BERT-like model.
        self._uses_token_types = encoder and encoder.token_types > 1 and any(pair.type_ids)
        self._pair_template = None
        has_template = self._pooling.uses_chat_template or checkpoint.chat_template
        if checkpoint.task == "rerank" and not encoder and has_template:
            self._pair_template = PairTemplate(checkpoint)
        self._default_truncation = settings.truncate_prompt_tokens
        min_length = self._pair_wrap.token_count + MIN_KEPT_TOKENS
        if self._default_truncation in range(min_length):
            raise StartError(f"--truncate-prompt-tokens must be at least {min_length}, or -1 for all that fit.")

    def tokenize(self, task: TokenizeTask) -> Tokenized:
        """If the request's options name a pooling task, returns the model's whole input, with instruction and query."""
        if "task" not in self._option_reader.read(task.options).values:
            return super().tokenize(task)
        ids, _ = self._encode_input(task.prompt, self._read_options(task))
        return Tokenized(task.request, Tokens(0, ids, [self._vocabulary[token] for token in ids]))

    def encode(self, task: GenerateTask) -> Encoded:
        options = self._read_options(task)
        ids, rules = self._encode_input(task.prompt, options)
        options = structs.replace(options, max_tokens=1, query=UNSET, instruction=UNSET)
        return Encoded(task.request, task.tenant, ids, options, rules, key=task.key)

    def _read_options(self, task: Task) -> Options:
        given = self._option_reader.read(task.options).values
        defaults: dict[str, Any] = {"truncation_side": self._pooling.truncation_side}
        if given.get("truncation", self._default_truncation):
            defaults["truncate_prompt_tokens"] = self._default_truncation or ALL_THAT_FITS
        options = Options(**defaults | given)
        self._check_task(options)
        if unknown := given.keys() - ALLOWED_OPTIONS[options.task]:
            raise RequestError.invalid(min(unknown), f"the task {options.task} has no such option")
        size = self._checkpoint.config.hidden_size
        if options.dimensions and options.dimensions > size:
            raise RequestError.invalid("dimensions", f"this model's embeddings have only {size}")
        return options

    def _encode_input(self, prompt: Raw, options: Options) -> tuple[list[int], OutputRules]:
        instruction = self._instruction(options)
        rules = OutputRules()  # Nothing is generated. These only tell the executor where a pair's document starts.
        if options.task == "embed":
            ids = self._encode_single(decode_field("prompt", prompt, str | list[int]), instruction, options)
        else:
            query, document = read_pair(prompt, options)
            query = self._cut_to_tokens(query, options.max_tokens_per_query or 0)
            document = self._cut_to_tokens(document, options.max_tokens_per_doc or 0)
            if self._pair_template:
                before, after = self._pair_template.around_document(instruction, query)
                ids = self._encode_chat_pair(before, document, after, options)
            else:
                ids, rules = self._encode_pair(instruction + query, document, options)
        if not ids:
            raise RequestError.invalid("prompt", "it is empty")
        self._check_ids("prompt", ids)
        return ids, rules

    def _instruction(self, options: Options) -> str:
        """The text that goes before the input. An `input_type` that the model does not know gets the default text."""
        if options.instruction is not UNSET:
            return options.instruction
        prompts = self._pooling.prompts  # The instructions by input type, which sentence-transformers calls prompts.
        name = options.input_type or ""
        default_instruction = self._pooling.prompt
        return prompts.get(name if name in prompts else INPUT_TYPE_ALIASES.get(name, ""), default_instruction)

    def _encode_single(self, prompt: str | list[int], instruction: str, options: Options) -> list[int]:
        wrap = SpecialTokenWrap() if options.add_special_tokens is False else self._text_wrap
        if isinstance(prompt, str):
            ids = self._encode_without_special_tokens(instruction + prompt, options)
        elif not prompt or options.add_special_tokens is False:
            ids, wrap = prompt, SpecialTokenWrap()
        else:
            ids = strip_special_tokens(wrap, prompt)
        return [*wrap.before, *truncate(ids, self._text_limit(len(ids), wrap, options), options), *wrap.after]

    def _encode_pair(self, query: str, document: str, options: Options) -> tuple[list[int], OutputRules]:
        """When the query and the document are too long together, the longer of the two is truncated first."""
        wrap = self._pair_wrap
        texts = [
            self._encode_without_special_tokens(query, options),
            self._encode_without_special_tokens(document, options),
        ]
        limit = self._text_limit(sum(map(len, texts)), wrap, options)
        shorter, longer = sorted(range(2), key=lambda index: len(texts[index]))
        texts[shorter] = truncate(texts[shorter], limit // 2, options)
        texts[longer] = truncate(texts[longer], limit - len(texts[shorter]), options)
        first = [*wrap.before, *texts[0], *wrap.between]
        # `first_text_tokens` is the query's length with its special tokens. Later tokens get the document's type, 1.
        rules = OutputRules(first_text_tokens=len(first) if self._uses_token_types else sys.maxsize)
        return [*first, *texts[1], *wrap.after], rules

    def _encode_chat_pair(self, before: str, document: str, after: str, options: Options) -> list[int]:
        """Truncation keeps `after`, the end of the template, because that part asks the model for its verdict."""
        wrap = SpecialTokenWrap(after=self._encode_text(after, add_special_tokens=False))
        ids = self._encode_without_special_tokens(before + document, options)
        limit = self._text_limit(len(ids), wrap, options)
        if len(ids) > limit and options.truncation_side != "right":
            raise RequestError.invalid("truncation_side", "this model cuts only the end of a document")
        return [*ids[:limit], *wrap.after]

    def _cut_to_tokens(self, text: str, limit: int) -> str:
        """The text, cut after its first `limit` tokens. A limit of 0 keeps the whole text."""
        if not 0 < limit <= self._checkpoint.max_model_len:  # A limit beyond the context has no effect.
            return text
        leading_text = self._fit_to_context(text, TRUNCATE_THE_END)
        (encoding,) = self._tokenizer.encode_batch([leading_text], add_special_tokens=False)
        if len(encoding) <= limit:
            return text
        (_, end_of_kept), (start_of_dropped, _) = encoding.offsets[limit - 1 : limit + 1]
        return text[: min(end_of_kept, start_of_dropped)]  # Two tokens can share one character.

    def _encode_without_special_tokens(self, text: str, options: Options) -> list[int]:
        """The text's token ids, without the special tokens that the tokenizer would put around them."""
        try:
            return self._encode_text(self._fit_to_context(text, options), add_special_tokens=False)
        except RequestError as error:
            raise self._too_long_error(f"{len(text):,} characters") if error.reason else error from None

    def _text_limit(self, text_tokens: int, wrap: SpecialTokenWrap, options: Options) -> int:
        """How many tokens fit between the special tokens. Raises if the text is too long and may not be cut."""
        context = self._checkpoint.max_model_len
        requested = options.truncate_prompt_tokens
        if requested is UNSET and text_tokens + wrap.token_count > context:
            raise self._too_long_error(f"{text_tokens + wrap.token_count} tokens")
        total = context if requested is UNSET or requested == ALL_THAT_FITS else min(requested, context)
        limit = total - wrap.token_count
        if limit < MIN_KEPT_TOKENS:
            raise RequestError.invalid(
                "truncate_prompt_tokens", f"it must be at least {wrap.token_count + MIN_KEPT_TOKENS}"
            )
        return limit

    def _too_long_error(self, length: str) -> RequestError:
        lead_in = "the text and the query have" if self._pooling.task == "rerank" else "the text has"
        message = (
            f"prompt: it is too long. This model's maximum context length is {self._checkpoint.max_model_len} tokens, "
            f"and {lead_in} {length}. Send shorter texts, or have them truncated: start the server with "
            "--truncate-prompt-tokens -1, or set truncate_prompt_tokens to -1 in the request."
        )
        return RequestError(message, field="prompt", reason="context_length_exceeded")


def read_pair(prompt: Raw, options: Options) -> tuple[str, str]:
    """The query and the document. The prompt is either both, or the document with the query in `options.query`."""
    given: str | tuple[str, str] = decode_field("prompt", prompt, str | tuple[str, str])
    if not isinstance(given, str):
        return given
    if options.query is UNSET:
        raise RequestError.invalid("query", "it is required")
    return options.query, given


def strip_special_tokens(wrap: SpecialTokenWrap, ids: list[int]) -> list[int]:
    """The ids without the special tokens around them. Raises RequestError if those special tokens are missing.

    Only those tokens show that this model's tokenizer made the ids. Another tokenizer's ids would embed as nonsense.
    """
    inside = ids[len(wrap.before) : len(ids) - len(wrap.after)]
    if wrap.token_count and ids == [*wrap.before, *inside, *wrap.after]:
        return inside
    if wrap.token_count:
        problem = "these token ids lack the special tokens that this model adds, so another tokenizer made them"
    else:
        problem = "there is no way to tell whether these token ids come from this model's tokenizer"
    advice = (
        "Send text: in LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False. "
        "To run this model's own ids as they are, set add_special_tokens to false."
    )
    raise RequestError.invalid("prompt", f"{problem}. {advice}")
