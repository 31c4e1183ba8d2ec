"""Perplexity with and without int8, and how often the two agree on the likeliest token.

Usage: python -m tests.measure.perplexity TEXT_FILE CHUNKS. As llama.cpp's tool does, it scores the second half of
each chunk of 512 tokens.
"""

import math
import statistics
import sys
from pathlib import Path

from chairlift import launch

CHUNK = 512


def score(text, chunks, **settings):
    with launch(**settings) as client:
        ids = client.tokenize(text).token_ids
        prompts = [ids[start : start + CHUNK] for start in range(0, chunks * CHUNK, CHUNK)]
        results = client.generate_many(prompts, max_tokens=1, prompt_logprobs=True, top_logprobs=1)
    logprobs = [value for each in results for value in each.prompt_logprobs[CHUNK // 2 :]]
    return math.exp(-statistics.mean(logprobs)), [
        top[0][0] for each in results for top in each.prompt_top_logprobs[CHUNK // 2 :]
    ]


if __name__ == "__main__":
    text, chunks = Path(sys.argv[1]).read_text(), int(sys.argv[2])
    (plain, best), (int8, int8_best) = score(text, chunks), score(text, chunks, quantize="int8")
    agreement = statistics.mean(map(int.__eq__, best, int8_best))
    print(f"{plain:.3f} and {int8:.3f} ({int8 / plain - 1:+.2%}); they agree on {agreement:.1%}")
