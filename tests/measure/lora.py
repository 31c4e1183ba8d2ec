"""Compares the `chat` workload on an engine without adapters, and spread evenly over eight adapters of rank 16.

Usage: python -m tests.measure.lora [MODEL] [ROUNDS]

The adapters are random, and adapt every projection. The two engines take turns, so that both meet the same machine.
"""

import asyncio
import itertools
import json
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from chairlift import AsyncClient, launch
from chairlift.actors.runtime.downloads import find_model
from chairlift.bin.load_generator import job_options, measure
from chairlift.engine.benchmark.workloads import WorkloadRng, chat
from chairlift.engine.settings import DEFAULT_MODEL
from chairlift.engine.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX, adaptable_modules
from chairlift.engine.weights.checkpoint import read_checkpoint

ADAPTERS = 8
RANK = 16


def save_random_adapter(config, folder):
    tensors = {}
    for module, (_, outputs, inputs) in adaptable_modules(config).items():
        tensors[f"{PEFT_PREFIX}{module}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
        tensors[f"{PEFT_PREFIX}{module}.lora_B.weight"] = torch.randn(outputs, RANK) / 100
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}))
    return folder


async def tokens_per_second(endpoint, names, jobs):
    turns = itertools.cycle(names)
    async with AsyncClient(endpoint) as client:

        async def send(job):
            async for delta in client.stream(job.prompt, model=next(turns), **job_options(job)):
                yield len(delta.token_ids)

        return (await measure(jobs, send))["output_tokens_per_s"]


def main(model=DEFAULT_MODEL, rounds="3"):
    config = read_checkpoint(find_model(model, revision=None)).config
    with tempfile.TemporaryDirectory() as folder:
        adapters = {f"a{index}": save_random_adapter(config, Path(folder, str(index))) for index in range(ADAPTERS)}
        with (
            launch(model, prefix_cache_gb=0) as plain,
            launch(model, lora_modules=adapters, prefix_cache_gb=0) as adapted,
        ):
            for name in adapters:  # The first request of each reads it into a slot.
                adapted.generate("Hello", model=name, max_tokens=1)
            shares = []
            for seed in range(int(rounds)):
                jobs = chat(WorkloadRng.of("chat", seed, config.vocab_size))
                without = asyncio.run(tokens_per_second(plain.endpoint, [model], jobs))
                with_adapters = asyncio.run(tokens_per_second(adapted.endpoint, adapters, jobs))
                shares.append(with_adapters / without)
                print(
                    f"{without:.0f} tokens/s without, {with_adapters:.0f} with adapters: {shares[-1]:.1%}", flush=True
                )
    print(f"median: {statistics.median(shares):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
