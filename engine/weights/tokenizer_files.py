"""Joins a folder's tokenizer files into the text of one `tokenizer.json`, as transformers does when it loads them.

`tokenizer.json` gives the vocabulary, and stages such as the normalizer and the pre-tokenizer. The files beside it may
add tokens, and for two of transformers' tokenizer classes they also change a stage.
"""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct, structs

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.weights.gguf.tokenizer_json import SPACE_MARK
from chairlift.engine.weights.text_files import read_json, read_text

TOKENIZER = "tokenizer.json"
# The order in which transformers adds missing special tokens to a vocabulary. Tokens with other names come after these.
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class AddedToken(Struct):
    """A token that is matched in the text before the text is split."""

    content: str
    id: int = 0
    special: bool = False
    normalized: bool | None = None  # By default, only a token that is not special is matched after normalization.
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class TokenizerModel(Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # Unigram has a list of (token, score), in the order of the ids.

    @property
    def ids(self) -> dict[str, int]:
        if isinstance(self.vocab, dict):
            return self.vocab
        return {token: number for number, (token, _) in enumerate(self.vocab)}


class TokenizerFile(Struct):
    """The parts of tokenizer.json that give tokens their ids. msgspec skips the rest without building it."""

    model: TokenizerModel
    added_tokens: list[AddedToken] = []


def join_tokenizer_files(folder: Path) -> str:
    config = read_tokenizer_config(folder)
    require("split_special_tokens", bool(config.get("split_special_tokens")), (False,))  # Only False is allowed.
    model_config = read_json(folder / "config.json")
    source = read_text(folder / TOKENIZER)
    try:
        sections = msgspec.json.decode(source, type=dict[str, Raw])
        tokenizer_file = msgspec.json.decode(source, type=TokenizerFile)
        vocab_size = (model_config.get("text_config") or model_config).get("vocab_size")
        added_tokens = all_added_tokens(tokenizer_file, config, read_json(folder / "added_tokens.json"), vocab_size)
        changes = changed_stages(sections, config, model_config) | {"added_tokens": added_tokens}
        return msgspec.json.encode(sections | changes).decode()
    except (msgspec.MsgspecError, TypeError, AttributeError) as error:
        raise StartError(f"Cannot read the tokenizer of {folder}: {error}") from None


def read_tokenizer_config(folder: Path) -> Fields:
    """Merges two files. The older special_tokens_map.json wins only if the config has no `added_tokens_decoder`."""
    config = read_json(folder / "tokenizer_config.json")
    tokens_map = read_json(folder / "special_tokens_map.json")
    return tokens_map | config if "added_tokens_decoder" in config else config | tokens_map


def read_special_tokens(folder: Path) -> dict[str, str]:
    """Each special token's text, by the names that chat templates use, such as `eos_token`."""
    try:
        return {name: token.content for name, token in named_tokens(read_tokenizer_config(folder)).items()}
    except msgspec.ValidationError as error:
        raise StartError(f"The special tokens of {folder} are not valid: {error}") from None


def named_tokens(config: Fields) -> dict[str, AddedToken]:
    values = dict.fromkeys(STANDARD_NAMES) | {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        values |= extra
    return {name: as_special_token(value) for name, value in values.items() if isinstance(value, str | dict)}


def unnamed_special_tokens(config: Fields) -> list[AddedToken]:
    lists = [config.get(key) for key in ("extra_special_tokens", "additional_special_tokens")]
    return [as_special_token(value) for listed in lists if isinstance(listed, list) for value in listed]


def as_special_token(value: str | Fields) -> AddedToken:
    fields = {"content": value} if isinstance(value, str) else value
    return msgspec.convert(fields | {"special": True}, AddedToken)


def tokens_from_other_files(saved: TokenizerFile, config: Fields, added_tokens_json: Fields) -> list[AddedToken]:
    """The tokens that the files beside tokenizer.json add or redefine, in order."""
    special_tokens = [*named_tokens(config).values(), *unnamed_special_tokens(config)]
    if "added_tokens_decoder" in config:
        by_id = msgspec.convert(config["added_tokens_decoder"], dict[int, AddedToken], str_keys=True)
    else:
        special_texts = {token.content for token in special_tokens}
        by_id = {number: AddedToken(text, special=text in special_texts) for text, number in added_tokens_json.items()}
        by_id |= {token.id: token for token in saved.added_tokens}
    declared = [by_id[number] for number in sorted(by_id)]
    known = {token.content for token in saved.added_tokens + declared}
    return declared + [token for token in special_tokens if token.content not in known]


def all_added_tokens(
    saved: TokenizerFile, config: Fields, added_tokens_json: Fields, vocab_size: int | None
) -> list[AddedToken]:
    """As in transformers, a new token gets the next free id, whatever id its file declares."""
    tokens = {token.content: token for token in saved.added_tokens}
    ids = saved.model.ids | {token.content: token.id for token in saved.added_tokens}
    next_id = max(ids.values(), default=-1) + 1
    named_texts = {token.content for token in named_tokens(config).values()}
    for token in tokens_from_other_files(saved, config, added_tokens_json):
        text = token.content
        if text not in ids:
            if not text or (vocab_size and next_id >= vocab_size):  # The model has no embedding for such a token.
                continue
            ids[text] = next_id
            next_id += 1
        token = structs.replace(token, id=ids[text])
        if token != tokens.get(text):
            is_special = token.special or text in named_texts
            is_normalized = not is_special if token.normalized is None else token.normalized
            tokens[text] = structs.replace(token, special=is_special, normalized=is_normalized)
    return sorted(tokens.values(), key=lambda token: token.id)


def changed_stages(sections: dict[str, Raw], config: Fields, model_config: Fields) -> Fields:
    """The stages of tokenizer.json that the options of a `BertTokenizer` or a `LlamaTokenizer` replace."""
    model_type = model_config.get("model_type")
    tokenizer_class = config.get("tokenizer_class") or ("BertTokenizer" if model_type == "bert" else "")
    normalizer: Any = msgspec.json.decode(sections.get("normalizer", b"null")) or {}
    if tokenizer_class.startswith("BertTokenizer") and normalizer.get("type") == "BertNormalizer":
        options = {
            "lowercase": config.get("do_lower_case", True),
            "strip_accents": config.get("strip_accents"),
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
        }
        return {"normalizer": normalizer | options}
    # transformers ignores the class `LlamaTokenizer` for Mistral's models, and for byte-level ones (no SPACE_MARK).
    marks_spaces = SPACE_MARK in str(msgspec.json.decode(sections.get("decoder", b"null")))
    if tokenizer_class.startswith("LlamaTokenizer") and model_type == "llama" and marks_spaces:
        scheme = "always" if config.get("legacy") else "first"  # With "always", a space follows each added token.
        if config.get("add_prefix_space") is False:
            scheme = "never"
        metaspace = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": scheme, "split": False}
        return {"normalizer": None, "pre_tokenizer": metaspace}
    return {}
