"""Reads a PEFT adapter's matrices, and shards them like the model's own matrices."""

from pathlib import Path

from msgspec import structs
from torch import Tensor

from chairlift.engine.model.lora import LoraTarget
from chairlift.engine.weights.adapters import ADAPTER_WEIGHTS, adapted_modules
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.checkpoint_formats import ReaderConfig
from chairlift.engine.weights.readers.safetensors import SafetensorsReader
from chairlift.engine.weights.source import CheckpointWeights
from chairlift.engine.weights.tensor_parallel import Ranks, ShardedWeights


class AdapterWeights:
    """Under tensor parallelism, A or B is split as the base matrix is, so that LoRA needs no extra all-reduce."""

    def __init__(self, base: Checkpoint, ranks: Ranks | None, folder: str) -> None:
        self._modules = adapted_modules(Path(folder), base.config)
        unquantized = ReaderConfig("safetensors", {})
        adapter = structs.replace(base, folder=folder, weight_files=[ADAPTER_WEIGHTS], reader=unquantized)
        reader, on_progress = SafetensorsReader(adapter), lambda _: None  # An adapter's loading shows no progress.
        self._weights = ShardedWeights(reader, on_progress, ranks) if ranks else CheckpointWeights(reader, on_progress)

    def matrices(self, target: LoraTarget, inputs: int) -> tuple[Tensor, Tensor] | None:
        """This process's shards of A and of the scaled B, or None if the adapter leaves the module alone.

        `inputs` is the module's number of input features, and `module.rank` below is the LoRA rank.
        """
        module = self._modules.get(target.module)
        if module is None:
            return None
        a = self._weights.matrix(f"{module.stored_name}.lora_A.weight", module.rank, inputs)
        row_counts = target.row_counts  # A fused module has sections, such as Q, K and V, that are sharded separately.
        b = self._weights.matrix(f"{module.stored_name}.lora_B.weight", sum(row_counts), module.rank, row_counts)
        # `select` reorders or slices B's rows in the way that the base matrix's rows were at loading.
        return a.values, target.select(b.values).float() * module.scale
