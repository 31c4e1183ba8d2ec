"""Checks a request against the model, and encodes its prompt."""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import UNSET, Raw, structs
from tokenizers import Tokenizer

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, GenerateTask, Tokenized, TokenizeTask
from chairlift.engine.protocol import UNREADABLE, Options, Resume, Tokens, resumed_choices
from chairlift.engine.settings import Settings
from chairlift.engine.text.chat.messages import ChatMessage
from chairlift.engine.text.chat.templates import Chat, ChatTemplates
from chairlift.engine.text.rules import RuleMaker
from chairlift.engine.text.vocabulary import Vocabulary
from chairlift.engine.weights.checkpoint import Checkpoint

OPTION_TYPES = {field.name: field.type for field in structs.fields(Options)} | {"resume": Resume}
MAX_NESTING = 64
MAX_TOKENIZED = 1 << 20  # Characters or ids in a `tokenize` command.
CHARACTERS_PER_TOKEN = 64  # Text that is denser than this in the mean is refused without being encoded.
Sliced = TypeVar("Sliced", str, list[int])


def read_field(name: str, raw: Raw, kind: Any) -> Any:
    try:
        return msgspec.msgpack.decode(raw, type=kind)
    except UNREADABLE as error:
        raise RequestError.invalid(name, error) from None


def read_options(raw: Raw) -> dict[str, Any]:
    """The options that were given. A null is the same as leaving one out."""
    given = {}
    for name, value in read_field("options", raw, dict[str, Any]).items():
        if name not in OPTION_TYPES:
            close = difflib.get_close_matches(name[:64], OPTION_TYPES, n=1)
            raise RequestError.invalid(name[:64], "no such option" + (f"; did you mean {close[0]}?" if close else ""))
        if value is None:
            continue
        check_nesting(name, value)
        if name == "stop" and isinstance(value, str | list):
            value = [each for each in ([value] if isinstance(value, str) else value) if each != ""]
        try:
            given[name] = msgspec.convert(value, OPTION_TYPES[name], str_keys=name == "logit_bias")
        except msgspec.ValidationError as error:
            raise RequestError.invalid(name, error) from None
    if given.get("top_p") == 0:  # The likeliest token is always kept.
        given |= {"top_p": 1.0, "top_k": 1}
    if given.get("truncate_prompt_tokens") == 0:
        raise RequestError.invalid("truncate_prompt_tokens", "it must be a count of tokens, or -1 for all that fit")
    return given


def check_nesting(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [item for each in nested for item in each]):
            return
    raise RequestError.invalid(name, f"it is nested more than {MAX_NESTING} deep")


def keep(prompt: Sliced, count: int, options: Options) -> Sliced:
    return prompt[:count] if options.truncation_side == "right" else prompt[-count:]


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, settings: Settings) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        added = {entry.content for entry in tokenizer.get_added_tokens_decoder().values()}
        self._templates = ChatTemplates(Path(checkpoint.folder), added, settings)
        self._vocabulary = Vocabulary(tokenizer)
        self._rules = RuleMaker(tokenizer, checkpoint.eos_token_ids)

    def tokenize(self, task: TokenizeTask) -> Tokenized:
        given = read_options(task.options)
        given.pop("resume", None)
        options = Options(**given)
        prompt, chat = self._read_prompt(task.prompt, options)
        if len(prompt) > MAX_TOKENIZED:
            raise RequestError.invalid("prompt", f"at a length of {len(prompt):,} it is far too long", "too_large")
        ids = self._token_ids(prompt, options, is_chat=chat is not None)
        return Tokenized(task.request, Tokens(0, ids, [self._vocabulary[token] for token in ids]))

    def encode(self, task: GenerateTask) -> Encoded:
        context, given = self._checkpoint.max_model_len, read_options(task.options)
        resume = given.pop("resume", [])
        options = Options(**{**self._checkpoint.default_options, "seed": task.seed, **given})
        if options.n != task.choices:
            raise RequestError.invalid("options", "a name is given twice")
        self._check_ids("stop_token_ids", options.stop_token_ids)
        self._check_ids("logit_bias", options.logit_bias)
        if options.top_logprobs and not (options.logprobs or options.prompt_logprobs):
            raise RequestError.invalid("top_logprobs", "it needs logprobs")
        text, chat = self._read_prompt(task.prompt, options)
        if isinstance(text, str) and len(text) > (longest := CHARACTERS_PER_TOKEN * context):
            if not options.truncate_prompt_tokens:
                raise RequestError.too_long(f"its {len(text):,} characters", context)
            text = keep(text, longest, options)
        prompt = self._token_ids(text, options, is_chat=chat is not None)
        if not prompt:
            raise RequestError.invalid("prompt", "it is empty")
        if len(prompt) >= context:
            raise RequestError.too_long(f"its {len(prompt)} tokens", context)
        options = structs.replace(options, max_tokens=min(options.max_tokens, context - len(prompt)))
        if options.min_tokens > options.max_tokens:
            raise RequestError.invalid("min_tokens", f"it is above max_tokens, which is {options.max_tokens}")
        rules = self._rules.make(options, chat)
        choices = resumed_choices(resume, options.n)
        outputs = self._outputs(choices, options, rules.eos_token_ids)
        finished = sum(min(max(each, 0), context) for each in choices if isinstance(each, int))
        return Encoded(task.request, task.tenant, prompt, options, rules, outputs, task.key, finished_tokens=finished)

    def _outputs(
        self, choices: list[list[int] | int], options: Options, eos_token_ids: list[int]
    ) -> dict[int, list[int]]:
        """The output so far of each choice that is unfinished."""
        outputs = {choice: ids for choice, ids in enumerate(choices) if isinstance(ids, list)}
        if len(choices) != options.n or not outputs:
            raise RequestError.invalid(
                "resume", f"it needs a list of ids, or null, for each of the {options.n} choices"
            )
        for ids in outputs.values():
            self._check_ids("resume", ids)
            if len(ids) >= options.max_tokens or set(ids) & set(eos_token_ids):
                raise RequestError.invalid("resume", "that answer has already ended")
        return outputs

    def _read_prompt(self, raw: Raw, options: Options) -> tuple[str | list[int], Chat | None]:
        """Text or ids, and the chat if that is what the text was rendered from."""
        prompt = read_field("prompt", raw, str | list[int | ChatMessage])
        kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
        if len(kinds) > 1:
            raise RequestError.invalid("prompt", "it mixes token ids and chat messages")
        if ChatMessage not in kinds:
            return prompt, None
        chat = self._templates.render(prompt, options)
        return chat.text, chat

    def _token_ids(self, prompt: str | list[int], options: Options, is_chat: bool) -> list[int]:
        if isinstance(prompt, list):
            ids = prompt
        elif prompt:
            start = self._templates.special_tokens.get("bos_token")
            wanted = not is_chat if options.add_special_tokens is UNSET else options.add_special_tokens
            add_start = wanted and not (start and prompt.startswith(start))
            # The batch form releases the GIL, and skips the offsets.
            ids = self._tokenizer.encode_batch_fast([prompt], add_special_tokens=add_start)[0].ids
        else:
            ids = []
        self._check_ids("prompt", ids)
        if most := options.truncate_prompt_tokens:
            context = self._checkpoint.max_model_len
            fitting = context - options.max_tokens if options.max_tokens < context else context - 1
            ids = keep(ids, fitting if most < 0 else most, options)
        return ids

    def _check_ids(self, field: str, ids: Collection[int]) -> None:
        size = self._checkpoint.config.vocab_size
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise RequestError.invalid(field, f"token id {token} is outside the vocabulary, 0 to {size - 1}")
