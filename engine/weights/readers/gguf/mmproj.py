"""Reads a vision tower's weights from an `mmproj` file, shaped as in the tower's Hugging Face checkpoint."""

import msgspec
import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.family import TensorNaming
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.weights.checkpoint_formats import ReaderConfig
from chairlift.engine.weights.gguf.mmproj import PROJECTORS
from chairlift.engine.weights.gguf.tensors import StoredWeights
from chairlift.engine.weights.readers.gguf import converter
from chairlift.engine.weights.readers.gguf.blocks import as_weight
from chairlift.engine.weights.readers.gguf.stored_tensors import StoredTensors, map_bytes
from chairlift.kernels.weight import Weight

PATCH_EMBEDDING = "patch_embedding.weight"


class MmprojReader(StoredTensors):
    """A `CheckpointReader`. It undoes what llama.cpp's converter did to each family's tensors."""

    def __init__(self, spec: TowerSpec, config: ReaderConfig) -> None:
        stored = msgspec.convert(config.options, StoredWeights).tower
        assert stored
        super().__init__(stored.tensors, TensorNaming(tensor_names=PROJECTORS[stored.architecture].names))
        self._spec = spec

    def tensor(self, name: str) -> Tensor:
        tensor = self._read_floats(name)
        # A patch of Qwen's spans two video frames (`temporal_patch_size`), and GGUF has a tensor for each frame.
        if name == PATCH_EMBEDDING and self._spec.patch_frames:
            second_frame = self._read_floats("patch_embedding.second_frame")
            if tensor.dim() != 4 or tensor.shape != second_frame.shape:
                raise StartError(f"The two frames of {self.stored_name(name)} are not convolutions of one shape.")
            return torch.stack([tensor, second_frame], dim=2)
        # Gemma 4 clamps its linear layers' inputs and outputs. GGUF stores each scalar limit with the shape [1].
        is_clipping_limit = name.endswith(("_min", "_max"))
        return tensor.squeeze() if is_clipping_limit else tensor

    def matrix(self, name: str) -> Weight:
        if name == PATCH_EMBEDDING:  # Gemma's linear layer, with inputs in (y, x, colour) order, is stored as a conv.
            return Weight.dense(self._read_floats(name).movedim(1, -1).flatten(1))
        stored = self._take_record(name)
        rows = map_bytes(stored)
        if self._spec.family == "pixtral" and name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = converter.deinterleave(rows, self._spec.head_size)
        return as_weight(rows, stored.type)

    def _read_floats(self, name: str) -> Tensor:
        stored = self._take_record(name)
        return as_weight(map_bytes(stored), stored.type).dequantize().view(stored.shape)
