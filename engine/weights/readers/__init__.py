"""A reader for each checkpoint format. `checkpoint_formats.py` chooses a checkpoint's reader by name."""

from typing import Protocol

from torch import Tensor

from chairlift.engine.model.towers import TOWERS
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.readers.awq_and_gptq import AwqReader, GptqReader
from chairlift.engine.weights.readers.compressed_tensors import CompressedTensorsReader
from chairlift.engine.weights.readers.float4 import ModelOptReader, Mxfp4Reader
from chairlift.engine.weights.readers.safetensors import SafetensorsReader
from chairlift.kernels.weight import Weight

SAFETENSORS_READERS: dict[str, type[SafetensorsReader]] = {
    "awq": AwqReader,
    "compressed-tensors": CompressedTensorsReader,
    "fp8": SafetensorsReader,
    "gptq": GptqReader,
    "modelopt": ModelOptReader,
    "mxfp4": Mxfp4Reader,
    "safetensors": SafetensorsReader,
}


class CheckpointReader(Protocol):
    """Reads whole tensors by Chairlift's names. The caller checks their shapes, shards them and converts them."""

    tensor_count: int  # How many stored tensors belong to the text model or the tower, scales included.
    unread: set[str]  # The stored names of the tensors that have not been read yet.

    def __contains__(self, name: str) -> bool: ...

    def stored_name(self, name: str) -> str:
        """What the checkpoint calls the tensor."""

    def loaded_bytes(self, max_bytes_per_float: float) -> int:
        """The size of all tensors in memory, once each unquantized weight takes at most this many bytes."""

    def has_act_order(self) -> bool:
        """Whether each quantized matrix has its own order of inputs, as with GPTQ's `desc_act`."""

    def tensor(self, name: str) -> Tensor: ...

    def matrix(self, name: str) -> Weight:
        """The matrix in its stored format, with its scales. Leading dimensions are flattened into rows."""


def open_reader(checkpoint: Checkpoint) -> CheckpointReader:
    if checkpoint.is_gguf:
        from chairlift.engine.weights.readers.gguf import GgufReader  # The `gguf` package is slow to import.

        return GgufReader(checkpoint)
    return SAFETENSORS_READERS[checkpoint.reader.name](checkpoint)


def open_tower_reader(checkpoint: Checkpoint) -> CheckpointReader:
    assert checkpoint.tower
    if checkpoint.is_gguf:
        from chairlift.engine.weights.readers.gguf.mmproj import MmprojReader

        return MmprojReader(checkpoint.tower, checkpoint.reader)
    return SAFETENSORS_READERS[checkpoint.reader.name](checkpoint, TOWERS[checkpoint.tower.family])
