"""Compiles, for a chip that need not be here, the Triton variants that the executor launches at published shapes.

Usage: TRITON_INTERPRET=0 python -m tests.support.cross_compile CAPABILITY [MODEL ...] [OPTIONS]

It prints a JSON line for each variant, with what its machine code holds. The real runner records the real decoder on
tensors without storage, and a stand-in for the driver turns each launch into a compilation.
"""

import argparse
import contextlib
import dataclasses
import json
import re
import subprocess
import tempfile
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import transformers
import triton
from triton.backends.compiler import GPUTarget

from chairlift.engine.images.preprocessing import read_preprocessing
from chairlift.engine.messages import Capacity
from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.encoder import build_encoder
from chairlift.engine.model.families import read_config
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.model.tower import build_tower
from chairlift.engine.model.towers import read_tower
from chairlift.engine.runner.backbones.encoder import EncoderBackbone
from chairlift.engine.runner.startup import decoder_runner
from chairlift.engine.runner.tower_runner import TowerRunner
from chairlift.engine.weights.loader import Loader
from chairlift.kernels.devices import Host
from chairlift.kernels.gpu.dequantize import MatrixShape
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.kv_cache import HeadShape
from chairlift.kernels.gpu.tiles import Chip
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import INT8, WeightFormat
from tests.support.shapes import SHAPES
from tests.support.weights import QUANTIZED, random_weight
from tests.support.wgmma_races import find_races, parse

MULTIPROCESSORS = {80: 108, 86: 82, 89: 128, 90: 132, 100: 148, 120: 170}
POSITIONS = 8192
FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
ONE_LAYER = {"num_hidden_layers": 1}
TWO_LAYERS = {"num_hidden_layers": 2}  # The last layer's MLP gets only the rows that sample.
HYBRID = TWO_LAYERS | {"full_attention_interval": 2}
ODD_HEADS = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 96, "hidden_size": 3584}
# Fields that are not given have the published towers' values. Qwen's heads have 72 elements.
QWEN3_VL_TOWER = {"model_type": "qwen3_vl", "vision_config": {"depth": 1, "deepstack_visual_indexes": [0]}}
GEMMA4_TOWER = {"model_type": "gemma4", "vision_config": ONE_LAYER | {"use_clipped_linears": True}}
OPTIONAL_OPERANDS = ("sinks", "last_visible")  # Attention compiles to other code with each of these.
FEATURES = {  # Patterns in PTX.
    "wgmma": r"wgmma\.mma_async",
    "tcgen05": r"tcgen05\.mma",
    "mma.sync": r"mma\.sync",
    "cp.async": r"cp\.async",
    "e4m3": r"cvt\S*\.e4m3x2",
    "int8 to float": r"cvt\.rn\.b?f(16|32)\.s(8|16)",
    "flush to zero": r"\b(mul|fma)\S*\.ftz",
}
HAZARDS = {  # Patterns in PTX.
    "packed 16-bit additions": r"add\.[su]16x2",
    "integer absolute value": r"(?s)abs\.s32|neg\.s32\s+(%r\d+), (%r\d+);.*?max\.s32\s+%r\d+, \2, \1;",
}
COUNTED = {  # Names for the instructions that are counted in loops.
    "BAR": "barriers",
    "HMMA": "mma.sync",
    "HGMMA": "wgmma",
    "UTCHMMA": "tcgen05",
    "LDG": "loads",
    "LDGSTS": "cp.async",
    "STS": "shared stores",
    "I2F": "int to float",
}


class Case(NamedTuple):
    shape: dict
    dtype: torch.dtype = torch.bfloat16
    quantized: WeightFormat | None = None
    float8_cache: bool = False
    exceptions: tuple[tuple[str, str], ...] = ()  # A pattern for the names of some matrices, and their format.
    lora_rank: int = 0
    tower: dict | None = None  # The `model_type` and `vision_config` of a model that reads images.


