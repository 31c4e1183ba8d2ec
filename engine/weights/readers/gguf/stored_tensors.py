"""What the readers of a model's GGUF file and of its vision tower's `mmproj` file have in common."""

import math

import numpy
import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.family import TensorNaming
from chairlift.engine.weights.gguf.tensors import StoredTensor
from chairlift.engine.weights.readers.gguf.blocks import FLOAT_TYPES, FORMATS


class StoredTensors:
    """Finds a file's tensors by our names, and remembers which of them have been read."""

    def __init__(self, tensors: dict[str, StoredTensor], naming: TensorNaming) -> None:
        self._tensors = tensors
        self._naming = naming
        self.tensor_count = len(tensors)
        self.unread = set(tensors)

    def __contains__(self, name: str) -> bool:
        return self.stored_name(name) in self._tensors

    def stored_name(self, name: str) -> str:
        return self._naming.stored_name(name)

    def loaded_bytes(self, max_bytes_per_float: float) -> int:
        total = 0.0
        for tensor in self._tensors.values():
            if tensor.type.name in FLOAT_TYPES:
                total += math.prod(tensor.shape) * min(tensor.type.block_bytes, max_bytes_per_float)
            else:
                total += math.prod(tensor.shape) * FORMATS[tensor.type.name].bytes_per_weight
        return math.ceil(total)

    def has_act_order(self) -> bool:
        return False

    def _take_record(self, name: str) -> StoredTensor:
        stored_name = self.stored_name(name)
        if stored_name not in self._tensors:
            raise StartError(f"The checkpoint lacks the tensor {stored_name}.")
        self.unread.discard(stored_name)
        return self._tensors[stored_name]


def map_bytes(tensor: StoredTensor) -> Tensor:
    """Maps the tensor as [rows, bytes]. The mapping is copy-on-write, because torch needs writable memory."""
    try:
        data = numpy.memmap(tensor.path, numpy.uint8, mode="c", offset=tensor.offset, shape=tensor.bytes)
    except (OSError, ValueError) as error:
        raise StartError(f"Cannot read {tensor.path}: {error}") from None
    return torch.from_numpy(data).view(math.prod(tensor.shape[:-1]), -1)
