"""Builds a decoder from a checkpoint's tensors, by their names in transformers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.decoder import Decoder, Layer
from chairlift.engine.model.rope import rope_table
from chairlift.engine.model.weights import Weights
from chairlift.kernels.interface import Heads, Kernels, Linear, Matrix, Norm, Rotation

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


def load_decoder(
    config: ModelConfig, positions: int, weights: Weights, kernels: Kernels, convert: Callable[[Tensor], Matrix]
) -> Decoder:
    """`convert` gives each matrix its format."""
    hidden, inner, where = config.hidden_size, config.intermediate_size, kernels.device.where

    def norm(name: str, width: int = hidden) -> Norm:
        return Norm(weights.take(f"{name}.weight", width).to(where, torch.float32, copy=True), config.rms_norm_eps)

    def linear(inputs: int, outputs: dict[str, int], bias: bool = False, gated: bool = False) -> Linear:
        matrices = [weights.take(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        biases = [weights.take(f"{name}.bias", count) for name, count in outputs.items() if bias]
        return kernels.pack(list(map(convert, matrices)), biases, gated)

    angles = functools.cache(lambda size: rope_table(config.rope, size, positions).to(where))

    def layer(index: int) -> Layer:
        spec, name = config.layers[index], f"model.layers.{index}"
        attention, mlp = f"{name}.self_attn", f"{name}.mlp"
        heads = Heads(spec.num_attention_heads, spec.num_key_value_heads, spec.head_dim, spec.window)
        queries, keys = heads.queries * heads.size, heads.kv * heads.size
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        head_norms = [norm(f"{attention}.{part}_norm", heads.size) for part in "qk" if spec.head_norms]
        return Layer(
            attention_norm=norm(f"{name}.input_layernorm"),
            qkv=linear(hidden, qkv, spec.qkv_bias),
            heads=heads,
            rotation=Rotation(angles(heads.size), *head_norms),
            output=linear(queries, {f"{attention}.o_proj": hidden}, spec.output_bias),
            mlp_norm=norm(f"{name}.post_attention_layernorm"),
            gate_up=linear(hidden, {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, spec.mlp_bias, gated=True),
            down=linear(inner, {f"{mlp}.down_proj": hidden}, spec.mlp_bias),
        )

    tables = [linear(hidden, {name: config.vocab_size}) for name in vocabulary_tables(config, weights)]
    layers = [layer(index) for index in range(len(config.layers))]
    decoder = Decoder(kernels, tables[0], layers, norm("model.norm"), tables[-1])
    weights.check_all_used()
    return decoder


def vocabulary_tables(config: ModelConfig, weights: Weights) -> list[str]:
    """The embedding and the head, or one name if they are tied. Like transformers, untie two that differ."""
    if not config.tie_word_embeddings:
        return [EMBEDDING, HEAD]
    stored = [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in weights] or [EMBEDDING]
    tensors = [weights.take(f"{name}.weight", config.vocab_size, config.hidden_size) for name in stored]
    return stored[:1] if len(stored) == 1 or torch.equal(*tensors) else stored
