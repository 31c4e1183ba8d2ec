"""Describes a family of vision towers: how to read its part of config.json, and what its tensors are named."""

from collections.abc import Callable
from dataclasses import dataclass

from chairlift.engine.model.families.family import PartNaming
from chairlift.engine.model.families.fields import Fields, require, rope_parameters
from chairlift.engine.model.specs.tower import TowerSpec


@dataclass(frozen=True, kw_only=True)
class TowerFamily(PartNaming):
    """`tensor_names` maps the names that `model/tower.py` asks for to stored names without a leading "model."."""

    describe: Callable[[Fields], TowerSpec]  # Takes the whole of config.json.


def read_rope_theta(fields: Fields, default: float) -> float:
    """The base of a tower's 2D RoPE. Older configs call that type of RoPE "default"."""
    rope = rope_parameters(fields)
    require("vision tower's RoPE type", rope.get("rope_type", rope.get("type")), (None, "default", "axial"))
    theta: float = rope.get("rope_theta") or fields.get("rope_theta") or default
    return theta
