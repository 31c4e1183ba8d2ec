"""Builds a decoder or an encoder from its `ModelConfig` and its checkpoint, a layer at a time."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from msgspec import structs

from chairlift.engine.model.builder import LayerBuilder, WeightSource
from chairlift.engine.model.config import Layer, ModelConfig
from chairlift.engine.model.decoder import Decoder, LayerStart, LmHead, Stage
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.encoder import Encoder, build_encoder
from chairlift.engine.model.layers import build_sublayer
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.model.model import Model
from chairlift.engine.model.specs.deep_stack import DeepStackSpec
from chairlift.engine.model.specs.sublayer import SublayerSpec
from chairlift.engine.model.specs.tower import TowerSpec
from chairlift.engine.model.tensor_parallel import split_config
from chairlift.engine.model.tower import Tower, build_tower
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.memory_check import check_memory, rope_tables_size, weights_size
from chairlift.engine.weights.pooling_config import Pooling
from chairlift.engine.weights.readers import open_reader, open_tower_reader
from chairlift.engine.weights.source import CheckpointWeights, ResizedVocabulary
from chairlift.engine.weights.tensor_parallel import Ranks, ShardedWeights, record_all_reduce
from chairlift.kernels.interface import Kernels, Linear, Norm
from chairlift.kernels.weight import Weight

EMBEDDING = "embedding.weight"
LM_HEAD = "lm_head.weight"


def load_model(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    dtype: torch.dtype | None,
    quantize: str | None,
    ranks: Ranks | None,
    report: Callable[[str], None],
    vocab_size: int | None = None,
    lora: LoraSlots | None = None,
) -> Model:
    """Load a decoder. Without a `dtype` or `quantize`, the weights keep their stored formats.

    `report` gets progress lines. `vocab_size` pads or cuts the vocabulary, so that a draft model matches its target.
    """
    dense_formats = DenseFormats.chosen_by(dtype, quantize)
    rank_count = ranks.size if ranks else 1
    config = split_config(with_deep_stack(checkpoint.config, checkpoint.tower), rank_count)
    reader = open_reader(checkpoint)
    needed = weights_size(reader, checkpoint.config, dense_formats, rank_count)
    check_memory("The weights need", needed, kernels)
    needed += rope_tables_size(config, checkpoint.max_model_len)
    check_memory(f"The weights and RoPE's table for --max-model-len {checkpoint.max_model_len} need", needed, kernels)
    if lora:
        check_memory("The weights and the slots of --max-loras need", needed + lora.needed_bytes(config), kernels)
    weights = ShardedWeights(reader, report, ranks) if ranks else CheckpointWeights(reader, report)
    if vocab_size and vocab_size != config.vocab_size:
        weights = ResizedVocabulary(reader, report, stored_vocab_size=config.vocab_size)
        config = structs.replace(config, vocab_size=vocab_size)
    loader = Loader(config, checkpoint.max_model_len, weights, kernels, dense_formats, ranks)
    return loader.load(lora, checkpoint.pooling)


def with_deep_stack(config: ModelConfig, tower: TowerSpec | None) -> ModelConfig:
    """Give each of the first layers the sublayer that adds one of the tower's DeepStack outputs, if it has any."""
    count = len(tower.deep_stack_layers) if tower else 0
    first_layers = [structs.replace(layer, extras=(*layer.extras, DeepStackSpec())) for layer in config.layers[:count]]
    return structs.replace(config, layers=(*first_layers, *config.layers[count:]))


def load_encoder(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    dtype: torch.dtype | None,
    quantize: str | None,
    report: Callable[[str], None],
) -> Encoder:
    config = checkpoint.config
    assert config.encoder
    dense_formats = DenseFormats.chosen_by(dtype, quantize)
    reader = open_reader(checkpoint)
    check_memory("The weights need", weights_size(reader, config, dense_formats), kernels)
    weights = CheckpointWeights(reader, report)
    builder = LayerBuilder(config, checkpoint.max_model_len, weights, kernels, dense_formats)
    return build_encoder(config.encoder, builder, scores=checkpoint.task == "rerank")


def load_tower(
    checkpoint: Checkpoint,
    kernels: Kernels,
    *,
    dtype: torch.dtype | None,
    quantize: str | None,
    report: Callable[[str], None],
) -> Tower:
    assert checkpoint.tower
    dense_formats = DenseFormats.chosen_by(dtype, quantize)
    reader = open_tower_reader(checkpoint)
    needed = reader.loaded_bytes(dense_formats.layer_bytes)
    check_memory("The vision tower, which --language-model-only leaves out, needs", needed, kernels)
    weights = CheckpointWeights(reader, lambda stage: report(f"{stage} (vision tower)"))
    builder = LayerBuilder(checkpoint.config, checkpoint.max_model_len, weights, kernels, dense_formats)
    return build_tower(checkpoint.tower, builder)


