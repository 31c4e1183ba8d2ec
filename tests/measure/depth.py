"""The speed of a prompt's chunk and of decoding deep in a context, and their shares of the machine's limit.

Usage: python -m tests.measure.depth SHAPE [--context 31744] [--chunk 512] [--decodes 32]

SHAPE is a name from `tests/support/shapes.py`, and gets random weights.

The steps of the earlier context are scheduled, but their kernels do not run. So that part of the cache holds zeros,
which take as long to read as any other numbers. The times are those of the runner's steps, without a server.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from unittest import mock

from chairlift.bin.bench import measure_roofline
from chairlift.engine.benchmark.workloads import Job
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.cpu.team import ThreadTeam
from tests.measure.critical_path import written_caches
from tests.support.engines import LocalEngine, random_prompt
from tests.support.shapes import save_random


def time_steps(folder, prompt, context, decodes):
    """The seconds for the prompt's tokens after the first `context`, and the seconds for the decodes."""
    length = len(prompt) + decodes + 1
    chunk = len(prompt) - context
    run_kernels = ThreadTeam.run
    with (
        mock.patch.object(CpuKernels, "caches", written_caches),
        mock.patch.object(ThreadTeam, "run", autospec=True, side_effect=run_kernels) as run,  # The recordings keep it.
    ):
        engine = LocalEngine(
            folder,
            speculate=False,
            prefix_cache=False,
            max_num_seqs=1,
            max_num_batched_tokens=chunk,
            max_model_len=length,
            kv_cache_tokens=length + 1024,
        )
    engine.generate([prompt[:chunk]], max_tokens=2)  # The warm-up.
    launch = engine.runner.launch
    seconds = {"context": 0.0, "prompt": 0.0, "decode": 0.0}
    computed = 0

    def timed_launch(step):
        nonlocal computed
        phase = "decode" if step.decodes else "context" if computed < context else "prompt"
        computed += sum(count for _, count in step.chunks)
        assert phase != "context" or computed <= context, "--context must be a multiple of --chunk"
        run.side_effect = None if phase == "context" else run_kernels
        start = time.perf_counter()
        launch(step)
        seconds[phase] += time.perf_counter() - start

    with mock.patch.object(engine.runner, "launch", timed_launch):
        (answer,) = engine.generate([prompt], max_tokens=decodes + 1, logprobs=False)
    assert len(answer.tokens) == decodes + 1, engine.failures
    return seconds["prompt"], seconds["decode"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape")
    parser.add_argument("--context", type=int, default=31_744, help="a multiple of --chunk")
    parser.add_argument("--chunk", type=int, default=512)
    parser.add_argument("--decodes", type=int, default=32)
    arguments = parser.parse_args()

    prompt = random_prompt(arguments.context + arguments.chunk)
    with tempfile.TemporaryDirectory() as name:
        folder = save_random(Path(name), arguments.shape, max_position_embeddings=2 * len(prompt))
        least_seconds = measure_roofline(name, {})
        prompt_seconds, decode_seconds = time_steps(folder, prompt, arguments.context, arguments.decodes)
    chunk_job = Job(prompt, max_tokens=1, cached_tokens=arguments.context)
    decode_job = Job(prompt, max_tokens=arguments.decodes + 1, cached_tokens=len(prompt))
    result = {
        "prompt_tokens_per_s": round(arguments.chunk / prompt_seconds, 1),
        "decode_tokens_per_s": round(arguments.decodes / decode_seconds, 2),
        "prompt_limit_share": round(least_seconds([chunk_job]) / prompt_seconds, 2),
        "decode_limit_share": round(least_seconds([decode_job]) / decode_seconds, 2),
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
