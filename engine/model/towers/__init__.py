"""Describes a model's vision tower from its `config.json`. transformers defines the fields."""

import msgspec

from chairlift.engine.model.families.fields import Fields, explain_config_errors
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.model.towers import idefics3

# The keys are the values of `TowerSpec.family`.
TOWERS = {"idefics3": idefics3.FAMILY}
# The tower that each `model_type` of config.json has.
TOWER_BY_MODEL_TYPE = {"idefics3": "idefics3", "smolvlm": "idefics3"}


def read_tower(config_json: Fields) -> TowerSpec | None:
    """None if the model has no tower. Raises StartError if it has a tower that is not supported."""
    name = TOWER_BY_MODEL_TYPE.get(str(config_json.get("model_type")))
    if name is None or config_json.get("vision_config") is None:
        return None
    with explain_config_errors():
        # A struct's types and bounds are checked when it is converted from plain values, not when it is constructed.
        return msgspec.convert(msgspec.to_builtins(TOWERS[name].describe(config_json)), TowerSpec)
