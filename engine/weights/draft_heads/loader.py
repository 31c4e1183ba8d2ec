"""Builds a draft head from its checkpoint, and adds the head's caches to those of the model that it drafts for."""

import itertools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.model.builder import LayerBuilder, WeightSource
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.model.draft_head import DraftHead, EagleAttention, Tap, VocabularyPrefix
from chairlift.engine.model.families.draft_heads import HEAD_NAMINGS, check_equal
from chairlift.engine.model.layers.attention import Attention
from chairlift.engine.model.model import CacheSpec, Model
from chairlift.engine.model.specs.attention import AttentionSpec
from chairlift.engine.model.specs.draft_head import DraftHeadSpec
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.loader import EMBEDDING, LM_HEAD, Loader
from chairlift.engine.weights.memory_check import check_memory
from chairlift.engine.weights.readers import SAFETENSORS_READERS, CheckpointReader, open_reader
from chairlift.engine.weights.readers.safetensors import SafetensorsReader
from chairlift.engine.weights.source import CheckpointWeights
from chairlift.kernels.interface import CacheBlock, Linear, Norm
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import round_up

PREFIX_SIZES = (32768, 65536)  # To save time, a head may score only this many of the vocabulary's first tokens.
VECTOR_ELEMENTS = 16  # A CPU copies a row in vectors of this many elements, so a state in the cache is padded to them.


def load_draft_head(
    head: Checkpoint, target: Checkpoint, model: Model, dense_formats: DenseFormats, report: Callable[[str], None]
) -> tuple[DraftHead, Model]:
    """Returns the head, and a copy of `model` that also has the head's caches. `target` is the model's checkpoint."""
    reader = open_head_reader(head)
    check_memory("The draft head needs", reader.loaded_bytes(dense_formats.layer_bytes), model.kernels)
    weights = CheckpointWeights(reader, lambda stage: report(f"{stage} (draft head)"))
    loader = HeadLoader(Loader(head.config, target.max_model_len, weights, model.kernels, dense_formats), target, model)
    assert head.config.draft_head
    match head.config.draft_head.kind:
        case "mtp":
            draft_head = loader.load_mtp()
        case "assistant":
            draft_head = loader.load_assistant()
        case "eagle3":
            assert isinstance(reader, SafetensorsReader)
            draft_head = loader.load_eagle3(read_token_ids(reader, head.config.draft_head, target.config))
    weights.check_all_used()
    # `span_tokens` limits how many tokens attention takes at once. A head takes one, so it must not limit the model.
    head_caches = [cache._replace(span_tokens=None) for cache in loader.builder.caches[len(model.caches) :]]
    return draft_head, replace(model, caches=model.caches + head_caches)


def open_head_reader(head: Checkpoint) -> CheckpointReader:
    if head.is_gguf:
        return open_reader(head)
    assert head.config.draft_head
    namings = HEAD_NAMINGS[head.config.draft_head.kind]
    readers = [SAFETENSORS_READERS[head.reader.name](head, naming) for naming in namings]
    return max(readers, key=lambda reader: reader.tensor_count)  # The layout that the files have finds most tensors.


def read_token_ids(reader: SafetensorsReader, spec: DraftHeadSpec, model: ModelConfig) -> Tensor | None:
    """EAGLE-3's tensor `d2t` has what to add to each id of the head's vocabulary to get the model's id."""
    assert spec.draft_vocab_size
    if not reader.has("d2t"):
        check_equal("vocabulary size", spec.draft_vocab_size, model.vocab_size)
        return None
    offsets = reader.read_stored("d2t", [torch.int64, torch.int32], dimensions=1)
    token_ids = offsets + torch.arange(len(offsets))
    if len(token_ids) != spec.draft_vocab_size or token_ids.min() < 0 or token_ids.max() >= model.vocab_size:
        raise StartError("The tensor d2t does not map the draft head's vocabulary into the model's vocabulary.")
    return token_ids


