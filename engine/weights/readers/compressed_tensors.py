"""Reads compressed-tensors checkpoints, from llm-compressor. A matrix's quantization is inferred from its tensors.

A "packed" matrix is stored as `weight_packed`, and an "unpacked" one as `weight`.
"""

from dataclasses import replace

import torch
from torch import Tensor

from chairlift.engine.weights.readers import quantized
from chairlift.engine.weights.readers.quantized import Tiling, check_shape, words_for
from chairlift.engine.weights.readers.safetensors import FLOAT8, FLOATS, SafetensorsReader
from chairlift.kernels.weight import Weight


class CompressedTensorsReader(SafetensorsReader):
    def packed_name(self, stored_name: str) -> str:
        return f"{stored_name}_packed"

    def read_packed(self, stored_name: str) -> Weight:
        packed = self.read_stored(f"{stored_name}_packed", [torch.int32, torch.uint8], dimensions=2)
        if packed.dtype == torch.int32:
            return self._read_packed_integers(stored_name, packed)
        scales_name = f"{stored_name}_scale"
        scales = self.read_stored(scales_name, [FLOAT8, torch.uint8])
        if scales.dtype == torch.uint8:
            return quantized.mxfp4_weight(scales_name, packed, scales)
        divisor = self.read_stored(f"{stored_name}_global_scale", FLOATS)
        return quantized.nvfp4_weight(scales_name, packed, scales, factor=1 / divisor.float())

    def read_unpacked(self, stored_name: str) -> Weight:
        if self.dtype_of(stored_name) != torch.int8:
            return super().read_unpacked(stored_name)
        values = self.read_stored(stored_name, [torch.int8], dimensions=2)
        scales = self.read_stored(f"{stored_name}_scale", FLOATS)
        tiling = Tiling.find(stored_name, values.shape, scales, self.options.tiles)
        return quantized.integer_weight(values, 8, tiling, scales, self._read_zero_points(stored_name, 8, tiling))

    def _read_packed_integers(self, stored_name: str, words: Tensor) -> Weight:
        shape = self.read_stored(f"{stored_name}_shape", [torch.int64, torch.int32], dimensions=1)
        inputs = int(shape[-1])
        bits = self.find_bits(f"{stored_name}_packed", words.shape[1], inputs)
        scales = self.read_stored(f"{stored_name}_scale", FLOATS)
        tiling = Tiling.find(stored_name, (len(words), inputs), scales, self.options.tiles)
        zero_points = self._read_zero_points(stored_name, bits, tiling)
        order = self.read_order(f"{stored_name}_g_idx", tiling)
        values = quantized.values_of_words(words.T, bits, inputs, order)
        return replace(quantized.integer_weight(values, bits, tiling, scales, zero_points), order=order)

    def _read_zero_points(self, stored_name: str, bits: int, tiling: Tiling) -> Tensor | None:
        """If the weights are packed into int32 words, their zero points are packed too, along the output dimension."""
        name = f"{stored_name}_zero_point"
        if not self.has(name) and not self.options.asymmetric:
            return None
        zero_points = self.read_stored(name, [torch.int8, torch.int32])
        if zero_points.dtype == torch.int8:
            check_shape(name, zero_points, tiling.grid)
            return zero_points
        rows, groups = tiling.grid  # The shape of the scales. A tile is the weights that share one scale.
        check_shape(name, zero_points, [words_for(rows, bits), groups])
        unpacked = quantized.unpack_words(zero_points.view(-1, groups).T, bits)
        return quantized.to_signed(unpacked[:, :rows].T, bits)
