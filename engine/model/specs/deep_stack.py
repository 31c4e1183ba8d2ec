"""Qwen3-VL's DeepStack: a decoder layer ends by adding another output of the vision tower to each image token."""

from typing import ClassVar

from chairlift.engine.model.specs.sublayer import Cost, SublayerSpec


class DeepStackSpec(SublayerSpec, frozen=True, tag="deep_stack"):
    needs_all_reduce: ClassVar[bool] = False  # Every rank has the tower's whole output.

    def cost(self, hidden_size: int) -> Cost:
        return Cost()