class HeadLoader:
    def __init__(self, loader: Loader, target: Checkpoint, model: Model) -> None:
        self.builder = loader.builder
        self._loader = loader
        self._target = target
        self._model = model
        self._weights = self.builder.weights
        self._hidden_size = self.builder.hidden_size
        assert self.builder.config.draft_head
        self._spec = self.builder.config.draft_head
        self._final_tap = Tap(len(model.decoder.stages), model.decoder.final_norm)
        share_model_tables(self.builder, target.config, model)

    def load_mtp(self) -> DraftHead:
        assert self._model.head
        model_weights = CheckpointWeights(open_reader(self._target), on_progress=lambda stage: None)
        return DraftHead(
            spec=self._spec,
            decoder=self._loader.load_decoder(self._model.decoder.embedding),
            taps=[self._final_tap],
            embedding_norm=self.builder.norm("embedding_norm"),
            state_norm=self.builder.norm("state_norm"),
            lm_heads=self._with_prefixes(self._model.head.projection, self._read_lm_head(model_weights)),
            block_end_cache=self._add_block_end_cache(),
            input_projection=self._projection("input_projection", self._hidden_size, 2 * self._hidden_size),
        )

    def load_assistant(self) -> DraftHead:
        model = self._target.config
        lm_head = self._read_lm_head(self._weights)
        self._weights.skip("embedding")
        identity = self._identity_norm(model.hidden_size)
        return DraftHead(
            spec=self._spec,
            decoder=self._loader.load_decoder(self._model.decoder.embedding),
            taps=[self._final_tap],
            embedding_norm=replace(identity, weight=identity.weight * model.embedding_scale),
            state_norm=identity,
            lm_heads=self._with_prefixes(self.builder.pack_vocabulary(lm_head), lm_head),
            block_end_cache=None,
            input_projection=self._projection("input_projection", self._hidden_size, 2 * model.hidden_size),
            output_projection=self._projection("output_projection", model.hidden_size, self._hidden_size),
        )

    def load_eagle3(self, token_ids: Tensor | None) -> DraftHead:
        assert self._spec.draft_vocab_size
        model = self._target.config
        decoder = self._loader.load_decoder(self._load_eagle3_embedding())
        attention = decoder.stages[0].sublayer
        assert isinstance(attention, Attention)
        decoder.stages[0] = replace(decoder.stages[0], sublayer=EagleAttention(**vars(attention)))
        identity = self._identity_norm(model.hidden_size)
        starts = [self._model.decoder.layer_starts[layer] for layer in self._spec.tapped_layers]
        taps_width = len(starts) * model.hidden_size
        lm_head = self._weights.matrix(LM_HEAD, self._spec.draft_vocab_size, self._hidden_size)
        prefixes = self._with_prefixes(self.builder.pack_vocabulary(lm_head), lm_head if token_ids is None else None)
        return DraftHead(
            spec=self._spec,
            decoder=decoder,
            taps=[Tap(start.stage, replace(identity, residual_scale=start.residual_scale)) for start in starts],
            embedding_norm=attention.norm,
            state_norm=self.builder.norm("state_norm"),
            lm_heads=prefixes,
            block_end_cache=self._add_block_end_cache(),
            tap_norm=self.builder.norm("tap_norm", taps_width) if self._spec.norm_before_fc else None,
            tap_projection=self._projection("tap_projection", self._hidden_size, taps_width),
            token_ids=None if token_ids is None else token_ids.to(self._model.kernels.device.where),
        )

    def _load_eagle3_embedding(self) -> Linear:
        model = self._target.config
        if EMBEDDING not in self._weights:
            check_equal("hidden size", self._hidden_size, model.hidden_size)
            return self._model.decoder.embedding
        matrix = self._weights.matrix(EMBEDDING, self.builder.config.vocab_size, self._hidden_size)
        return self.builder.pack_vocabulary(matrix.rows(0, model.vocab_size))  # A head may pad its vocabulary more.

    def _read_lm_head(self, weights: WeightSource) -> Weight:
        name = LM_HEAD if LM_HEAD in weights else EMBEDDING
        return weights.matrix(name, self._target.config.vocab_size, self._hidden_size)

    def _with_prefixes(self, lm_head: Linear, matrix: Weight | None) -> list[VocabularyPrefix]:
        """The whole LM head, after cheaper ones that are cut from `matrix`, if that is given and is large enough."""
        sizes = [size for size in PREFIX_SIZES if 2 * size <= lm_head.outputs]
        ranges = itertools.pairwise([0, *sizes])
        parts = [self.builder.pack_vocabulary(matrix.rows(start, end - start)) for start, end in ranges if matrix]
        choices = [*(parts[: index + 1] for index in range(len(parts))), [lm_head]]
        token_share = self._hidden_size / weights_per_token(self._target.config)
        return [VocabularyPrefix(each, token_share * sum(part.outputs for part in each)) for each in choices]

    def _add_block_end_cache(self) -> int:
        """Add a cache for the hidden state of each block's last position, and return its index."""
        block = CacheBlock((round_up(self._hidden_size, VECTOR_ELEMENTS),), self._model.kernels.dtype)
        self.builder.caches.append(CacheSpec(self.builder.groups[0], block))
        return len(self.builder.caches) - 1

    def _projection(self, name: str, outputs: int, inputs: int) -> Linear:
        return self.builder.pack([self._weights.matrix(f"{name}.weight", outputs, inputs)])

    def _identity_norm(self, width: int) -> Norm:
        return Norm.identity(self.builder.on_device(torch.ones(width)))


def share_model_tables(builder: LayerBuilder, config: ModelConfig, model: Model) -> None:
    """Let the head's builder find the model's caches and RoPE tables, and number its own caches after the model's."""
    builder.groups = list(model.groups)
    builder.caches = list(model.caches)
    for index, (layer, start) in enumerate(zip(config.layers, model.decoder.layer_starts, strict=True)):
        attention = model.decoder.stages[start.stage].sublayer
        if isinstance(layer.mixer, AttentionSpec) and isinstance(attention, Attention):
            builder.cache_by_layer[index] = attention.cache_index
            builder.rope_tables[layer.mixer.rope, layer.mixer.head_size] = attention.rotation.table


def weights_per_token(config: ModelConfig) -> float:
    costs = [sublayer.cost(config.hidden_size) for layer in config.layers for sublayer in layer.sublayers]
    in_layers = sum(cost.weights + cost.expert_share * cost.expert_weights for cost in costs)
    return in_layers + config.vocab_size * config.hidden_size
