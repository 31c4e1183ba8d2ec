"""Reads GPTQ checkpoints. A matrix's tensors all have the outputs as their last dimension."""

from dataclasses import replace

from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.weights.readers import quantized, qweight
from chairlift.engine.weights.readers.quantized import WORD_BITS, Tiling, check_shape, words_for
from chairlift.engine.weights.readers.safetensors import FLOATS
from chairlift.kernels.weight import Weight

ONE_IN_EACH_NUMBER = {4: 0x1111_1111, 8: 0x0101_0101}


class Reader(qweight.Reader):
    def make_weight(self, module: str, words: Tensor, scales: Tensor, zero_words: Tensor) -> Weight:
        outputs = words.shape[1]
        bits = self.find_bits(f"{module}.qzeros", zero_words.shape[1], outputs)
        inputs = len(words) * WORD_BITS // bits
        tiling = Tiling.find(module, (outputs, inputs), scales.T, self.options.tiles)
        check_shape(f"{module}.qzeros", zero_words, [len(scales), words_for(outputs, bits)])
        zero_points = self._unpack_zero_points(module, zero_words, bits, outputs)
        order = self.read_order(f"{module}.g_idx", tiling)
        self._pass_over_bias_of_zeros(f"{module}.bias")
        values = quantized.values_of_words(words, bits, inputs, order)
        return replace(quantized.integer_weight(values, bits, tiling, scales.T, zero_points.T), order=order)

    def _unpack_zero_points(self, module: str, words: Tensor, bits: int, outputs: int) -> Tensor:
        """GPTQ's first layout stores each zero point less one.

        Some symmetric checkpoints claim that layout and store the true zero points, as Qwen3.5's do. They are
        recognised because every stored zero point is the middle of the range.
        """

        def unpack(stored: Tensor) -> Tensor:
            return quantized.to_signed(quantized.unpack_words(stored, bits), bits)[:, :outputs]

        zero_points = unpack(words)
        if self.options.zero_points_less_one and zero_points.any():
            # The ones were subtracted from whole words, so a zero point of zero borrowed from the next.
            zero_points = unpack(words + ONE_IN_EACH_NUMBER[bits])
        if self.options.symmetric and zero_points[:, 0].any():
            raise StartError(f"The zero points of {module} do not fit the config's sym and checkpoint_format.")
        return zero_points

    def _pass_over_bias_of_zeros(self, stored_name: str) -> None:
        """AutoGPTQ gives every matrix a bias, whether the architecture has one or not."""
        if self.has(stored_name) and self.read_stored(stored_name, FLOATS).any():
            self.unread.add(stored_name)
