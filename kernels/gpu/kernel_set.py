"""`interface.Kernels` on a GPU: each operation launches kernels, and `record` captures them in a CUDA graph.

`Kernels` documents each operation. `Rows` is a padded matrix, whose `live` counts the real rows, on the device.
"""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.gpu import (
    cublas,
    embedding,
    encoder,
    kv_cache,
    matmul,
    matvec,
    moe,
    packing,
    rope,
    rowwise,
    sampling,
)
from chairlift.kernels.gpu.attention import decode, prefill
from chairlift.kernels.gpu.attention.plan import AttentionLaunches, AttentionPlan, plan_attention
from chairlift.kernels.gpu.compiler import use_own_cache_folder
from chairlift.kernels.gpu.gated_delta_rule import gated_delta_rule
from chairlift.kernels.gpu.gated_delta_rule.runs import block_floats
from chairlift.kernels.gpu.graphs import GraphRecorder
from chairlift.kernels.gpu.lora import add_lora
from chairlift.kernels.gpu.tile_table import TileChooser, TileTable, load_table, table_path
from chairlift.kernels.gpu.tiles import Chip
from chairlift.kernels.interface import (
    Batch,
    CacheBlock,
    DeltaRule,
    Experts,
    Heads,
    LayerNorm,
    Linear,
    Norm,
    Replay,
    Rotation,
    Rows,
)
from chairlift.kernels.lora import Lora, LoraTiles
from chairlift.kernels.weight import Weight, common_format, unify
from chairlift.kernels.weight_format import WeightFormat

# The chip that Triton's interpreter pretends to be. Three multiprocessors keep the tests fast, and are enough for the
# attention of a decode with a long context to be split among them.
INTERPRETED_CHIP = Chip(capability=90, multiprocessors=3)
NEARLY_FREE_ROWS = 32  # Padding a step by this many rows (tokens) costs almost no time.


