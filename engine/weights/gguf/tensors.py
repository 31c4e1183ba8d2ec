"""The types of a GGUF file's tensors, and where each tensor lies."""

import math
from typing import NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace


class TensorType(NamedTuple):
    """Each row is stored as whole blocks. A block holds `block_inputs` weights in `block_bytes` bytes."""

    name: str
    block_inputs: int
    block_bytes: int


# The keys of `TYPES` and `UNSUPPORTED_TYPES` are the numbers that stand for the types in a file.
TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    8: TensorType("Q8_0", 32, 34),
    14: TensorType("Q6_K", 256, 210),
    13: TensorType("Q5_K", 256, 176),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    12: TensorType("Q4_K", 256, 144),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
    40: TensorType("NVFP4", 64, 36),
    11: TensorType("Q3_K", 256, 110),
    21: TensorType("IQ3_S", 256, 110),
    18: TensorType("IQ3_XXS", 256, 98),
    10: TensorType("Q2_K", 256, 84),
    22: TensorType("IQ2_S", 256, 82),
    17: TensorType("IQ2_XS", 256, 74),
    16: TensorType("IQ2_XXS", 256, 66),
    42: TensorType("Q2_0", 64, 18),
    35: TensorType("TQ2_0", 256, 66),
    29: TensorType("IQ1_M", 256, 56),
    34: TensorType("TQ1_0", 256, 54),
    19: TensorType("IQ1_S", 256, 50),
    41: TensorType("Q1_0", 128, 18),
}
UNSUPPORTED_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 43: "F8_E4M3"}
# Types of under 4 bits are unpacked at loading to a larger format, which takes at most this many bits for each weight.
MAX_WIDENED_BITS = 4.5


class StoredTensor(Struct, frozen=True):
    path: str
    offset: int  # In bytes, from the start of the file.
    type: TensorType
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.type.block_inputs * self.type.block_bytes

    @property
    def loaded_bytes(self) -> int:
        """An upper estimate of the tensor's size in memory."""
        return max(self.bytes, math.ceil(math.prod(self.shape) * MAX_WIDENED_BITS / 8))

    def part(self, start: int, count: int) -> Self:
        """The slice `[start : start + count]` of the first dimension."""
        skipped_rows = replace(self, shape=(start, *self.shape[1:]))
        return replace(self, offset=self.offset + skipped_rows.bytes, shape=(count, *self.shape[1:]))


class StoredWeights(Struct, frozen=True):
    """What `GgufReader` needs from the header. It is passed as the reader's options, so the header is parsed once."""

    architecture: str
    tensors: dict[str, StoredTensor]
    expert_count: int
    head_tensors: dict[str, StoredTensor] = {}  # The layers after the model's own, which hold its MTP head.
    tower: "StoredWeights | None" = None  # The same for the `mmproj` file. Its architecture is the projector type.
