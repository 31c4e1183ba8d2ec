"""Writes a GGUF file's vocabulary as the text of a `tokenizer.json`, which `tokenizers` and llguidance both read."""

from typing import Any

import msgspec

from chairlift.engine.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from chairlift.engine.weights.gguf.tokenizer import GgufTokenizer, TokenType

Json = dict[str, Any]
SPACE_MARK = "\u2581"  # How SentencePiece writes a space.


def tokenizer_json(tokenizer: GgufTokenizer) -> str:
    count = len(tokenizer.tokens)
    while count and tokenizer.token_type[count - 1] == TokenType.UNUSED:  # Unused tokens at the end are only padding.
        count -= 1
    ids = dict(zip(tokenizer.tokens, range(count), strict=False))
    stages = byte_level_stages(tokenizer) if tokenizer.is_byte_level else space_mark_stages(tokenizer)
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": merges_from_scores(tokenizer) if tokenizer.model == "llama" else tokenizer.merges,
        "byte_fallback": not tokenizer.is_byte_level,
        "ignore_merges": tokenizer.is_byte_level and PRE_TOKENIZERS[tokenizer.pre].ignore_merges,
    }
    rest = {"added_tokens": added_tokens(tokenizer), "post_processor": post_processor(tokenizer, ids), "model": model}
    return msgspec.json.encode(stages | rest).decode()


def byte_level_stages(tokenizer: GgufTokenizer) -> Json:
    pre_tokenizer = PRE_TOKENIZERS[tokenizer.pre]
    nfc = pre_tokenizer.nfc if tokenizer.nfc is None else tokenizer.nfc
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre_tokenizer.patterns
    ]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "normalizer": {"type": "NFC"} if nfc else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, byte_level]},
        "decoder": byte_level,
    }


def space_mark_stages(tokenizer: GgufTokenizer) -> Json:
    """SentencePiece puts a space before the text, and again after each special token unless the scheme is "first"."""
    normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    pre_tokenizer = None
    if tokenizer.model == "llama" and tokenizer.add_space_prefix is not False:
        if tokenizer.prepend_scheme == "always":
            normalizers.append({"type": "Prepend", "prepend": SPACE_MARK})
        elif tokenizer.prepend_scheme == "first":
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False}
    unmark = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }


def merges_from_scores(tokenizer: GgufTokenizer) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the best score, and the leftmost of equals."""
    scores = {
        text: score
        for text, score, kind in zip(tokenizer.tokens, tokenizer.scores, tokenizer.token_type, strict=True)
        if kind == TokenType.NORMAL
    }
    if len(set(scores.values())) == 1:
        # A file made without `tokenizer.model` has no real scores. Lower ids merge first, and runs of spaces last.
        scores = {text: -index if text.strip(SPACE_MARK) else -len(scores) for index, text in enumerate(scores)}
    merges = [
        (text[:cut], text[cut:])
        for text in scores
        for cut in range(1, len(text))
        if text[:cut] in scores and text[cut:] in scores
    ]
    # Only runs of spaces have equal scores. With the longer left part first, they grow from the left.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def added_tokens(tokenizer: GgufTokenizer) -> list[Json]:
    """The tokens that are matched before a text is split. Special tokens are also left out of an answer's text."""
    named = {tokenizer.bos_token_id, *tokenizer.eos_token_ids()}
    control = {TokenType.CONTROL, TokenType.UNKNOWN}
    if tokenizer.model == "gemma4":  # llama.cpp's converter marks some of its control tokens as user-defined.
        control.add(TokenType.USER_DEFINED)
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        plain | {"id": token, "content": tokenizer.tokens[token], "special": kind in control or token in named}
        for token, kind in enumerate(tokenizer.token_type)
        if kind in control or kind == TokenType.USER_DEFINED or token in named
    ]


def post_processor(tokenizer: GgufTokenizer, ids: dict[str, int]) -> Json:
    wanted = {"bos_token": tokenizer.adds_bos, "eos_token": tokenizer.add_eos_token}
    tokens = {
        name: {"id": name, "ids": [ids[text]], "tokens": [text]}
        for name, text in tokenizer.special_tokens().items()
        if wanted.get(name) and text in ids
    }
    pieces = [{"Sequence": {"id": "A", "type_id": 0}}]
    if "bos_token" in tokens:
        pieces.insert(0, {"SpecialToken": {"id": "bos_token", "type_id": 0}})
    if "eos_token" in tokens:
        pieces.append({"SpecialToken": {"id": "eos_token", "type_id": 0}})
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}
