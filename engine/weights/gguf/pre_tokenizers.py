"""How byte-level BPE splits text before it merges. A GGUF file only names the method, in `tokenizer.ggml.pre`."""

from typing import NamedTuple

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"  # An optional space or symbol that joins the word after it.
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = rf"{BEFORE_WORD}{UPPER}*{LOWER}+|{BEFORE_WORD}{UPPER}+{LOWER}*"
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
PUNCTUATION = r" ?[^\s\p{L}\p{N}]+"
SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{PUNCTUATION}|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|{THREE_DIGITS}|{PUNCTUATION}[\r\n]*|{SPACE}"
QWEN2 = rf"{CONTRACTION}|{BEFORE_WORD}\p{{L}}+|{DIGIT}|{PUNCTUATION}[\r\n]*|{SPACE}"
QWEN3_5 = rf"{CONTRACTION}|{BEFORE_WORD}[\p{{L}}\p{{M}}]+|{DIGIT}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACE}"
TEKKEN = rf"{CASED_WORD}|{DIGIT}|{PUNCTUATION}[\r\n/]*|{SPACE}"
O200K = rf"(?:{CASED_WORD}){CONTRACTION}?|{THREE_DIGITS}|{PUNCTUATION}[\r\n/]*|{SPACE}"
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", DIGIT)


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # Each pattern splits the pieces that the previous pattern left.
    ignore_merges: bool = False  # Whether a piece that is itself a token skips the merges.
    # Whether text is normalized to Unicode's NFC, and gets a BOS token. The file's own keys override these defaults.
    nfc: bool = False
    adds_bos: bool = False


PRE_TOKENIZERS = {
    "llama-bpe": PreTokenizer((LLAMA3,), ignore_merges=True, adds_bos=True),
    "llama3": PreTokenizer((LLAMA3,), ignore_merges=True, adds_bos=True),
    "smaug-bpe": PreTokenizer((LLAMA3,)),
    "dbrx": PreTokenizer((LLAMA3,)),
    "qwen2": PreTokenizer((QWEN2,), nfc=True),
    "deepseek-r1-qwen": PreTokenizer((QWEN2,), nfc=True),
    "qwen35": PreTokenizer((QWEN3_5,)),  # No NFC, because llama.cpp's test cases for Qwen3.5 are not normalized.
    "tekken": PreTokenizer((TEKKEN,), ignore_merges=True, adds_bos=True),
    "pixtral": PreTokenizer((TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer((O200K,), ignore_merges=True),
    "gpt-2": PreTokenizer((GPT2,)),
    "smollm": PreTokenizer((DIGIT, GPT2)),
    "starcoder": PreTokenizer((DIGIT, GPT2)),
    "refact": PreTokenizer((DIGIT, GPT2)),
    "deepseek-coder": PreTokenizer(DEEPSEEK_CODER),
}
