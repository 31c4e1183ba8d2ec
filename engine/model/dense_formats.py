"""The formats that `--dtype` and `--quantize` give to matrices that are not stored quantized.

`--quantize int4` spends a few more bits where an error costs most: on the projections into the residual stream, and
on the LM head. This gains more accuracy than searching for better scales would, and does not slow the start.
"""

from typing import NamedTuple

import torch

from chairlift.kernels.weight_format import FLOAT32, INT4, INT5, INT6, INT8, WeightFormat

OUTPUT_SHARE = 1 / 3  # The last projection's share of an MLP's weights. Its share in attention is similar.


class DenseFormats(NamedTuple):
    """None keeps the stored format."""

    inputs: WeightFormat | None = None  # For every matrix of a sublayer but its last projection.
    outputs: WeightFormat | None = None  # For a sublayer's last projection.
    vocabulary: WeightFormat | None = None  # For the embedding and the LM head.

    @classmethod
    def chosen_by(cls, dtype: torch.dtype | None, quantize: str | None) -> "DenseFormats":
        if quantize == "int4":
            return cls(inputs=INT4, outputs=INT5, vocabulary=INT6)
        if quantize:
            return cls(INT8, INT8, INT8)
        stored = WeightFormat.of(dtype) if dtype else None
        return cls(stored, stored, stored)

    @property
    def layer_bytes(self) -> float:
        """An upper bound on the average bytes per weight in a decoder layer."""
        return (1 - OUTPUT_SHARE) * max_bytes(self.inputs) + OUTPUT_SHARE * max_bytes(self.outputs)

    @property
    def vocabulary_bytes(self) -> float:
        return max_bytes(self.vocabulary)


def max_bytes(stored: WeightFormat | None) -> float:
    return (stored or FLOAT32).bytes_per_weight
