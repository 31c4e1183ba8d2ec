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
import triton
from triton.backends.compiler import GPUTarget

from chairlift.engine.messages import Capacity
from chairlift.engine.model.config import read_config
from chairlift.engine.model.loading import load_decoder
from chairlift.engine.model.runner import Runner
from chairlift.kernels.devices import Host
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.tiles import Chip
from tests.support.shapes import SHAPES

MULTIPROCESSORS = {80: 108, 89: 128, 90: 132}
MODELS = [
    (SHAPES["qwen3-0.6b"], torch.bfloat16),
    (SHAPES["llama-3.2-1b"], torch.float16),
    (SHAPES["llama-3.1-8b"], torch.bfloat16),
    # Biases, a window, a group of 7 and the largest head.
    (SHAPES["llama-3.2-1b"] | {"model_type": "qwen2", "num_attention_heads": 14, "num_key_value_heads": 2,
     "head_dim": 256, "use_sliding_window": True, "max_window_layers": 0}, torch.bfloat16),
]  # fmt: skip


class Nowhere(Host):
    where = torch.device("meta")

    def zeros(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")


class AnyWeights:
    def __contains__(self, name):
        return "lm_head" not in name

    def take(self, name, *shape):
        return torch.empty(shape, device="meta")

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
    for shape, dtype in MODELS:
        kernels = GpuKernels(Nowhere(), dtype, chip)
        kernels.record = lambda operations: operations()
        decoder = load_decoder(read_config(shape | {"num_hidden_layers": 1}), 8192, AnyWeights(), kernels, dtype)
        Runner(decoder, Capacity("cuda", 8, 32, 8192, 256, 4096), grammars=None).record(
            [kernels.cache(8, heads) for heads in decoder.heads]
        )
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
