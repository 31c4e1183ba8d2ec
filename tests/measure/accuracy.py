"""How far each arithmetic is from transformers in float32.

Usage: python -m tests.measure.accuracy MODEL TEXT_FILE CHUNKS [PART OF THE NAMES TO RUN]
"""

import sys
from pathlib import Path

import torch

from chairlift.actors.runtime.downloads import find_model
from tests.support.accuracy import chunks_of, mean_error, ours, perplexity, theirs

if __name__ == "__main__":
    folder = find_model(sys.argv[1], None)
    chunks = chunks_of(folder, Path(sys.argv[2]).read_text(), int(sys.argv[3]))
    exact = theirs(folder, chunks, torch.float32)
    print(f"transformers, float32: perplexity {perplexity(exact):.3f}")
    for name, score in {
        "transformers, bfloat16": lambda: theirs(folder, chunks, torch.bfloat16),
        "--dtype float32": lambda: ours(folder, chunks, dtype="float32"),
        "16 bits, this host": lambda: ours(folder, chunks),
        "16 bits, as on Zen 5": lambda: ours(folder, chunks, "znver5"),
        "int8, this host": lambda: ours(folder, chunks, quantize="int8"),
        "int8, as on Zen 5": lambda: ours(folder, chunks, "znver5", quantize="int8"),
    }.items():
        if "".join(sys.argv[4:]) not in name:
            continue
        logprobs = score()
        change = perplexity(logprobs) / perplexity(exact) - 1
        print(f"{name}: mean error {mean_error(logprobs, exact):.4f}, perplexity {change:+.2%}", flush=True)
