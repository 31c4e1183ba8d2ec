"""Reads AWQ and GPTQ checkpoints.

Both store a matrix as three tensors, `qweight`, `scales` and `qzeros`, whose last dimension is the outputs. A "word" is
an int32 that holds several quantized numbers. A `Tiling` says which weights share a scale.
"""

from dataclasses import replace

import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.weights.readers import quantized
from chairlift.engine.weights.readers.quantized import WORD_BITS, Tiling, check_shape, words_for
from chairlift.engine.weights.readers.safetensors import FLOATS, SafetensorsReader
from chairlift.kernels.weight import Weight

AWQ_BITS = 4
OUTPUT_OF_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)  # AWQ interleaves the eight outputs of a word in this order.
WORD_OUTPUTS = len(OUTPUT_OF_NIBBLE)
LOW_NIBBLES = 0x0F0F_0F0F
ONE_IN_EACH_NUMBER = {4: 0x1111_1111, 8: 0x0101_0101}  # For each width in bits, a word whose numbers are all 1.


class QweightReader(SafetensorsReader):
    """What the two formats share. A "packed" matrix is stored as `qweight` in place of `weight`."""

    def packed_name(self, stored_name: str) -> str:
        return f"{stored_name.removesuffix('.weight')}.qweight"

    def read_packed(self, stored_name: str) -> Weight:
        module = stored_name.removesuffix(".weight")
        return self.make_weight(
            module,
            words=self.read_stored(f"{module}.qweight", [torch.int32], dimensions=2),
            scales=self.read_stored(f"{module}.scales", FLOATS, dimensions=2),
            zero_words=self.read_stored(f"{module}.qzeros", [torch.int32], dimensions=2),
        )

    def make_weight(self, module: str, words: Tensor, scales: Tensor, zero_words: Tensor) -> Weight:
        raise NotImplementedError


class AwqReader(QweightReader):
    """Reads the GEMM layout, in which a word holds one input's 4-bit numbers for eight outputs."""

    def make_weight(self, module: str, words: Tensor, scales: Tensor, zero_words: Tensor) -> Weight:
        inputs, row_words = words.shape
        tiling = Tiling.find(module, (row_words * WORD_OUTPUTS, inputs), scales.T, self.options.tiles)
        check_shape(f"{module}.qzeros", zero_words, [len(scales), row_words])
        by_nibble = quantized.unpack_words(zero_words, AWQ_BITS).view(-1, row_words, WORD_OUTPUTS)
        zero_points = quantized.to_signed(by_nibble[..., torch.tensor(OUTPUT_OF_NIBBLE).argsort()].flatten(1), AWQ_BITS)
        return quantized.integer_weight(repack_as_input_pairs(words), AWQ_BITS, tiling, scales.T, zero_points.T)


def repack_as_input_pairs(words: Tensor) -> Tensor:
    """Repacks AWQ's words as [outputs, inputs / 2] bytes, where a byte holds two inputs of one output."""
    even_inputs, odd_inputs = words[:-1:2], words[1::2]
    even_nibbles = (even_inputs & LOW_NIBBLES) | (odd_inputs & LOW_NIBBLES) << AWQ_BITS
    odd_nibbles = (even_inputs >> AWQ_BITS & LOW_NIBBLES) | (odd_inputs & ~LOW_NIBBLES)
    pairs = torch.empty(words.shape[1] * WORD_OUTPUTS, len(odd_inputs), dtype=torch.uint8)
    for first_nibble, paired in enumerate([even_nibbles, odd_nibbles]):
        paired_bytes = quantized.bytes_of(paired.T)
        for byte, output in enumerate(OUTPUT_OF_NIBBLE[first_nibble::2]):
            pairs[output::WORD_OUTPUTS] = paired_bytes[:, byte :: paired.itemsize]
    return pairs


class GptqReader(QweightReader):
    """Reads GPTQ's layout, in which a word holds one output's numbers for consecutive inputs."""

    def make_weight(self, module: str, words: Tensor, scales: Tensor, zero_words: Tensor) -> Weight:
        outputs = words.shape[1]
        bits = self.find_bits(f"{module}.qzeros", zero_words.shape[1], outputs)
        inputs = len(words) * WORD_BITS // bits
        tiling = Tiling.find(module, (outputs, inputs), scales.T, self.options.tiles)
        check_shape(f"{module}.qzeros", zero_words, [len(scales), words_for(outputs, bits)])
        zero_points = self._unpack_zero_points(module, zero_words, bits, outputs)
        order = self.read_order(f"{module}.g_idx", tiling)
        self._skip_zero_bias(f"{module}.bias")
        values = quantized.values_of_words(words, bits, inputs, order)
        return replace(quantized.integer_weight(values, bits, tiling, scales.T, zero_points.T), order=order)

    def _unpack_zero_points(self, module: str, words: Tensor, bits: int, outputs: int) -> Tensor:
        """Returns signed zero points. GPTQ's v1 checkpoint format stores each zero point minus one.

        Some symmetric checkpoints claim to be v1 but store the true zero points, as Qwen3.5's do. They are
        recognised because every stored zero point is the middle of the range, which unpacks to 0.
        """

        def unpack(stored: Tensor) -> Tensor:
            return quantized.to_signed(quantized.unpack_words(stored, bits), bits)[:, :outputs]

        zero_points = unpack(words)
        if self.options.zero_points_less_one and zero_points.any():
            # The quantizer subtracted the ones from packed words, with borrows, so add them back to packed words.
            zero_points = unpack(words + ONE_IN_EACH_NUMBER[bits])
        if self.options.symmetric and zero_points[:, 0].any():
            raise StartError(f"The zero points of {module} do not fit the config's sym and checkpoint_format.")
        return zero_points

    def _skip_zero_bias(self, stored_name: str) -> None:
        """Marks an all-zero bias as read, because AutoGPTQ stores a bias even for a matrix that should have none."""
        if self.has(stored_name) and self.read_stored(stored_name, FLOATS).any():
            self.unread.add(stored_name)  # The tensor is a real bias, which the layer must still use.
