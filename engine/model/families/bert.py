"""The encoders: BERT, as in MiniLM, BGE and E5, and XLM-RoBERTa, which has other position ids and tensor names."""

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families.family import Family
from chairlift.engine.model.families.fields import Fields, require
from chairlift.engine.model.specs.encoder import EncoderAttentionSpec, EncoderMlpSpec, EncoderSpec

DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}
WIDTH_MULTIPLE = 16  # The CPU's LayerNorm kernel works in whole SIMD vectors of this length.
TENSOR_NAMES = {
    "embedding": "embeddings.word_embeddings",
    "position_embedding": "embeddings.position_embeddings",
    "type_embedding": "embeddings.token_type_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
    "layers.*.attention.q_proj": "encoder.layer.*.attention.self.query",
    "layers.*.attention.k_proj": "encoder.layer.*.attention.self.key",
    "layers.*.attention.v_proj": "encoder.layer.*.attention.self.value",
    "layers.*.attention.o_proj": "encoder.layer.*.attention.output.dense",
    "layers.*.attention_norm": "encoder.layer.*.attention.output.LayerNorm",
    "layers.*.mlp.up_proj": "encoder.layer.*.intermediate.dense",
    "layers.*.mlp.down_proj": "encoder.layer.*.output.dense",
    "layers.*.mlp_norm": "encoder.layer.*.output.LayerNorm",
    "pooler": "pooler.dense",
}


def prefixed_names(prefix: str) -> dict[str, str]:
    return {name: prefix + stored for name, stored in TENSOR_NAMES.items()}


def describe_bert(fields: Fields, first_position: int = 0) -> Fields:
    require("hidden_act", fields.get("hidden_act", "gelu"), ("gelu",))
    require("position_embedding_type", fields.get("position_embedding_type", "absolute"), ("absolute",))
    require("is_decoder", fields.get("is_decoder", False), (False,))
    if fields["hidden_size"] % WIDTH_MULTIPLE or fields["hidden_size"] % fields["num_attention_heads"]:
        raise ValueError(f"hidden_size must be a multiple of {WIDTH_MULTIPLE}, and of num_attention_heads")
    encoder = EncoderSpec(
        token_types=fields["type_vocab_size"], first_position=first_position, layer_norm_eps=fields["layer_norm_eps"]
    )
    return {"encoder": encoder, "context": fields["max_position_embeddings"] - first_position}


def describe_xlm_roberta(fields: Fields) -> Fields:
    return describe_bert(fields, first_position=fields.get("pad_token_id", 1) + 1)


def describe_layer(fields: Fields, index: int) -> Layer:
    heads = fields["num_attention_heads"]
    attention = EncoderAttentionSpec(heads=heads, head_size=fields["hidden_size"] // heads)
    return Layer(attention, EncoderMlpSpec(fields["intermediate_size"]))


FAMILY = Family(
    defaults=DEFAULTS,
    describe_model=describe_bert,
    describe_layer=describe_layer,
    tensor_names=prefixed_names("bert.") | {"head.dense": "bert.pooler.dense", "head.score": "classifier"},
    prefix="bert.",
)
XLM_ROBERTA_FAMILY = Family(
    defaults=DEFAULTS,
    describe_model=describe_xlm_roberta,
    describe_layer=describe_layer,
    tensor_names=prefixed_names("roberta.") | {"head.dense": "classifier.dense", "head.score": "classifier.out_proj"},
    prefix="roberta.",
)
