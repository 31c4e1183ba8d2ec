"""Reads checkpoints whose weights are 4-bit floats: NVFP4 and MXFP4.

The base class calls `read_unpacked` for a matrix that is stored under its usual name, whatever its bytes hold, and
`read_packed` for one that is stored under `packed_name`. `read_output_major` gives a tensor as [..., outputs, inputs].
"""

import torch

from chairlift.engine.weights.readers import quantized
from chairlift.engine.weights.readers.safetensors import FLOAT8, FLOATS, SafetensorsReader
from chairlift.kernels.weight import Weight


class ModelOptReader(SafetensorsReader):
    """Reads the NVFP4 matrices of NVIDIA's Model Optimizer. The base class reads its FP8 matrices."""

    def read_unpacked(self, stored_name: str) -> Weight:
        if self.dtype_of(stored_name) != torch.uint8:
            return super().read_unpacked(stored_name)
        scales_name = self.scales_name(stored_name)
        pairs = self.read_output_major(stored_name, [torch.uint8])  # Each byte holds two weights.
        scales = self.read_output_major(scales_name, [FLOAT8])
        global_scale = self.read_stored(f"{scales_name}_2", FLOATS)
        return quantized.nvfp4_weight(scales_name, pairs, scales, factor=global_scale)


class Mxfp4Reader(SafetensorsReader):
    """Reads gpt-oss's experts, in which each 32 weights take 16 bytes and share a power-of-two scale."""

    def packed_name(self, stored_name: str) -> str:
        return f"{stored_name}_blocks"

    def read_packed(self, stored_name: str) -> Weight:
        blocks = self.read_stored(f"{stored_name}_blocks", [torch.uint8], dimensions=4)
        exponents = self.read_stored(f"{stored_name}_scales", [torch.uint8])
        return quantized.mxfp4_weight(f"{stored_name}_scales", blocks.flatten(2), exponents)
