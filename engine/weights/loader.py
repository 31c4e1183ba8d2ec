"""Builds a decoder from a checkpoint's tensors, by their names in transformers."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.messages import CacheGroup
from chairlift.engine.model.config import AttentionSpec, DeltaNetSpec, ExpertsSpec, MlpSpec, ModelConfig
from chairlift.engine.model.context import Attention, DeltaNet, LayerInput, Mlp, MoE, SharedExpert
from chairlift.engine.model.decoder import Decoder, Stage
from chairlift.engine.model.lm_head import LmHead
from chairlift.engine.model.model import LayerCache, Model
from chairlift.engine.model.rope import rope_table, rotated_pairs
from chairlift.engine.model.tensor_parallel import split_config
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.experts import Expert, stack_experts
from chairlift.engine.weights.readers.safetensors import Weights
from chairlift.engine.weights.tensor_parallel import Ranks, ShardedWeights, sum_ranks
from chairlift.kernels.formats import FLOAT32, INT8, Weight, WeightFormat, common_format
from chairlift.kernels.interface import (
    GELU,
    SILU,
    DeltaRule,
    Experts,
    Heads,
    Kernels,
    Linear,
    Norm,
    Rotation,
)

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    dtype: torch.dtype | None,
    quantize: str | None,
    ranks: Ranks | None,
    report: Callable[[str], None],
) -> Model:
    """Without a `dtype` or `quantize`, the weights keep their stored formats. `report` is told the progress."""
    dense_format = INT8 if quantize else WeightFormat.of(dtype) if dtype else None
    weights = ShardedWeights(checkpoint, ranks) if ranks else Weights(checkpoint)
    weights.on_read = lambda share: report(f"Loading weights: {share:.0%}")
    check_memory("The weights need", weights.size((dense_format or FLOAT32).bits // 8), kernels)
    config = split_config(checkpoint.config, ranks.size if ranks else 1)
    model = Loader(config, checkpoint.max_model_len, weights, kernels, dense_format).load(not (ranks and ranks.rank))
    if not ranks:
        return model
    return replace(model, decoder=replace(model.decoder, sum_ranks=functools.partial(sum_ranks, kernels, ranks)))


def check_memory(subject: str, size: int, kernels: Kernels) -> None:
    if size > (free := kernels.device.free_bytes()):
        raise StartError(f"Too little memory. {subject} {size / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free.")


class Loader:
    """The large matrices are converted to `dense_format` if it is given, unless they come quantized."""

    def __init__(
        self,
        config: ModelConfig,
        positions: int,
        weights: Weights,
        kernels: Kernels,
        dense_format: WeightFormat | None,
    ) -> None:
        self._config = config
        self._weights = weights
        self._kernels = kernels
        self._dense_format = dense_format
        self._hidden, self._activation = config.hidden_size, GELU if config.gelu else SILU
        self._angles = functools.cache(lambda rope, size: rope_table(rope, size, positions).to(kernels.device.where))
        self._groups = [CacheGroup("full")]
        self._caches: dict[int, tuple[int, Heads | DeltaRule]] = {}  # By layer.

    def load(self, with_head: bool = True) -> Model:
        config, stages, carry = self._config, [], self._config.embedding_scale
        embedding, *own_head = self._vocabulary_tables(with_head)
        for index, layer in enumerate(config.layers):
            name = f"model.layers.{index}"
            before = replace(self._norm(f"{name}.input_layernorm"), carry=carry)
            between = self._norm(f"{name}.post_attention_layernorm")
            if isinstance(layer.mixer, AttentionSpec):
                mixer: Attention | DeltaNet = self._attention(f"{name}.self_attn", index, layer.mixer, before)
            else:
                mixer = self._delta_net(f"{name}.linear_attn", index, layer.mixer, before)
            if config.sandwiched:
                around = [self._norm(f"{name}.{when}_feedforward_layernorm") for when in ("pre", "post")]
                stages += [
                    Stage(mixer, between),
                    Stage(self._feed_forward(name, layer.feed_forward, around[0]), around[1]),
                ]
                carry = float(self._weights.vector(f"{name}.layer_scalar", 1))
            else:
                stages += [Stage(mixer, None), Stage(self._feed_forward(name, layer.feed_forward, between), None)]
            if config.layer_input_size:
                stages.append(self._layer_input(name, index, embedding))
        final_norm, head = replace(self._norm("model.norm"), carry=carry), [embedding, *own_head][-1]
        self._weights.check_all_used()
        return Model(
            kernels=self._kernels,
            decoder=Decoder(self._kernels, embedding, stages, final_norm),
            head=LmHead(self._kernels, head, config.logit_cap) if with_head else None,
            groups=self._groups,
            caches=[LayerCache(*cache) for cache in self._caches.values()],
        )

    def _vocabulary_tables(self, with_head: bool) -> list[Linear]:
        """The embedding, and the head unless it is tied. Like transformers, untie two that differ."""
        tied = self._config.tie_word_embeddings
        names = [name for name in (EMBEDDING, HEAD) if not tied or name in self._weights] or [EMBEDDING]
        tables = [self._weights.matrix(name, self._config.vocab_size, self._hidden) for name in names]
        same = tied and (len(tables) == 1 or torch.equal(tables[0].dequantize(), tables[1].dequantize()))
        return [self._pack([table]) for table in (tables[:1] if same or not with_head else tables)]

    def _attention(self, name: str, layer: int, spec: AttentionSpec, norm: Norm) -> Attention:
        size, own_cache = spec.head_size, spec.cache_of is None
        heads = Heads(spec.heads, spec.kv_heads, size, spec.window, spec.scale)
        order = rotation_order(spec)

        def load(part: str, count: int, pick: Callable[[Tensor], Tensor]) -> tuple[Weight, list[Tensor]]:
            """`pick` takes rows as [heads, rows of a head, ...]."""

            def arranged(rows: Tensor) -> Tensor:
                return pick(rows.view(count, -1, *rows.shape[1:])).flatten(0, 1)

            rows = count * size * (2 if part == "q" and spec.output_gate else 1)
            bias = [arranged(self._weights.vector(f"{name}.{part}_proj.bias", rows))] if spec.qkv_bias else []
            return self._weights.matrix(f"{name}.{part}_proj.weight", rows, self._hidden).map_rows(arranged), bias

        def head_norm(part: str) -> Norm | None:
            loaded = self._norm(f"{name}.{part}_norm", size) if spec.head_norms else None
            return loaded and replace(loaded, weight=loaded.weight[order])

        parts = [load("q", spec.heads, lambda rows: rows[:, order])]
        if own_cache:
            parts.append(load("k", spec.kv_heads, lambda rows: rows[:, order]))
            parts.append(load("k" if spec.value_is_key else "v", spec.kv_heads, lambda rows: rows))
            self._caches[layer] = (
                self._group(CacheGroup("window", spec.window) if spec.window else self._groups[0]),
                heads,
            )
        else:
            for part in "kv":
                self._weights.skip(f"{name}.{part}_")
        if spec.output_gate:
            parts.append(load("q", spec.heads, lambda rows: rows[:, size:]))
        value_norm = Norm(self._on_device(torch.ones(size)), norm.epsilon) if spec.value_norm else None
        rotation = Rotation(
            self._angles(spec.rope, size), head_norm("q"), head_norm("k") if own_cache else None, value_norm, own_cache
        )
        qkv = self._pack([matrix for matrix, _ in parts], [bias for _, biases in parts for bias in biases])
        output = self._linear(spec.heads * size, {f"{name}.o_proj": self._hidden}, spec.output_bias)
        return Attention(
            norm,
            qkv,
            heads,
            rotation,
            spec.output_gate,
            output,
            *self._cache_of(layer if spec.cache_of is None else spec.cache_of),
        )

    def _delta_net(self, name: str, layer: int, spec: DeltaNetSpec, norm: Norm) -> DeltaNet:
        weights, hidden, heads = self._weights, self._hidden, spec.value_heads
        parts = [spec.key_heads * spec.key_size] * 2 + [heads * spec.value_size]
        qkv = weights.matrix(f"{name}.in_proj_qkv.weight", sum(parts), hidden, parts)
        taps = weights.vector(f"{name}.conv1d.weight", sum(parts), 1, spec.taps, parts=parts)[:, 0].T
        rule = DeltaRule(
            spec.key_heads, heads, spec.key_size, spec.value_size,
            self._kernels.matrix(spec.taps, sum(parts), torch.float32).copy_(taps),
            self._on_device(-weights.vector(f"{name}.A_log", heads).float().exp()),
            self._on_device(weights.vector(f"{name}.dt_bias", heads)),
        )  # fmt: skip
        self._caches[layer] = self._group(CacheGroup("state")), rule
        return DeltaNet(
            norm,
            self._pack([qkv, weights.matrix(f"{name}.in_proj_z.weight", parts[2], hidden)]),
            self._kernels.pack([weights.matrix(f"{name}.in_proj_{part}.weight", heads, hidden) for part in "ba"], []),
            rule,
            Norm(self._on_device(weights.vector(f"{name}.norm.weight", spec.value_size)), norm.epsilon),
            self._linear(parts[2], {f"{name}.out_proj": hidden}),
            *self._cache_of(layer),
        )

    def _feed_forward(self, layer: str, spec: MlpSpec | ExpertsSpec, norm: Norm) -> Mlp | MoE:
        name, hidden = f"{layer}.mlp", self._hidden
        if isinstance(spec, MlpSpec):
            outputs = {f"{name}.gate_proj": spec.inner, f"{name}.up_proj": spec.inner}
            gate_up = self._linear(hidden, outputs, spec.bias, self._activation)
            return Mlp(norm, gate_up, self._linear(spec.inner, {f"{name}.down_proj": hidden}, spec.bias))
        stacked = stack_experts(self._weights, name, spec, hidden)
        experts = Experts(*self._pack_expert(stacked.experts), spec.count, spec.chosen, stacked.shared, spec.normalised)
        shared = None
        if stacked.apart:
            expert, score = stacked.apart
            gate_up, down = self._pack_expert(expert)
            scores = score.map_rows(lambda row: row.expand(spec.shared_inner, -1))
            shared = SharedExpert(gate_up, self._kernels.pack([scores], []), down)
        return MoE(norm, self._kernels.pack(stacked.router, []), experts, shared)

    def _pack_expert(self, expert: Expert) -> tuple[Linear, Linear]:
        return self._pack([expert.gate, expert.up], gated=self._activation), self._pack([expert.down])

    def _layer_input(self, name: str, index: int, embedding: Linear) -> Stage:
        """The table's entries are to be scaled by the root of their size, and the sum by the root of a half.

        A norm follows, so those factors are moved into the norms on either side, and no kernel applies them.
        """
        config, size = self._config, self._config.layer_input_size
        all_layers = size * len(config.layers)
        table = self._weights.matrix("model.embed_tokens_per_layer.weight", config.vocab_size, all_layers)
        projection = self._weights.matrix("model.per_layer_model_projection.weight", all_layers, self._hidden)
        before, after = (
            self._norm("model.per_layer_projection_norm", size),
            self._norm(f"{name}.post_per_layer_input_norm"),
        )
        block = LayerInput(
            Norm.identity(self._on_device(torch.ones(self._hidden))),
            self._linear(self._hidden, {f"{name}.per_layer_input_gate": size}),
            self._pack([table.columns(index * size, size)]),
            self._pack([projection.rows(index * size, size)]),
            replace(before, weight=before.weight / size**0.5),
            self._linear(size, {f"{name}.per_layer_projection": self._hidden}),
            embedding,
        )
        return Stage(block, replace(after, epsilon=after.epsilon * 2 / size))

    def _group(self, group: CacheGroup) -> int:
        if group not in self._groups:
            self._groups.append(group)
        return self._groups.index(group)

    def _cache_of(self, layer: int) -> tuple[int, int]:
        return list(self._caches).index(layer), self._caches[layer][0]

    def _norm(self, name: str, width: int = 0) -> Norm:
        weight = self._on_device(self._weights.vector(f"{name}.weight", width or self._hidden))
        return Norm(weight.add_(self._config.norm_offset), self._config.rms_norm_eps)

    def _linear(self, inputs: int, outputs: dict[str, int], bias: bool = False, gated: int = 0) -> Linear:
        matrices = [self._weights.matrix(f"{name}.weight", count, inputs) for name, count in outputs.items()]
        biases = [self._weights.vector(f"{name}.bias", count) for name, count in outputs.items() if bias]
        return self._pack(matrices, biases, gated)

    def _pack(self, matrices: Sequence[Weight], biases: Sequence[Tensor] = (), gated: int = 0) -> Linear:
        quantized = common_format(matrices).group
        return self._kernels.pack(matrices, biases, gated, to=None if quantized else self._dense_format)

    def _on_device(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._kernels.device.where, torch.float32, copy=True)


def rotation_order(spec: AttentionSpec) -> slice | list[int]:
    """Kernels pair each element of a head with the one half a head on. Partial RoPE pairs closer ones, so they move."""
    size, pairs = spec.head_size, rotated_pairs(spec.rope, spec.head_size)
    if 2 * pairs == size or spec.rope.rope_type == "proportional":
        return slice(size)
    middle = pairs + size // 2
    return [*range(pairs), *range(2 * pairs, middle), *range(pairs, 2 * pairs), *range(middle, size)]