CASES = {
    "qwen3-0.6b": Case(SHAPES["qwen3-0.6b"] | ONE_LAYER),
    "qwen3-0.6b-lora": Case(SHAPES["qwen3-0.6b"] | ONE_LAYER, lora_rank=64),
    "llama-3.2-1b-int8": Case(SHAPES["llama-3.2-1b"] | ONE_LAYER, torch.float16, quantized=INT8),
    "llama-3.1-8b-fp8-cache": Case(SHAPES["llama-3.1-8b"] | ONE_LAYER, float8_cache=True),
    "qwen3.5-moe-fp8": Case(SHAPES["qwen3.5-moe-small"] | HYBRID, quantized=FLOAT8),
    "qwen3-moe": Case(SHAPES["qwen3-moe-small"] | TWO_LAYERS),
    "gemma4": Case(SHAPES["gemma4-small"] | TWO_LAYERS | {"hidden_size_per_layer_input": 256}),
    "bert": Case({"model_type": "bert"} | ONE_LAYER, torch.float16),
    "gpt-oss": Case(
        SHAPES["gpt-oss-20b"] | TWO_LAYERS, quantized=QUANTIZED["Q4_K"], exceptions=(("stacked", "MXFP4"),)
    ),
}
RARER_CASES = {  # Only when they are named.
    "gemma4-moe": Case(SHAPES["gemma4-moe-small"] | TWO_LAYERS),
    "odd-heads": Case(SHAPES["llama-3.2-1b"] | ONE_LAYER | ODD_HEADS),
    "ministral3": Case(SHAPES["ministral-3-8b"] | ONE_LAYER),
    "llama-3.1-8b-q4_0": Case(SHAPES["llama-3.1-8b"] | TWO_LAYERS, quantized=QUANTIZED["Q4_0"]),
    "llama-3.1-8b-mixed": Case(
        SHAPES["llama-3.1-8b"] | TWO_LAYERS,
        quantized=QUANTIZED["Q6_K"],
        exceptions=(("embedding|head", "Q5_K"), ("[qkv]_proj", "NVFP4"), ("o_proj", "IQ4_XS"), ("down_proj", "GPTQ-8")),
    ),
    "llama-3.1-8b-narrow": Case(
        SHAPES["llama-3.1-8b"] | ONE_LAYER,
        quantized=QUANTIZED["IQ2_S"],
        exceptions=(("embedding|[qkv]_proj", "Q2_K"), ("down_proj", "Q3_K"), ("o_proj", "IQ1_S")),
    ),
    "qwen3-moe-int8": Case(SHAPES["qwen3-moe-small"] | TWO_LAYERS, quantized=INT8),
    "gemma4-fp8-cache": CASES["gemma4"]._replace(float8_cache=True),
    "qwen3-vl-tower": Case(SHAPES["qwen3-0.6b"] | ONE_LAYER, tower=QWEN3_VL_TOWER),
    "gemma4-tower": Case(CASES["gemma4"].shape | {"use_bidirectional_attention": "vision"}, tower=GEMMA4_TOWER),
    "qwen3.5-moe-float32": Case(SHAPES["qwen3.5-moe-small"] | HYBRID, torch.float32),
}


