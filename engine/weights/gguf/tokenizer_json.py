"""Writes a GGUF file's vocabulary as the text of a `tokenizer.json`, which `tokenizers` and llguidance both read."""

import msgspec

from chairlift.engine.model.families.fields import Fields
from chairlift.engine.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from chairlift.engine.weights.gguf.tokenizer import GgufTokenizer, TokenType

SPACE_MARK = "\u2581"  # How SentencePiece writes a space.


def tokenizer_json(tokenizer: GgufTokenizer) -> str:
    count = len(tokenizer.tokens)
    while count and tokenizer.token_type[count - 1] == TokenType.UNUSED:  # Unused tokens at the end are only padding.
        count -= 1
    ids = dict(zip(tokenizer.tokens, range(count), strict=False))
    stages = byte_level_stages(tokenizer) if tokenizer.is_byte_level else sentencepiece_stages(tokenizer)
    model = {
        "type": "BPE",
        "vocab": ids,
        "merges": merges_from_scores(tokenizer) if tokenizer.model == "llama" else tokenizer.merges,
        "byte_fallback": not tokenizer.is_byte_level,
        "ignore_merges": tokenizer.is_byte_level and PRE_TOKENIZERS[tokenizer.pre].ignore_merges,
    }
    other_sections = {
        "added_tokens": added_tokens(tokenizer),
        "post_processor": post_processor(tokenizer, ids),
        "model": model,
    }
    return msgspec.json.encode(stages | other_sections).decode()


def byte_level_stages(tokenizer: GgufTokenizer) -> Fields:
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


def sentencepiece_stages(tokenizer: GgufTokenizer) -> Fields:
    """The normalizer, pre-tokenizer and decoder.

    SentencePiece puts a space before the text, and again after each special token unless the scheme is "first".
    """
    normalizers: list[Fields] = [{"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}]
    pre_tokenizer = None
    if tokenizer.model == "llama" and tokenizer.add_space_prefix is not False:
        if tokenizer.prepend_scheme == "always":
            normalizers.append({"type": "Prepend", "prepend": SPACE_MARK})
        elif tokenizer.prepend_scheme == "first":
            pre_tokenizer = {"type": "Metaspace", "replacement": SPACE_MARK, "prepend_scheme": "first", "split": False}
    restore_spaces = {"type": "Replace", "pattern": {"String": SPACE_MARK}, "content": " "}
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": [restore_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}]},
    }


def merges_from_scores(tokenizer: GgufTokenizer) -> list[tuple[str, str]]:
    """SentencePiece merges the adjacent pair whose joined token scores highest. In a tie, the leftmost pair wins."""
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
    # Only runs of spaces have equal scores. Preferring the longer left part makes a run merge from its left end.
    return sorted(merges, key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))


def added_tokens(tokenizer: GgufTokenizer) -> list[Fields]:
    """The tokens that are matched before a text is split. Special tokens are also left out of an answer's text."""
    bos_eos = {tokenizer.bos_token_id, *tokenizer.eos_token_ids()}
    control_types = {TokenType.CONTROL, TokenType.UNKNOWN}
    if tokenizer.model == "gemma4":  # llama.cpp's converter marks some of its control tokens as user-defined.
        control_types.add(TokenType.USER_DEFINED)
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return [
        flags | {"id": token, "content": tokenizer.tokens[token], "special": kind in control_types or token in bos_eos}
        for token, kind in enumerate(tokenizer.token_type)
        if kind in control_types or kind == TokenType.USER_DEFINED or token in bos_eos
    ]


def post_processor(tokenizer: GgufTokenizer, ids: dict[str, int]) -> Fields:
    adds_token = {"bos_token": tokenizer.adds_bos, "eos_token": tokenizer.add_eos_token}
    tokens = {
        name: {"id": name, "ids": [ids[text]], "tokens": [text]}
        for name, text in tokenizer.special_tokens().items()
        if adds_token.get(name) and text in ids
    }
    pieces = [{"Sequence": {"id": "A", "type_id": 0}}]
    if "bos_token" in tokens:
        pieces.insert(0, {"SpecialToken": {"id": "bos_token", "type_id": 0}})
    if "eos_token" in tokens:
        pieces.append({"SpecialToken": {"id": "eos_token", "type_id": 0}})
    return {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}
