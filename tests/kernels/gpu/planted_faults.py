"""Compiles kernels with known faults for an H100, to show that the checks of machine code notice them.

Usage: TRITON_INTERPRET=0 python -m tests.kernels.gpu.planted_faults 90
"""

import dataclasses
import json
import sys
from unittest import mock

import torch
import triton
import triton.language as tl

from chairlift.kernels.gpu import matmul, tile_table
from chairlift.kernels.gpu.kernel_set import GpuKernels
from chairlift.kernels.gpu.tiles import AttentionTiles, Chip
from tests.support import cross_compile
from tests.support.steps import rows_of
from tests.support.weights import QUANTIZED, random_weight

TOO_NARROW_FOR_WGMMA = AttentionTiles(queries=32, keys=32, warps=4, stages=5)
TOO_MANY_STAGES = AttentionTiles(queries=128, keys=128, warps=8, stages=7)
TOO_FEW_WARPS = AttentionTiles(queries=256, keys=32, warps=4, stages=3)


def attend_with(tiles, chip):
    with mock.patch.object(tile_table, "prefill_tiles", return_value=tiles):
        cross_compile.record(cross_compile.CASES["qwen3-0.6b"], chip)


def project_without_waiting(chip):
    kernels = GpuKernels(cross_compile.Nowhere(), torch.bfloat16, chip, tile_table={})
    with torch.device("meta"), mock.patch.object(matmul, "has_wgmma_race", return_value=False):
        linear = kernels.pack([random_weight(QUANTIZED["Q4_0"], 4096, 4096)], [])
        kernels.project(rows_of(kernels, torch.empty(64, 4096)), linear, rows_of(kernels, torch.empty(64, 4096)))


@triton.jit
def _meet_every_hazard(packed, x, out, shorts):
    row = tl.arange(0, 16)[:, None]
    pairs = tl.load(packed + row * 8 + tl.arange(0, 8)[None, :])
    weights = tl.reshape(tl.join((pairs & 15).to(tl.float16), (pairs >> 4).to(tl.float16)), (16, 16))
    square = row * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + square, tl.dot(weights, tl.load(x + square)))

    index = tl.arange(0, 1024)
    numbers = tl.load(shorts + index)
    tl.store(shorts + index, numbers + numbers // 3 + 5)
    tl.store(out + 256, tl.maximum(tl.abs(tl.program_id(0) - 4), tl.program_id(1)))


def is_planted(kernel, arguments):
    return kernel.__name__ in ("_attend_prefill", "_project_quantized", "_meet_every_hazard")


if __name__ == "__main__":
    chip = Chip(capability=int(sys.argv[1]), multiprocessors=132)
    with cross_compile.launches_compiled(chip.capability, is_planted) as compiled:
        for tiles in (TOO_NARROW_FOR_WGMMA, TOO_MANY_STAGES, TOO_FEW_WARPS):
            attend_with(tiles, chip)
        project_without_waiting(chip)
        formats = (torch.uint8, torch.float16, torch.float32, torch.int16)
        _meet_every_hazard[(1,)](*(torch.empty(1024, dtype=each) for each in formats))
    for kernel in compiled.values():
        print(json.dumps(cross_compile.describe(kernel), default=dataclasses.asdict))
