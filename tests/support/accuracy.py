"""The log-probability of each token of a text, by our CPU kernels and by transformers.

As llama.cpp's perplexity tool does, it scores the second half of each chunk, which normally has 512 tokens.
"""

from unittest import mock

import torch

from chairlift.engine.text.vocabulary import load_tokenizer
from chairlift.kernels.cpu import kernel_set
from tests.support.assembly import instructions_of
from tests.support.checkpoints import load_reference, reference_logprobs
from tests.support.engines import LocalEngine

CHUNK = 512
HALF = CHUNK // 2


def chunks_of(model, text, count, length=CHUNK):
    """If the tokenizer starts a text with a special token, that takes the place of each chunk's first."""
    tokenizer = load_tokenizer(model)
    ids = tokenizer.encode(text).ids
    opening = tokenizer.encode("").ids[:1]
    assert len(ids) >= count * length
    return [opening + ids[start + len(opening) : start + length] for start in range(0, count * length, length)]


def ours(folder, chunks, processor="host", **settings):
    """Another processor's arithmetic is done by the portable form of its kernels."""
    instructions = kernel_set.host_instructions() if processor == "host" else instructions_of(processor).portable()
    with mock.patch.object(kernel_set, "host_instructions", return_value=instructions):
        engine = LocalEngine(folder, **settings)
    answers = engine.generate(chunks, max_tokens=1, prompt_logprobs=True)
    half = len(chunks[0]) // 2
    return torch.tensor([score[0] for answer in answers for score in answer.prompt_logprobs[-half:]])


def theirs(folder, chunks, dtype):
    reference = load_reference(folder, dtype)
    logprobs = []
    for chunk in chunks:
        half = len(chunk) // 2
        scored = chunk[-half:]
        logprobs.append(reference_logprobs(reference, chunk[:-half], scored)[range(half), scored])
    return torch.cat(logprobs)


def mean_error(logprobs, exact):
    return float((logprobs - exact).abs().mean())


def perplexity(logprobs):
    return float((-logprobs.mean()).exp())