class Loader:
    """Builds what all decoders share: the embedding, the head, and the norms around each sublayer, such as an MLP."""

    def __init__(
        self,
        config: ModelConfig,
        max_model_len: int,
        weights: WeightSource,
        kernels: Kernels,
        dense_formats: DenseFormats,
        ranks: Ranks | None = None,
    ) -> None:
        self._config = config
        self._weights = weights
        self._kernels = kernels
        self.builder = LayerBuilder(config, max_model_len, weights, kernels, dense_formats)
        self.builder.all_reduce = functools.partial(record_all_reduce, kernels, ranks) if ranks else None
        self._needs_head = ranks is None or ranks.rank == 0  # Only the first rank samples.

    def load(self, lora: LoraSlots | None = None, pooling: Pooling | None = None) -> Model:
        self.builder.lora = lora
        embedding, head = self._load_for_pooling(pooling) if pooling else self._load_for_generation()
        decoder = self.load_decoder(embedding)
        self._weights.check_all_used()
        return Model(self._kernels, decoder, head, groups=self.builder.groups, caches=self.builder.caches, lora=lora)

    def load_decoder(self, embedding: Linear) -> Decoder:
        self.builder.embedding = embedding
        stages: list[Stage] = []
        layer_starts = []
        has_scalars = self._config.layer_scalars
        # Scaling the residual stream has no kernel of its own, so the kernel of the next norm applies each scale.
        pending_scale = self._config.embedding_scale
        for index, layer in enumerate(self._config.layers):
            layer_starts.append(LayerStart(len(stages), pending_scale))
            stages += self._load_layer(index, layer, pending_scale)
            pending_scale = float(self._weights.vector(f"layers.{index}.scalar", 1)) if has_scalars else 1.0
        final_norm = replace(self.builder.norm("final_norm"), residual_scale=pending_scale)
        return Decoder(self._kernels, embedding, stages, final_norm, layer_starts)

    def _load_for_generation(self) -> tuple[Linear, LmHead | None]:
        embedding_matrix, head_matrix = self._read_vocabulary_matrices()
        embedding = self.builder.pack_vocabulary(embedding_matrix)
        if not self._needs_head:
            return embedding, None
        projection = embedding if head_matrix is embedding_matrix else self.builder.pack_vocabulary(head_matrix)
        return embedding, LmHead(projection, self._config.logit_cap)

    def _load_for_pooling(self, pooling: Pooling) -> tuple[Linear, LmHead | None]:
        """An embedder has no head. A reranker has a head whose only output is the score."""
        hidden_size = self._config.hidden_size
        if pooling.answer_tokens:  # The score is the logit of "yes", minus the logit of "no" if there is one.
            embedding, lm_head = self._read_vocabulary_matrices()
            yes, *no = lm_head.map_rows(lambda rows: rows[list(pooling.answer_tokens)]).dequantize().float()
            score = Weight.dense((yes - sum(no))[None])
        else:
            embedding = self._weights.matrix(EMBEDDING, self._config.vocab_size, hidden_size)
            self._weights.skip("lm_head")
            if pooling.task == "embed":
                return self.builder.pack_vocabulary(embedding), None
            score = self._weights.matrix("score.weight", 1, hidden_size)
        head = LmHead(self.builder.pack_as_stored([score]), logit_cap=None)
        return self.builder.pack_vocabulary(embedding), head

    def _read_vocabulary_matrices(self) -> tuple[Weight, Weight]:
        """The embedding and the head's matrix. If tied, they are one object, which the file may hold under either name.

        As in transformers, two stored matrices that differ are not tied, whatever the config says.
        """

        def read(name: str) -> Weight:
            return self._weights.matrix(name, self._config.vocab_size, self._config.hidden_size)

        if not self._config.tie_word_embeddings:
            return read(EMBEDDING), read(LM_HEAD)
        if EMBEDDING in self._weights and LM_HEAD in self._weights:
            embedding = read(EMBEDDING)
            head = read(LM_HEAD)
            if torch.equal(embedding.dequantize(), head.dequantize()):
                head = embedding
            return embedding, head
        tied = read(LM_HEAD if LM_HEAD in self._weights else EMBEDDING)
        return tied, tied

    def _load_layer(self, index: int, layer: Layer, input_scale: float) -> list[Stage]:
        name = f"layers.{index}"
        mixer_norm = replace(self.builder.norm(f"{name}.mixer_norm"), residual_scale=input_scale)
        stages = [self._load_stage(layer.mixer, index, mixer_norm, self._output_norm(f"{name}.mixer"))]
        feed_forward_norm = self.builder.norm(f"{name}.feed_forward_norm")
        output_norm = self._output_norm(f"{name}.feed_forward")
        stages.append(self._load_stage(layer.feed_forward, index, feed_forward_norm, output_norm))
        for extra in layer.extras:
            identity_norm = Norm.identity(self.builder.on_device(torch.ones(self._config.hidden_size)))
            stages.append(self._load_stage(extra, index, identity_norm, output_norm=None))
        return stages

    def _load_stage(self, spec: SublayerSpec, layer: int, norm: Norm, output_norm: Norm | None) -> Stage:
        return Stage(
            sublayer=build_sublayer(spec, self.builder, layer, norm),
            all_reduce=self.builder.all_reduce if spec.needs_all_reduce else None,
            output_norm=output_norm,
        )

    def _output_norm(self, sublayer: str) -> Norm | None:
        return self.builder.norm(f"{sublayer}_output_norm") if self._config.output_norms else None
