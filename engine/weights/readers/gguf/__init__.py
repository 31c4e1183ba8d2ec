"""Reads the weights of a GGUF file, or of its split parts."""

import re
from dataclasses import replace

import msgspec
import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.family import TensorNaming
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.delta_net import DeltaNetSpec
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.gguf.architectures import ARCHITECTURES
from chairlift.engine.weights.gguf.tensors import StoredWeights
from chairlift.engine.weights.readers.gguf import converter
from chairlift.engine.weights.readers.gguf.blocks import as_weight
from chairlift.engine.weights.readers.gguf.stored_tensors import StoredTensors, map_bytes
from chairlift.kernels.weight import Weight

MIXER_TENSOR = re.compile(r"layers\.(?P<layer>\d+)\.(attention|delta_net)\.(?P<parameter>.*)")
EXPERT_INDEX = re.compile(r"\.experts\.(\d+)\.")
# Every layer asks for these whole tensors and takes its own slice, so they are read once and kept.
SHARED_BY_LAYERS = ("per_layer_embedding.table.weight", "per_layer_embedding.projection.weight")


class GgufReader(StoredTensors):
    """A `CheckpointReader`. Each tensor has its own memory map, so its pages are freed once it is loaded."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = msgspec.convert(checkpoint.reader.options, StoredWeights)
        self._config = checkpoint.config
        self._architecture = ARCHITECTURES[stored.architecture]
        naming = TensorNaming(tensor_names=self._architecture.names)
        super().__init__(converter.split_fused(stored.tensors, self._config), naming)
        self._expert_count = stored.expert_count
        self._cached: dict[str, Weight] = {}

    def tensor(self, name: str) -> Tensor:
        if expert := EXPERT_INDEX.search(name):
            return self._read_expert(name, int(expert[1])).dequantize().flatten()
        stored = self._take_record(name)
        tensor = self._reorder_rows(name, as_weight(map_bytes(stored), stored.type).dequantize().view(stored.shape))
        if name.endswith(".log_decay"):  # The file stores -exp(log_decay).
            return torch.log(-tensor.float())
        return tensor[:, None] if name.endswith(".conv.weight") else tensor

    def matrix(self, name: str) -> Weight:
        if expert := EXPERT_INDEX.search(name):
            return self._read_expert(name, int(expert[1]))
        if name in SHARED_BY_LAYERS:
            return self._read_cached(name)
        match self._mixer_and_parameter(name):
            case DeltaNetSpec() as spec, "out_proj.weight":
                return converter.regroup_columns(self._read(name), spec)
        return self._read(name)

    def _read_expert(self, name: str, index: int) -> Weight:
        stored_name = self.stored_name(name)
        stack = self._read_cached(name)
        count = self._tensors[stored_name].shape[0]
        if count != self._expert_count:
            raise StartError(f"The tensor {stored_name} has {count} experts, and should have {self._expert_count}.")
        if index == count - 1:  # Experts are read in order, so the stack is no longer needed.
            del self._cached[stored_name]
        rows = stack.shape[0] // count
        return stack.rows(index * rows, rows)

    def _read_cached(self, name: str) -> Weight:
        stored_name = self.stored_name(name)
        if stored_name not in self._cached:
            self._cached[stored_name] = self._read(name)
        return self._cached[stored_name]

    def _read(self, name: str) -> Weight:
        stored = self._take_record(name)
        weight = as_weight(self._reorder_rows(name, map_bytes(stored)), stored.type)
        return self._apply_global_scale(self.stored_name(name), weight) if stored.type.name == "NVFP4" else weight

    def _apply_global_scale(self, stored_name: str, weight: Weight) -> Weight:
        """An NVFP4 matrix may have a factor in a tensor of its own. A stack of experts has one for each expert."""
        module = stored_name.removesuffix(".weight")
        self.unread.discard(f"{module}.input_scale")  # Only other engines need a calibrated scale for activations.
        scale_name = f"{module}.scale"
        is_applied_by_layer = re.sub(r"\d+", "*", scale_name) in self._architecture.names.values()  # As in Gemma 4.
        if scale_name not in self._tensors or is_applied_by_layer:
            return weight
        stored = self._tensors[scale_name]
        if stored.shape != (self._tensors[stored_name].shape[:-2] or (1,)):
            raise StartError(f"The tensor {scale_name} has shape {list(stored.shape)}, which does not fit its matrix.")
        self.unread.discard(scale_name)
        factors = as_weight(map_bytes(stored), stored.type).dequantize().flatten()
        row_factors = factors.repeat_interleave(weight.shape[0] // len(factors))
        return replace(weight, super_scales=weight.coefficients["super_scales"] * row_factors[:, None])

    def _reorder_rows(self, name: str, rows: Tensor) -> Tensor:
        match self._mixer_and_parameter(name):
            case AttentionSpec() as spec, parameter if self._architecture.interleaved_rope:
                if parameter.startswith(("q_proj", "k_proj")):
                    return converter.deinterleave(rows, spec.head_size)
            case DeltaNetSpec() as spec, parameter:
                return converter.regroup_rows(rows, spec, parameter)
        return rows

    def _mixer_and_parameter(self, name: str) -> tuple[object, str] | None:
        """For a tensor of an attention or DeltaNet sublayer, that sublayer's spec and the rest of the tensor's name."""
        found = MIXER_TENSOR.fullmatch(name)
        return (self._config.layers[int(found["layer"])].mixer, found["parameter"]) if found else None