class Nowhere(Host):
    where = torch.device("meta")

    def zeros(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")


class AnyWeights:
    """Whatever the loader asks for. As in published checkpoints, matrices with few rows are not quantized."""

    def __init__(self, case):
        self._case = case

    def __contains__(self, name):
        return "lm_head" not in name

    def matrix(self, name, rows, inputs, parts=()):
        exceptions = (QUANTIZED[stored] for pattern, stored in self._case.exceptions if re.search(pattern, name))
        stored = next(exceptions, self._case.quantized)
        with torch.device("meta"):
            return (
                random_weight(stored, rows, inputs) if stored and rows > 32 else Weight.dense(torch.empty(rows, inputs))
            )

    def vector(self, name, *shape, parts=()):
        return torch.ones(shape)

    output_bias = vector

    def skip(self, module):
        pass

    def check_all_used(self):
        pass


class Driver:
    def __init__(self, capability):
        self._capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self._capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@contextlib.contextmanager
def launches_compiled(capability, wanted=lambda function, arguments: True):
    """Inside it a launch only compiles. It gives the variants, by their hashes."""
    compiled = {}
    launch = triton.JITFunction.run

    def compile_only(function, *positional, warmup, **arguments):
        if wanted(function, arguments):
            kernel = launch(function, *positional, warmup=True, **arguments)
            compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(Driver(capability))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield compiled


def record(case, chip):
    kernels = GpuKernels(Nowhere(), case.dtype, chip, case.float8_cache)
    kernels.record = lambda operations: operations()
    config = read_config(transformers.AutoConfig.for_model(**case.shape).to_dict())
    capacity = Capacity(
        device="cuda",
        blocks=8,
        block_size=BLOCK_SIZE,
        max_model_len=POSITIONS,
        max_num_seqs=256,
        max_num_batched_tokens=4096,
    )
    if config.encoder:
        builder = LayerBuilder(config, POSITIONS, AnyWeights(case), kernels, DenseFormats())
        EncoderBackbone(build_encoder(config.encoder, builder, scores=True), "cls", capacity).record([], False)
        return
    lora = LoraSlots(kernels, 8, case.lora_rank, max_batch_tokens=4096, open_adapter=None) if case.lora_rank else None
    model = Loader(config, POSITIONS, AnyWeights(case), kernels, DenseFormats()).load(lora)
    capacity.groups = model.groups[1:]
    tower = record_tower(case, config, kernels) if case.tower else None
    decoder_runner(model, capacity, config.vocab_size, grammars=None, tower=tower).record(model.allocate_caches([8, 8]))


def record_tower(case, config, kernels):
    config_json = case.tower | {"text_config": case.shape}
    spec = read_tower(config_json)
    tower = build_tower(spec, LayerBuilder(config, POSITIONS, AnyWeights(case), kernels, DenseFormats()))
    return TowerRunner(tower, read_preprocessing(spec, config_json, processor_json={}), kernels, max_step_tokens=4096)


def innermost_loops(code):
    """The instructions of each loop that holds no other. A loop ends with a branch back."""
    loops = [(each.branch_target, each.address) for each in code if each.opcode.startswith("BRA")]
    loops = [(first, last) for first, last in loops if last - first > 256]  # Shorter ones only wait for a barrier.
    for first, last in loops:
        if not any(first <= other[0] and other[1] <= last and other != (first, last) for other in loops):
            yield [each for each in code if first <= each.address <= last]


def count_instructions(instructions):
    opcodes = Counter(each.opcode.split(".")[0] for each in instructions)
    return {"instructions": len(instructions)} | {
        name: opcodes[code] for code, name in COUNTED.items() if opcodes[code]
    }


def find_hazards(kernel):
    """The patterns in this kernel that Triton or NVIDIA's assembler is known to miscompile. docs/gpu.md lists them."""
    hazards = [name for name, pattern in HAZARDS.items() if re.search(pattern, kernel.asm["ptx"])]
    # Four threads hold `kWidth` inputs each of an `mma.sync` operand, so the product needs at least that many.
    operands = re.findall(
        r"tt\.dot .*? : tensor<[\dx]*x(\d+)x\w+, #ttg.dot_op<[^>]*kWidth = (\d+)", kernel.asm["ttgir"]
    )
    if any(int(inputs) < 4 * int(width) for inputs, width in operands):
        hazards.append("short operands")
    return hazards


def describe(kernel, with_loops=False):
    features = [name for name, pattern in FEATURES.items() if re.search(pattern, kernel.asm["ptx"])]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        options = ["-res-usage", "-sass"] if with_loops or "wgmma" in features else ["-res-usage"]
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    code = parse(dump)
    names = kernel.src.fn.arg_names
    description = {
        "name": kernel.name,
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items() if len(path) == 1},
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        "registers": int(re.search(r"REG:(\d+)", dump)[1]),
        "stack": int(re.search(r"STACK:(\d+)", dump)[1]),
        "features": features,
        "races": [str(each) for each in find_races(code)] if "wgmma" in features else [],
        "hazards": find_hazards(kernel),
    }
    if with_loops:
        description["instructions"] = len(code)
        description["loops"] = [count_instructions(loop) for loop in innermost_loops(code)]
    return description


def kind_of_variant(function, arguments):
    """What is left of a variant if the widths of matrices and the numbers of heads are ignored."""
    shape = arguments.get("SHAPE")
    if isinstance(shape, MatrixShape):
        shape = dataclasses.replace(shape, inputs=0, outputs=0, row_length=0)
    elif isinstance(shape, HeadShape):
        shape = dataclasses.replace(shape, kv_heads=0, group=0, qkv_stride=0)
    constants = tuple(arguments.get(name) for name in ("QUERIES", "ROWS", "COLUMNS", "num_warps", "ACTIVATION"))
    optional_operands = tuple(getattr(arguments.get("operands"), name, None) is None for name in OPTIONAL_OPERANDS)
    is_split = function.__name__ == "_project_quantized" and arguments["PARTS"] > 1
    return function.__name__, shape, constants, is_split, arguments.get("norm") is None, optional_operands


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("capability", type=int, choices=MULTIPROCESSORS)
    parser.add_argument("models", nargs="*", default=CASES, help=", ".join(CASES | RARER_CASES))
    parser.add_argument("--kernels", default="", help="only those whose name matches")
    parser.add_argument("--few", action="store_true", help="of variants that differ only in widths, only the first")
    parser.add_argument("--loops", action="store_true", help="also count the instructions of the innermost loops")
    options = parser.parse_args()
    kinds = set()

    def wanted(function, arguments):
        kind = kind_of_variant(function, arguments)
        repeated = kind in kinds
        kinds.add(kind)
        return re.search(options.kernels, function.__name__) and not (options.few and repeated)

    chip = Chip(options.capability, MULTIPROCESSORS[options.capability])
    with launches_compiled(options.capability, wanted) as compiled:
        for name in options.models:
            record((CASES | RARER_CASES)[name], chip)
    for kernel in compiled.values():
        print(json.dumps(describe(kernel, options.loops), default=dataclasses.asdict))


if __name__ == "__main__":
    main()
