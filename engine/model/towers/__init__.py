"""Describes a model's vision tower from its `config.json`. transformers defines the fields."""

import msgspec

from chairlift.engine.errors import StartError
from chairlift.engine.model.families.fields import Fields, explain_config_errors
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.model.towers import gemma4, idefics3, pixtral, qwen3_vl

# The keys are the values of `TowerSpec.family`.
TOWERS = {"idefics3": idefics3.FAMILY, "qwen3_vl": qwen3_vl.FAMILY, "gemma4": gemma4.FAMILY, "pixtral": pixtral.FAMILY}
# The tower that each `model_type` of config.json has.
TOWER_BY_MODEL_TYPE = {
    "idefics3": "idefics3",
    "smolvlm": "idefics3",
    "qwen3_vl": "qwen3_vl",
    "qwen3_vl_moe": "qwen3_vl",
    "qwen3_5": "qwen3_vl",
    "qwen3_5_moe": "qwen3_vl",
    "gemma4": "gemma4",
    "mistral3": "pixtral",
}


def read_tower(config_json: Fields) -> TowerSpec | None:
    """None if the model has no tower. Raises StartError if it has a tower that is not supported."""
    if config_json.get("vision_config") is None:
        return None
    name = TOWER_BY_MODEL_TYPE.get(str(config_json.get("model_type")))
    if name is None:
        raise StartError(f"The vision tower of {config_json.get('model_type')} is not supported.")
    with explain_config_errors():
        # msgspec checks types and bounds only when it converts plain values, hence the round trip.
        return msgspec.convert(msgspec.to_builtins(TOWERS[name].describe(config_json)), TowerSpec)
