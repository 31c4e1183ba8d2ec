"""The format of a model's weights in an engine's memory, for computing its roofline (the hardware's top speed)."""

import math
from collections import Counter
from typing import NamedTuple

import msgspec

from chairlift.engine.errors import ChairliftError
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.gguf.tensors import StoredWeights

GGUF_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class KeptWeights(NamedTuple):
    format: str  # The format of most weights: a dtype, a value of `--quantize`, or a GGUF block type.
    mean_bytes: float | None = None  # The mean bytes per weight, for a GGUF file that mixes types.


def kept_weights(checkpoint: Checkpoint, dtype: str, quantize: str | None) -> KeptWeights:
    """`dtype` and `quantize` are the engine's flags. Neither affects a checkpoint that is already quantized."""
    stored_dtype = checkpoint.config.dtype or "float32"
    if checkpoint.is_gguf:
        stored = gguf_weights(msgspec.convert(checkpoint.reader.options, StoredWeights))
        if stored.format not in GGUF_DTYPES:
            return stored
        stored_dtype = GGUF_DTYPES[stored.format]
    elif checkpoint.reader.options:  # A safetensors reader has options only if the checkpoint is quantized.
        raise ChairliftError("--share cannot compute the hardware's top speed for a quantized safetensors checkpoint.")
    keeps_stored = dtype in ("auto", "float32")  # float32 widens the arithmetic, but not the weights in memory.
    return KeptWeights(quantize or (stored_dtype if keeps_stored else dtype))


def gguf_weights(stored: StoredWeights) -> KeptWeights:
    """A GGUF file mixes types, so this averages over the matrices that a step multiplies by."""
    tensors = stored.tensors
    matrices = [tensor for name, tensor in tensors.items() if name.startswith("blk.") and len(tensor.shape) > 1]
    matrices.append(tensors.get("output.weight") or tensors["token_embd.weight"])
    weights_by_type = Counter[str]()
    for matrix in matrices:
        weights_by_type[matrix.type.name] += math.prod(matrix.shape)
    ((commonest, _),) = weights_by_type.most_common(1)
    return KeptWeights(commonest, sum(matrix.bytes for matrix in matrices) / weights_by_type.total())
