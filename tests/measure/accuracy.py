"""How far each arithmetic is from transformers in float32.

Usage: python -m tests.measure.accuracy MODEL TEXT_FILE CHUNKS [ONLY] [--chunk-tokens N]
"""

import argparse
from pathlib import Path

import torch

from chairlift.actors.runtime.downloads import find_model
from tests.support.accuracy import CHUNK, chunks_of, mean_error, ours, perplexity, theirs


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("text_file", type=Path)
    parser.add_argument("chunks", type=int)
    parser.add_argument("only", nargs="?", default="", help="run only the cases whose names contain this")
    parser.add_argument("--chunk-tokens", type=int, default=CHUNK, help="the second half of each chunk is scored")
    arguments = parser.parse_args()

    folder = find_model(arguments.model, None)
    chunks = chunks_of(folder, arguments.text_file.read_text(), arguments.chunks, arguments.chunk_tokens)
    exact = theirs(folder, chunks, torch.float32)
    print(f"transformers, float32: perplexity {perplexity(exact):.3f}")
    cases = {
        "transformers, bfloat16": lambda: theirs(folder, chunks, torch.bfloat16),
        "--dtype float32": lambda: ours(folder, chunks, dtype="float32"),
        "16 bits, this host": lambda: ours(folder, chunks),
        "16 bits, as on Zen 3": lambda: ours(folder, chunks, "znver3"),
        "8-bit KV cache": lambda: ours(folder, chunks, kv_cache_dtype="int8"),
        "int8, this host": lambda: ours(folder, chunks, quantize="int8"),
        "int8, as on Zen 3": lambda: ours(folder, chunks, "znver3", quantize="int8"),
    }
    for name, score in cases.items():
        if arguments.only in name:
            logprobs = score()
            change = perplexity(logprobs) / perplexity(exact) - 1
            print(f"{name}: mean error {mean_error(logprobs, exact):.4f}, perplexity {change:+.2%}", flush=True)


if __name__ == "__main__":
    main()
