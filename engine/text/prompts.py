"""Checks a request against the model, and encodes its prompt."""

import difflib
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Raw, structs
from tokenizers import Tokenizer

from chairlift.engine.errors import RequestError
from chairlift.engine.messages import Encoded, Submit
from chairlift.engine.model.checkpoint import Checkpoint
from chairlift.engine.protocol import UNREADABLE, ChatMessage, Options
from chairlift.engine.text.templates import ChatTemplate

OPTION_TYPES = {field.name: field.type for field in structs.fields(Options)}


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
        if value is not None:
            try:
                listed = [value] if name == "stop" and isinstance(value, str) else value
                given[name] = msgspec.convert(listed, OPTION_TYPES[name])
            except msgspec.ValidationError as error:
                raise RequestError.invalid(name, error) from None
    return given


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._checkpoint, self._tokenizer, self._template = checkpoint, tokenizer, template

    def encode(self, submit: Submit) -> Encoded:
        checkpoint = self._checkpoint
        given = read_options(submit.options)
        options = Options(**{**checkpoint.default_options, "seed": submit.seed, **given})
        self._check_ids("stop_token_ids", options.stop_token_ids)
        prompt = self._token_ids(read_field("prompt", submit.prompt, str | list[int | ChatMessage]))
        room = checkpoint.max_model_len - len(prompt)
        if room < 1:
            problem = f"its {len(prompt)} tokens leave no room in the model's context of {checkpoint.max_model_len}"
            raise RequestError.invalid("prompt", problem)
        self._check_ids("prompt", prompt)
        options = structs.replace(options, max_tokens=min(options.max_tokens, room))
        end_tokens = [*options.stop_token_ids, *(() if options.ignore_eos else checkpoint.end_tokens)]
        return Encoded(submit.request, submit.tenant, prompt, options, end_tokens)

    def _token_ids(self, prompt: str | list[Any]) -> list[int]:
        if not prompt:
            raise RequestError.invalid("prompt", "it is empty")
        if isinstance(prompt, str):
            start = self._template.special_tokens.get("bos_token")
            return self._tokenize(prompt, add_start=not (start and prompt.startswith(start)))
        kinds = set(map(type, prompt))
        if len(kinds) > 1:
            raise RequestError.invalid("prompt", "it mixes token ids and chat messages")
        return prompt if int in kinds else self._tokenize(self._template.render(prompt), add_start=False)

    def _tokenize(self, text: str, add_start: bool) -> list[int]:
        # The batch form releases the GIL, and skips the offsets.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_start)[0].ids
        if not ids:
            raise RequestError.invalid("prompt", "it encodes to no tokens")
        return ids

    def _check_ids(self, field: str, ids: Sequence[int]) -> None:
        size = self._checkpoint.config.vocab_size
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise RequestError.invalid(field, f"token id {token} is outside the vocabulary, 0 to {size - 1}")
