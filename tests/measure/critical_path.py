"""How far one step could be spread over many cores. The machine need not have those cores.

Usage: python -m tests.measure.critical_path [SHAPE ...] [--cores 32] [--context 8000] [--tokens 1]

It records the first layers of a shape from `tests/support/shapes.py` for that many threads, in 4 bits and without most
of the LM head. Then it runs a step's tasks on one thread and times each. Operations run one after another, so the step
takes the sum of their times, which is estimated in two ways:

    equal   An operation's n tasks are taken to be equally long, so it lasts for ceil(n / cores) of them.
    timed   Each task keeps its own time, and goes to the core that is free first.

Both leave out the limit of memory bandwidth and the cost of synchronisation, so they are upper bounds on the speed-up.
The earlier context is not computed: its cache holds zeros, which take as long to read as any other numbers.
"""

import argparse
import collections
import heapq
import math
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from numba import types

from chairlift.kernels.cpu.codegen.cache import CacheFolder
from chairlift.kernels.cpu.codegen.compiler import CompiledFunction
from chairlift.kernels.cpu.codegen.intrinsics import INT64, emit_call, instruction
from chairlift.kernels.cpu.codegen.signature import Floats, Longs
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.cpu.program import count_tasks, run_task
from chairlift.kernels.cpu.team import ThreadTeam
from tests.support.engines import LocalEngine, random_prompt
from tests.support.shapes import save_random

DEFAULT_SHAPES = ["qwen3.5-0.8b", "qwen3-moe-small", "llama-3.2-1b"]
LAYERS = 4
VOCABULARY = 4096
REPEATS = 7  # Each task's time is its shortest in this many runs of the step.
MAX_TASKS = 1 << 16


@instruction(types.int64)
def read_clock(builder):
    return emit_call(builder, "llvm.readcyclecounter", INT64)


def time_tasks(operation: Longs, scratch: Floats, ticks: Longs) -> None:
    """Run the operation. `ticks` gets its number of tasks, and then each task's time."""
    ticks[0] = count_tasks(operation)
    for task in range(ticks[0]):
        start = read_clock()
        run_task(operation, task, ticks[0], scratch)
        ticks[1 + task] = read_clock() - start


def written_caches(*arguments, allocate=CpuKernels.caches):
    """Pages that were never written all map to one page of zeros, which would stay in the processor's cache."""
    return [cache.zero_() for cache in allocate(*arguments)]


def prepare_step(folder, cores, context, tokens):
    """The forward pass of a step that computes `tokens` tokens after `context` others, with its inputs in place."""
    is_decode = tokens == 1
    settings = {
        "threads": cores,
        "quantize": "int4",
        "speculate": False,
        "prefix_cache": False,
        "max_num_seqs": 1,
        "max_num_batched_tokens": 256 if is_decode else tokens,
        "max_model_len": context + tokens + 1,
        "kv_cache_tokens": context + tokens + 1024,
    }
    with (
        mock.patch.object(CpuKernels, "caches", written_caches),
        mock.patch.object(ThreadTeam, "run", autospec=True, side_effect=ThreadTeam.run) as run,
    ):
        engine = LocalEngine(folder, **settings)
        run.side_effect = None  # From here on, steps only lay out their inputs.
        engine.generate([random_prompt(context if is_decode else context + tokens)], max_tokens=2 if is_decode else 1)
    forward, _sampling = run.call_args_list[-2:]
    return forward.args[1]


def time_operations(program):
    """A (kernel's name, its tasks' times) for each operation that has tasks."""
    timer = CompiledFunction(time_tasks, CacheFolder())
    ticks = np.zeros(1 + MAX_TASKS, np.int64)
    runs = [[] for _ in program.operations]
    for _ in range(REPEATS):
        for words, times in zip(program.table, runs, strict=True):
            timer.call(words.ctypes.data, program.scratch.data_ptr(), ticks.ctypes.data)
            times.append(ticks[1 : 1 + ticks[0]].copy())
    shortest = [np.min(times, axis=0) for times in runs]
    return [
        (operation.name, times) for operation, times in zip(program.operations, shortest, strict=True) if len(times)
    ]


def span_if_equal(times, cores):
    return times.mean() * math.ceil(len(times) / cores)


def span_as_timed(times, cores):
    free_at = [0] * cores
    for time in times:
        heapq.heapreplace(free_at, free_at[0] + time)
    return max(free_at)


def report(shape, operations, cores):
    one_core = sum(times.sum() for _, times in operations)
    equal = sum(span_if_equal(times, cores) for _, times in operations)
    spans = collections.Counter()
    task_counts = collections.defaultdict(set)
    for name, times in operations:
        spans[name] += span_as_timed(times, cores)
        task_counts[name].add(len(times))
    print(f"{shape}: {one_core / equal:.1f} times one core (equal), {one_core / spans.total():.1f} (timed)")
    for name, span in spans.most_common(6):
        print(f"    {span / spans.total():4.0%}  {name}, in {sorted(task_counts[name])} tasks")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="*", default=DEFAULT_SHAPES)
    parser.add_argument("--cores", type=int, default=32)
    parser.add_argument("--context", type=int, default=8000, help="for a prompt, a multiple of --tokens")
    parser.add_argument("--tokens", type=int, default=1, help="1 for a decode, or the length of a prompt's chunk")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        with tempfile.TemporaryDirectory() as name:
            folder = save_random(Path(name), shape, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
            program = prepare_step(folder, arguments.cores, arguments.context, arguments.tokens)
            report(shape, time_operations(program), arguments.cores)


if __name__ == "__main__":
    main()
