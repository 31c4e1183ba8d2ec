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
class Target:
    """A checkpoint's module, whose outputs are one part of a projection."""

    module: str  # Our name for it.
    parts: Sequence[int]  # Of its rows, as a `WeightSource` takes them.
    select: Callable[[Tensor], Tensor] = lambda rows: rows  # What the layer did to the rows of its matrix.

    @property
    def width(self) -> int:
        return len(self.select(torch.arange(sum(self.parts))))


class AdapterSource(Protocol):
    def matrices(self, target: Target, inputs: int) -> tuple[Tensor, Tensor] | None:
        """A, and B with the adapter's scale, if it adapts this module. Under tensor parallelism, a rank's shards."""


class LoraSlots:
    """Recordings read the slots, so an adapter is swapped by writing over one."""

    def __init__(
        self,
        kernels: Kernels,
        count: int,
        max_rank: int,
        max_batch_tokens: int,
        open_adapter: Callable[[str], AdapterSource],
    ) -> None:
        self._kernels = kernels
        self._count = count
        self._max_rank = max_rank
        self._open_adapter = open_adapter
        self._projections: list[tuple[AdaptedLinear, Sequence[Target]]] = []
        self._held: dict[int, str] = {}  # The folder of each slot's adapter.
        self.token_tiles = LoraTiles(kernels.device, max_batch_tokens, count)
        self.sample_tiles = LoraTiles(kernels.device, max_batch_tokens, count)  # For after `keep_sampled_rows`.

    def size(self, config: ModelConfig) -> int:
        """In bytes. On a CPU a slot takes memory only once it is filled, so only one is sure to."""
        sublayers = [sublayer for layer in config.layers for sublayer in layer.sublayers]
        shapes = [shape for sublayer in sublayers for shape in sublayer.adaptable(config.hidden_size).values()]
        numbers = round_up(self._max_rank, PANEL) * sum(outputs + inputs for outputs, inputs in shapes)
        slots = 1 if self._kernels.device.where.type == "cpu" else self._count
        return slots * numbers * self._kernels.lora_dtype.itemsize

    def adapt(self, linear: Linear | SplitLinear, targets: Sequence[Target]) -> AdaptedLinear:
        widths = [target.width for target in targets]
        device, dtype = self._kernels.device, self._kernels.lora_dtype
        lora = Lora.empty(device, dtype, slots=self._count, rank=self._max_rank, inputs=linear.inputs, widths=widths)
        adapted = AdaptedLinear(linear, lora, self.token_tiles, self.sample_tiles, linear.inputs, linear.outputs)
        self._projections.append((adapted, targets))
        return adapted

    def hold(self, slot: int, folder: str) -> None:
        """Read the adapter into the slot, unless it is there. One thread may do this while steps use other slots."""
        if self._held.get(slot) == folder:
            return
        self._held.pop(slot, None)  # In case the reading fails halfway.
        adapter = self._open_adapter(folder)
        for projection, targets in self._projections:
            projection.lora.clear(slot)
            for part, target in enumerate(targets):
                if matrices := adapter.matrices(target, projection.inputs):
                    projection.lora.write(slot, part, *matrices)
        self._held[slot] = folder
