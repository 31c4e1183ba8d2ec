"""Compiles, for a chip that need not be here, every Triton variant that the executor launches at published shapes.

Usage: TRITON_INTERPRET=0 python -m tests.support.cross_compile CAPABILITY

It prints a JSON line for each variant. The real runner records
the real decoder on tensors without storage, and a stand-in for the driver turns each launch into a compilation.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from chairlift.engine.messages import Capacity
from chairlift.engine.model.families import read_config
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.weights.loader import Loader
from chairlift.kernels.devices import Host
from chairlift.kernels.formats import INT8, Weight, WeightFormat
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.tiles import Chip
from tests.support.shapes import SHAPES

MULTIPROCESSORS = {80: 108, 89: 128, 90: 132}
FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
ONE, TWO = {"num_hidden_layers": 1}, {"num_hidden_layers": 2}
MODELS = [  # The shape, the format of activations, that of weights if it is 8-bit, and whether the cache is FP8.
    (SHAPES["qwen3-0.6b"] | ONE, torch.bfloat16, None, False),
    (SHAPES["llama-3.2-1b"] | ONE, torch.float16, INT8, False),
    (SHAPES["llama-3.1-8b"] | ONE, torch.bfloat16, None, True),
    (SHAPES["qwen3.5-moe-small"] | TWO | {"full_attention_interval": 2}, torch.bfloat16, FLOAT8, False),
    (SHAPES["qwen3-moe-small"] | ONE, torch.bfloat16, None, False),
    (SHAPES["gemma4-small"] | TWO | {"hidden_size_per_layer_input": 256}, torch.bfloat16, None, False),
]


class Nowhere(Host):
    where = torch.device("meta")

    def zeros(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")


class AnyWeights:
    def __init__(self, stored):
        self.stored = stored

    def __contains__(self, name):
        return "lm_head" not in name

    def matrix(self, name, *shape, parts=()):
        values = torch.empty(shape[:2], device="meta")
        if not self.stored or name.endswith(("mlp.gate.weight", "expert_gate.weight", "_a.weight", "_b.weight")):
            return Weight.dense(values)
        return Weight(self.stored, values.to(self.stored.dtype), values[:, :: self.stored.group])

    def vector(self, name, *shape, parts=()):
        return torch.ones(shape)

    def check_all_used(self):
        pass


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = self.get_current_stream = lambda *_: 0


def variants(chip):
    compiled, launch = {}, triton.JITFunction.run

    def compile_only(function, *arguments, warmup, **options):
        kernel = launch(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Driver(chip.capability))
    triton.JITFunction.run = compile_only
    for shape, dtype, stored, float8_cache in MODELS:
        kernels, config = (
            GpuKernels(Nowhere(), dtype, chip, float8_cache),
            read_config(transformers.AutoConfig.for_model(**shape).to_dict()),
        )
        kernels.record = lambda operations: operations()
        decoder = Loader(config, 8192, AnyWeights(stored), kernels, None).load()
        capacity = Capacity("cuda", 8, 32, 8192, 256, 4096, groups=decoder.groups[1:])
        ModelRunner(decoder, capacity, config.vocab_size, grammars=None).record(decoder.allocate_caches([8, 8]))
    return compiled.values()


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    features = {name: name in kernel.asm["ptx"] for name in ("wgmma", "mma.sync", "cp.async")}
    return {"name": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "stack": stack, **features}


if __name__ == "__main__":
    capability = int(sys.argv[1])
    for kernel in variants(Chip(capability, MULTIPROCESSORS[capability])):
        print(json.dumps(describe(kernel)))
