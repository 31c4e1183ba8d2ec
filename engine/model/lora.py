"""LoRA: the projections that adapters add to, and the slots that hold the adapters of a step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.projections import AdaptedLinear, SplitLinear
from chairlift.kernels.interface import Kernels, Linear
from chairlift.kernels.lora import PANEL, Lora, LoraTiles
from chairlift.kernels.weight_format import round_up


@dataclass(frozen=True)
class LoraTarget:
    """A module that an adapter may target, such as q_proj. Its outputs are one part of a fused projection."""

    module: str  # Chairlift's name for the module.
    row_counts: Sequence[int]  # The outputs of each section, such as Q, K and V, that is sharded separately.
    # If the base matrix's rows were reordered or sliced at loading, this does the same to the rows of LoRA's B.
    select: Callable[[Tensor], Tensor] = lambda rows: rows


class AdapterSource(Protocol):
    def matrices(self, target: LoraTarget, inputs: int) -> tuple[Tensor, Tensor] | None:
        """This tensor-parallel rank's shards of A and of the scaled B, or None if the adapter skips the module."""


class LoraSlots:
    """Fixed memory for `count` adapters. CUDA graphs hold its addresses, so a new adapter overwrites a slot."""

    def __init__(
        self,
        kernels: Kernels,
        count: int,
        max_rank: int,
        max_batch_tokens: int,
        open_adapter: Callable[[str], AdapterSource],
    ) -> None:
        self._kernels = kernels
        self._slot_count = count
        self._max_rank = max_rank
        self._open_adapter = open_adapter
        self._projections: list[tuple[AdaptedLinear, Sequence[LoraTarget]]] = []
        self._folder_by_slot: dict[int, str] = {}
        self.token_tiles = LoraTiles(kernels.device, max_batch_tokens, count)  # A step's tokens, grouped by adapter.
        self.sample_tiles = LoraTiles(kernels.device, max_batch_tokens, count)  # Likewise, only the sampled positions.

    def needed_bytes(self, config: ModelConfig) -> int:
        """The memory of all slots. On a CPU only one is counted, because a slot takes no memory until it is written."""
        sublayers = [sublayer for layer in config.layers for sublayer in layer.sublayers]
        shapes = [shape for sublayer in sublayers for shape in sublayer.lora_shapes(config.hidden_size).values()]
        weights_per_slot = round_up(self._max_rank, PANEL) * sum(outputs + inputs for outputs, inputs in shapes)
        slots = 1 if self._kernels.device.where.type == "cpu" else self._slot_count
        return slots * weights_per_slot * self._kernels.lora_dtype.itemsize

    def adapt(self, linear: Linear | SplitLinear, targets: Sequence[LoraTarget]) -> AdaptedLinear:
        """Give a projection, whose outputs are those of `targets` side by side, room for an adapter in each slot."""
        widths = [len(target.select(torch.arange(sum(target.row_counts)))) for target in targets]
        device, dtype = self._kernels.device, self._kernels.lora_dtype
        lora = Lora.empty(
            device, dtype, slots=self._slot_count, rank=self._max_rank, inputs=linear.inputs, widths=widths
        )
        adapted = AdaptedLinear(linear, lora, self.token_tiles, self.sample_tiles, linear.inputs, linear.outputs)
        self._projections.append((adapted, targets))
        return adapted

    def hold(self, slot: int, folder: str) -> None:
        """Load the adapter into the slot, unless already loaded. This is safe while running steps use other slots."""
        if self._folder_by_slot.get(slot) == folder:
            return
        self._folder_by_slot.pop(slot, None)  # If loading fails halfway, the slot must count as empty.
        adapter = self._open_adapter(folder)
        for projection, targets in self._projections:
            projection.lora.clear(slot)
            for part, target in enumerate(targets):
                if matrices := adapter.matrices(target, projection.inputs):
                    projection.lora.write(slot, part, *matrices)
        self._folder_by_slot[slot] = folder
