"""Checks that a model can draft for another, and loads it."""

from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from msgspec import structs

from chairlift.engine.errors import StartError
from chairlift.engine.model.model import Model
from chairlift.engine.weights.checkpoint import Checkpoint, read_checkpoint, read_tokenizer_json
from chairlift.engine.weights.loader import load_model
from chairlift.engine.weights.tokenizer_files import TokenizerFile
from chairlift.kernels.interface import Kernels


def read_draft_checkpoint(path: Path, target: Checkpoint) -> Checkpoint:
    """It takes sequences as long as the target's. Past its own context, it only guesses worse."""
    checkpoint = read_checkpoint(path)
    check_vocabulary(read_tokenizer(checkpoint), read_tokenizer(target))
    return structs.replace(checkpoint, max_model_len=target.max_model_len)


def read_tokenizer(checkpoint: Checkpoint) -> TokenizerFile:
    return msgspec.json.decode(read_tokenizer_json(checkpoint.path), type=TokenizerFile)


def check_vocabulary(draft: TokenizerFile, target: TokenizerFile) -> None:
    """Added tokens may differ, since the models of one family name their spare ids in different ways."""
    own, wanted = ({number: token for token, number in each.model.ids.items()} for each in (draft, target))
    added = {token.id for token in draft.added_tokens + target.added_tokens}
    for number in sorted((own.keys() | wanted.keys()) - added):
        if own.get(number) != wanted.get(number):
            here, there = (repr(tokens[number]) if number in tokens else "missing" for tokens in (own, wanted))
            difference = f"token {number} is {here} in the draft model, and {there} in the model"
            raise StartError(f"--draft-model has another vocabulary: {difference}.")


def load_draft_model(
    checkpoint: Checkpoint, kernels: Kernels, dtype: torch.dtype | None, vocab_size: int, report: Callable[[str], None]
) -> Model:
    """In 8 bits, unless it is stored quantized."""
    return load_model(
        checkpoint,
        kernels,
        dtype=dtype,
        quantize="int8",
        ranks=None,
        report=lambda stage: report(f"{stage} (draft model)"),
        vocab_size=vocab_size,
    )
