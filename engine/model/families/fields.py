"""Reads the fields of `config.json` that mean the same in many families."""

import contextlib
from collections.abc import Container, Iterator
from typing import Any

import msgspec

from chairlift.engine.errors import StartError
from chairlift.engine.model.specs.attention import AttentionSpec, Rope
from chairlift.engine.model.specs.mlp import MlpSpec
from chairlift.engine.model.specs.moe import MoESpec

Fields = dict[str, Any]
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@contextlib.contextmanager
def explain_config_errors() -> Iterator[None]:
    """Turn the exception from a missing or mistyped field into a StartError, so callers need not check each field."""
    try:
        yield
    except KeyError as error:
        raise StartError(f"config.json lacks {error}.") from None
    except (TypeError, ValueError, AttributeError, IndexError, ArithmeticError, msgspec.ValidationError) as error:
        raise StartError(f"config.json is not valid: {error}") from None


def require(name: str, value: Any, supported: Container[Any]) -> None:
    """Refuse the model unless its `value` for the setting `name` is one of `supported`."""
    if value not in supported:
        raise StartError(f"This model's {name}, {value}, is not supported.")


def read_activation(fields: Fields) -> Fields:
    require("hidden_act", fields.get("hidden_act", "silu"), ("silu", "swish"))
    return {"activation": "silu"}


def read_attention(fields: Fields, partial_rope: bool = False) -> AttentionSpec:
    """`partial_rope` says whether the family honours `partial_rotary_factor`. In transformers, most ignore it."""
    require("dual_chunk_attention_config", fields.get("dual_chunk_attention_config"), (None,))
    require("per_layer_config", fields.get("per_layer_config") or None, (None,))
    heads = fields["num_attention_heads"]
    rope = read_rope(fields)
    if not partial_rope and rope.rope_type != "proportional":
        require("partial_rotary_factor", rope.partial_rotary_factor, (1,))
    kv_heads = fields.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
    bias = fields.get("attention_bias", False)
    return AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_size=fields.get("head_dim") or fields["hidden_size"] // heads,
        rope=rope,
        qkv_bias=bias,
        output_bias=bias,
    )


def rope_parameters(fields: Fields) -> Fields:
    """Older configs have `rope_scaling` beside `rope_theta`. Newer configs have everything in `rope_parameters`."""
    return fields.get("rope_scaling") or fields.get("rope_parameters") or {}


def read_rope(fields: Fields) -> Rope:
    context = fields["max_position_embeddings"]
    rope = {"rope_theta": 1e4, "original_max_position_embeddings": context}
    rope |= {name: fields[name] for name in ("rope_theta", "partial_rotary_factor") if fields.get(name)}
    rope |= {name: value for name, value in rope_parameters(fields).items() if value is not None}
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("this family cannot have rope_parameters for each type of layer")
    if fields.get("original_max_position_embeddings"):  # In transformers, this top-level field wins.
        rope["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    rope.setdefault("rope_type", rope.get("type", "default"))
    require("RoPE type", rope["rope_type"], ROPE_TYPES)
    if rope["rope_type"] == "yarn":
        rope.setdefault("factor", context / rope["original_max_position_embeddings"])
    return msgspec.convert(rope, Rope)


def read_mlp(fields: Fields, bias: bool = False) -> MlpSpec:
    return MlpSpec(intermediate_size=fields["intermediate_size"], bias=bias)


def read_moe(fields: Fields, renormalise: bool, shared_intermediate_size: int = 0) -> MoESpec:
    experts = fields.get("num_local_experts") or fields["num_experts"]
    top_k = fields["num_experts_per_tok"]
    if top_k > experts:
        raise ValueError("each token is routed to more experts than the model has")
    return MoESpec(
        experts=experts,
        top_k=top_k,
        intermediate_size=fields["moe_intermediate_size"],
        renormalise=renormalise,
        shared_intermediate_size=shared_intermediate_size,
    )
