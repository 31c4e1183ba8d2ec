"""Checks a request against the model, and encodes its prompt."""

import difflib
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec import Raw, structs
from tokenizers import Tokenizer

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, Submit, Tokenized
from chairlift.engine.model.checkpoint import Checkpoint
from chairlift.engine.protocol import UNREADABLE, Options, Tokens
from chairlift.engine.text.chat import ChatMessage
from chairlift.engine.text.rules import RuleMaker
from chairlift.engine.text.templates import ChatTemplate
from chairlift.engine.text.vocabulary import Vocabulary

OPTION_TYPES = {field.name: field.type for field in structs.fields(Options)} | {"resume": list[int | list[int] | None]}
MAX_NESTING = 64
MAX_TOKENIZED = 1 << 20  # Characters or ids in a `tokenize` command.
CHARACTERS_PER_TOKEN = 64  # Text that is denser than this in the mean is refused without being encoded.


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
        if name == "stop" and isinstance(value, str):
            value = [value]
        try:
            given[name] = msgspec.convert(value, OPTION_TYPES[name], str_keys=name == "logit_bias")
        except msgspec.ValidationError as error:
            raise RequestError.invalid(name, error) from None
    return given


def check_nesting(name: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        if not (level := [item for each in nested for item in each]):
            return
    raise RequestError.invalid(name, f"it is nested more than {MAX_NESTING} deep")


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._checkpoint, self._tokenizer, self._template = checkpoint, tokenizer, template
        self._vocabulary = Vocabulary(tokenizer)
        self._rules = RuleMaker(tokenizer, template.source, checkpoint.end_tokens)

    def tokenize(self, submit: Submit) -> Tokenized:
        given = read_options(submit.options)
        given.pop("resume", None)
        ids, _ = self._token_ids(submit.prompt, Options(**given), MAX_TOKENIZED)
        return Tokenized(submit.request, Tokens(0, ids, [self._vocabulary[token] for token in ids]))

    def encode(self, submit: Submit) -> Encoded:
        context, given = self._checkpoint.max_model_len, read_options(submit.options)
        resume = given.pop("resume", [])
        options = Options(**{**self._checkpoint.default_options, "seed": submit.seed, **given})
        if options.n != submit.choices:
            raise RequestError.invalid("options", "a name is given twice")
        self._check_ids("stop_token_ids", options.stop_token_ids)
        self._check_ids("logit_bias", options.logit_bias)
        if options.top_logprobs and not (options.logprobs or options.prompt_logprobs):
            raise RequestError.invalid("top_logprobs", "it needs logprobs")
        prompt, chat_text = self._token_ids(submit.prompt, options, CHARACTERS_PER_TOKEN * context)
        if not prompt:
            raise RequestError.invalid("prompt", "it is empty")
        if len(prompt) >= context:
            raise RequestError.invalid("prompt", f"its {len(prompt)} tokens leave no room in the context of {context}")
        options = structs.replace(options, max_tokens=min(options.max_tokens, context - len(prompt)))
        if options.min_tokens > options.max_tokens:
            raise RequestError.invalid("min_tokens", f"it is above max_tokens, which is {options.max_tokens}")
        rules = self._rules.make(options, chat_text)
        outputs = self._outputs(resume, options, rules.end_tokens)
        return Encoded(submit.request, submit.tenant, prompt, options, rules, outputs, submit.key)

    def _outputs(self, resume: list[Any], options: Options, end_tokens: list[int]) -> dict[int, list[int]]:
        """`resume` holds the ids that the client has: for each choice, or null if that is finished, or for the one."""
        choices = [resume] if all(type(each) is int for each in resume) else resume
        choices = choices if resume else [[] for _ in range(options.n)]
        outputs = {choice: ids for choice, ids in enumerate(choices) if isinstance(ids, list)}
        if len(choices) != options.n or not outputs or len(outputs) + choices.count(None) != options.n:
            raise RequestError.invalid(
                "resume", f"it needs a list of ids, or null, for each of the {options.n} choices"
            )
        for ids in outputs.values():
            self._check_ids("resume", ids)
            if len(ids) >= options.max_tokens or set(ids) & set(end_tokens):
                raise RequestError.invalid("resume", "that answer has already ended")
        return outputs

    def _token_ids(self, raw: Raw, options: Options, longest: int) -> tuple[list[int], str | None]:
        """The ids, and the text too if it was rendered from chat messages."""
        prompt = read_field("prompt", raw, str | list[int | ChatMessage])
        kinds = {str} if isinstance(prompt, str) else set(map(type, prompt))
        if len(kinds) > 1:
            raise RequestError.invalid("prompt", "it mixes token ids and chat messages")
        chat_text = self._template.render(prompt, options) if ChatMessage in kinds else None
        prompt = prompt if chat_text is None else chat_text
        if len(prompt) > longest:
            raise RequestError.invalid("prompt", f"at a length of {len(prompt):,} it is far too long", "too_large")
        if prompt and isinstance(prompt, str):
            start = self._template.special_tokens.get("bos_token")
            add_start = chat_text is None and not (start and prompt.startswith(start))
            # The batch form releases the GIL, and skips the offsets.
            prompt = self._tokenizer.encode_batch_fast([prompt], add_special_tokens=add_start)[0].ids
        self._check_ids("prompt", prompt)
        return prompt or [], chat_text

    def _check_ids(self, field: str, ids: Collection[int]) -> None:
        size = self._checkpoint.config.vocab_size
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise RequestError.invalid(field, f"token id {token} is outside the vocabulary, 0 to {size - 1}")
