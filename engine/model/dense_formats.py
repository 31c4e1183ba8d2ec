"""The formats that `--dtype` and `--quantize` give to matrices that are not stored quantized.

`--quantize int4` spends a few more bits where an error costs most: on the projections into the residual stream, and
on the LM head. This gains more accuracy than searching for better scales would, and does not slow down loading.
"""

from typing import NamedTuple

import torch

from chairlift.kernels.weight_format import FLOAT32, INT4, INT5, INT6, INT8, WeightFormat

OUTPUT_PROJECTION_SHARE = 1 / 3  # down_proj's share of an MLP's weights. Attention's o_proj has a similar share.


class DenseFormats(NamedTuple):
    """The format for each kind of "dense" (unquantized) matrix. With None, a matrix keeps its stored format."""

    inputs: WeightFormat | None = None  # For every matrix of a sublayer (attention, an MLP) except its last projection.
    outputs: WeightFormat | None = None  # For a sublayer's last projection, such as o_proj or down_proj.
    vocabulary: WeightFormat | None = None  # For the embedding and the LM head.

    @classmethod
    def chosen_by(cls, dtype: torch.dtype | None, quantize: str | None) -> "DenseFormats":
        if quantize == "int4":
            return cls(inputs=INT4, outputs=INT5, vocabulary=INT6)
        if quantize:
            return cls(INT8, INT8, INT8)
        float_format = WeightFormat.of(dtype) if dtype else None
        return cls(float_format, float_format, float_format)

    @property
    def layer_bytes(self) -> float:
        """An upper bound on the average bytes per weight in a decoder layer."""
        input_bytes, output_bytes = max_bytes_per_weight(self.inputs), max_bytes_per_weight(self.outputs)
        return (1 - OUTPUT_PROJECTION_SHARE) * input_bytes + OUTPUT_PROJECTION_SHARE * output_bytes


def max_bytes_per_weight(weight_format: WeightFormat | None) -> float:
    return (weight_format or FLOAT32).bytes_per_weight