class GpuKernels:
    """Dense weights, activations and a non-FP8 cache use `dtype`. Sums, residuals and logits are float32."""

    def __init__(
        self,
        device: Device,
        dtype: torch.dtype,
        chip: Chip | None = None,
        float8_cache: bool = False,
        tile_table: TileTable | None = None,
    ) -> None:
        """`tile_table` holds tuned Triton block sizes. By default, the table for this GPU model is loaded, if any."""
        self.device = device
        self.dtype = dtype
        self.lora_dtype = dtype
        on_gpu = device.where.type == "cuda"  # `where` is the `torch.device`.
        self.chip = chip or (Chip.current() if on_gpu else INTERPRETED_CHIP)
        if tile_table is None:
            tile_table = load_table(table_path(self.chip))
        self.tiles = TileChooser(self.chip, dtype, float8_cache, tile_table)
        self._cache_dtype = self.chip.float8_dtype if float8_cache else dtype
        self._graphs = GraphRecorder() if on_gpu else None
        use_own_cache_folder()
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Allocate a zeroed buffer."""
        return self.device.zeros((rows, width), dtype)

    def pack(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Tensor],
        gate_activation: int = 0,  # SILU, GELU, ... if `weights` are an MLP's gate and up matrices, or else zero.
        to: WeightFormat | None = None,
    ) -> Linear:
        to = to or common_format(weights)
        if not to.group:  # The format is not quantized: it has no quantization groups.
            to = WeightFormat.of(self.dtype)
        # `unify` gives all parts one packing and one `order`, which is GPTQ's act-order permutation of the inputs.
        parts = unify([weight.to(self.device.where).convert(to) for weight in weights])
        packed = packing.packed_format(to, self.dtype) if to.group else to
        outputs = sum(part.shape[0] for part in parts)
        return Linear(
            format=packed,
            weight=self._pack_values(parts),
            scales=packing.pack_scales(parts, packed, self.device) if to.group else None,
            bias=self._join(biases, self.dtype) if biases else None,
            inputs=parts[0].shape[1],
            outputs=outputs // 2 if gate_activation else outputs,
            gate_activation=gate_activation,
            order=parts[0].order,
        )

    def describe(self) -> str:
        return f"Triton for sm_{self.chip.capability}, {WeightFormat.of(self.dtype).name} matrix multiplications"

    def caches(self, blocks: int, layers: Sequence[CacheBlock]) -> list[Tensor]:
        return [self.device.zeros((blocks, *layer.shape), layer.dtype) for layer in layers]

    def kv_block(self, heads: Heads) -> CacheBlock:
        dtype = self.dtype if heads.keeps_kv_unquantized else self._cache_dtype
        return CacheBlock(kv_cache.block_shape(heads, dtype), dtype)

    def delta_rule_block(self, rule: DeltaRule) -> CacheBlock:
        return CacheBlock((block_floats(rule),), torch.float32)

    def span_tokens(self, heads: Heads) -> int:
        """The most tokens in a span: the consecutive tokens of one sequence that attention takes as one work item."""
        return self.tiles.prefill(heads).queries // heads.group

    def buckets(self, max_batch_tokens: int) -> list[int]:
        """The CUDA graphs' batch sizes. They double up to NEARLY_FREE_ROWS, then grow by at least that many rows."""
        sizes = [1]
        while sizes[-1] < max_batch_tokens:
            size = sizes[-1]
            eighth = 1 << max(0, size.bit_length() - 4)  # size / 8, rounded down to a power of two.
            sizes.append(size + max(min(size, NEARLY_FREE_ROWS), eighth))
        return [*sizes[:-1], max_batch_tokens]

    def record(self, operations: Callable[[], None]) -> Replay:
        launch = self._graphs.record(operations) if self._graphs else operations

        def replay(meanwhile: Callable[[], None] | None = None) -> None:
            launch()
            if meanwhile:
                meanwhile()

        return replay

    def progress(self) -> int:
        """A number that keeps changing during a replay, so that the check for hangs does not end the process.

        Only Triton's interpreter needs this, because a graph's launch does not block.
        """
        return 0 if self._graphs else time.process_time_ns() // 10**8

    def limit_threads(self, limit: Callable[[], int]) -> None:
        """Does nothing, because GPU kernels use no CPU threads."""

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        embedding.embed(table, batch, out)

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        embedding.gather(x, index, out)

    def scatter(self, x: Rows, index: Tensor, out: Tensor) -> None:
        embedding.scatter(x, index, out)

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        x = Rows(matmul.in_weight_order(x.data, linear), x.live)  # Act-order weights have permuted inputs.
        if len(out.data) == 1:
            matvec.project_row(x, linear, out, self.chip)
        elif linear.scales is None or len(out.data) >= cublas.MIN_DEQUANTIZED_ROWS:
            cublas.project(x, linear, out)
        else:
            matmul.project_quantized(x, linear, out, self.tiles)

    def add_lora(self, x: Rows, lora: Lora, tiles: LoraTiles, out: Rows) -> None:
        add_lora(x, lora, tiles, out)

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        """total = (residual + update) * norm.residual_scale; update = norm(total)"""
        rowwise.add_norm(residual, update, total, norm)

    def normalise(self, x: Rows, norm: Norm, out: Rows | None = None) -> None:
        rowwise.add_norm(residual=None, update=x, total=None, norm=norm, out=out)

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        """Act-and-mul: x = (x + plus) * activation(by)"""
        rowwise.modulate(x.data, by.data, activation, out=x, plus=plus.data if plus else None)

    def cap(self, x: Rows, limit: float) -> None:
        """Soft-capping: x = limit * tanh(x / limit)"""
        rowwise.cap(x, limit)

    def clamp(self, x: Rows, low: float, high: float, out: Rows) -> None:
        rowwise.clamp(x, low, high, out)

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        moe.mix_experts(x, scores, experts, out, plus, self.tiles)

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        """`rates` has each value head's raw write strength (beta), and then its decay rate."""
        gated_delta_rule(qkv, rates, rule, batch, cache, out)

    def call(self, function: Callable[[], object]) -> None:
        function()  # Under `record`, the CUDA graph captures whatever kernels the function launches.

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        if len(out.data) == 1 and linear.order is None:
            matvec.project_row(update, linear, out, self.chip, matvec.AddNorm.of(residual, total, norm))
        else:
            rowwise.add_norm(residual, update, total, norm)
            self.project(update, linear, out)

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        rope.rotate_and_store(qkv, heads, rotation, batch, cache)

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        return plan_attention(self.attention_launches(heads, batch))

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        launches = self.attention_launches(heads, batch)
        plan_views = AttentionPlan.of(plan, launches)
        if batch.has_prompts and launches.max_long_spans:  # Spans that are too long for the decode kernel.
            prefill.attend_prefill(launches, plan_views, qkv, cache, out)
        decode.attend_decodes(launches, plan_views, qkv, cache, out)

    def rotate_and_attend(
        self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, plan: Tensor, cache: Tensor, out: Rows
    ) -> None:
        if batch.has_prompts:
            self.rotate_and_store(qkv, heads, rotation, batch, cache)
            self.attend(qkv, heads, batch, plan, cache, out)
        else:
            launches = self.attention_launches(heads, batch)
            decode.attend_decodes(launches, AttentionPlan.of(plan, launches), qkv, cache, out, rotation)

    def add_layer_norm(self, x: Rows, update: Rows, norm: LayerNorm, keeps_sum: bool = False) -> None:
        """x = norm(x + update). With `keeps_sum`, x = x + update, and then update = norm(x)."""
        encoder.add_layer_norm(x, update, norm, keeps_sum)

    def gelu(self, x: Rows, approximate: bool = False) -> None:
        encoder.gelu(x, approximate)

    def attend_bidirectional(self, qkv: Rows, heads: Heads, runs: Rows, out: Rows) -> None:
        """`runs` has each sequence's first token and token count."""
        encoder.attend_bidirectional(qkv, heads, runs, out)

    def average(self, x: Rows, ranges: Tensor, out: Rows) -> None:
        encoder.average(x, ranges, out)

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        sampling.sample(logits, batch, out)

    def attention_launches(self, heads: Heads, batch: Batch) -> AttentionLaunches:
        return AttentionLaunches(
            heads=heads,
            batch=batch,
            chip=self.chip,
            decode_tiles=self.tiles.decode(heads, batch.has_prompts),
            prefill_tiles=self.tiles.prefill(heads),
        )

    def _pack_values(self, parts: Sequence[Weight]) -> Tensor:
        stored = parts[0].format
        if stored.is_coded:  # Each weight is a code of fewer than 8 bits.
            return packing.pack_codes(parts, self.device)
        dtype = self.chip.float8_dtype if stored.dtype == torch.float8_e4m3fn else stored.dtype
        return self._join([part.unpacked().values.view(dtype) for part in parts], dtype)

    def _join(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        joined = self.device.zeros((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
        for place, part in zip(torch.split(joined, [len(part) for part in parts]), parts, strict=True):
            place.copy_(part)
        return joined
