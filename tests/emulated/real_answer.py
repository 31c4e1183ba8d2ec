"""A real model's answer, in one process. Only `python -m tests.emulated` runs this file."""

from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from chairlift.engine.settings import DEFAULT_MODEL
from tests.support.engines import LocalEngine

PROMPT = "The capital of France is"  # It is short, because a token takes several seconds in an emulator.
ANSWER = " Paris."


def test_the_default_model_names_the_capital_of_france():
    folder = Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    engine = LocalEngine(folder, speculate=False, max_model_len=64, kv_cache_tokens=256)
    (answer,) = engine.generate([tokenizer.encode(PROMPT).ids], max_tokens=len(tokenizer.encode(ANSWER).ids))
    print(engine.runner.kernels.describe(), repr(tokenizer.decode(answer.tokens)), sum(answer.logprobs), sep="; ")
    assert tokenizer.decode(answer.tokens) == ANSWER
