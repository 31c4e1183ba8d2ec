"""Compiles prefill attention with three bad choices of tiles, to show that the checks of machine code notice them."""

import dataclasses
import json
import sys
from unittest import mock

from chairlift.kernels.gpu import tile_table
from chairlift.kernels.gpu.tiles import Chip, Tiles
from tests.support import cross_compile

TOO_NARROW_FOR_WGMMA = Tiles(queries=32, keys=32, warps=4, stages=5)
TOO_MANY_STAGES = Tiles(queries=128, keys=128, warps=8, stages=7)
TOO_FEW_WARPS = Tiles(queries=256, keys=32, warps=4, stages=3)

if __name__ == "__main__":
    chip = Chip(capability=int(sys.argv[1]), multiprocessors=132)
    with cross_compile.launches_compiled(chip.capability, lambda kernel, _: "prefill" in kernel.__name__) as compiled:
        for tiles in (TOO_NARROW_FOR_WGMMA, TOO_MANY_STAGES, TOO_FEW_WARPS):
            with mock.patch.object(tile_table, "prefill_tiles", return_value=tiles):
                cross_compile.record(cross_compile.CASES["qwen3-0.6b"], chip)
    for kernel in compiled.values():
        print(json.dumps(cross_compile.describe(kernel), default=dataclasses.asdict))
