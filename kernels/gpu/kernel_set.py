"""The kernel interface on a GPU: each call launches kernels, and a recording is a CUDA graph of them."""

import functools
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chairlift.kernels.devices import Device
from chairlift.kernels.formats import Weight, WeightFormat, common_format
from chairlift.kernels.gpu import embedding, kv_cache, matmul, matvec, moe, rope, rowwise, sampling
from chairlift.kernels.gpu.attention import decode, prefill
from chairlift.kernels.gpu.gated_delta_rule import gated_delta_rule
from chairlift.kernels.gpu.gated_delta_rule.runs import block_floats
from chairlift.kernels.gpu.tiles import Chip, Tiles, decode_tiles, prefill_tiles
from chairlift.kernels.interface import (
    Batch,
    DeltaRule,
    Experts,
    Heads,
    Linear,
    Norm,
    Replay,
    Rotation,
    Rows,
)

INTERPRETED_CHIP = Chip(capability=90, multiprocessors=3)  # Few programs, and yet long decodes are split.
NEARLY_FREE_ROWS = 32


class GpuKernels:
    """Weights, activations and the cache share one format. Sums, the residual stream and logits are float32."""

    def __init__(
        self, device: Device, dtype: torch.dtype, chip: Chip | None = None, float8_cache: bool = False
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._cache_dtype = torch.uint8 if float8_cache else dtype
        on_gpu = device.where.type == "cuda"
        self.chip = chip or (Chip.current() if on_gpu else INTERPRETED_CHIP)
        self._graphs = GraphRecorder() if on_gpu else None
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return self.device.zeros((rows, width), dtype)

    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor], gated: int = 0, to: WeightFormat | None = None
    ) -> Linear:
        to = to or common_format(weights)
        if not to.group:
            to = WeightFormat.of(self.dtype)
        parts = [weight.to(self.device.where).convert(to) for weight in weights]
        # Kernels widen FP8 from its bits, since Ampere has no such type.
        stored = torch.uint8 if to.dtype == torch.float8_e4m3fn else to.dtype
        weight = self._join([part.values.view(stored) for part in parts], stored)
        scales = [part.scales for part in parts if part.scales is not None]
        return Linear(
            format=to,
            weight=weight,
            scales=self._join(scales, to.scale_dtype) if scales else None,
            bias=self._join(biases, self.dtype) if biases else None,
            inputs=weight.shape[1],
            outputs=len(weight) // 2 if gated else len(weight),
            gated=gated,
        )

    def describe(self) -> str:
        return f"Triton for sm_{self.chip.capability}, {WeightFormat.of(self.dtype).name} products"

    def caches(self, blocks: int, shapes: Sequence[Heads | DeltaRule]) -> list[Tensor]:
        return [self._cache(blocks, shape) for shape in shapes]

    def span_tokens(self, heads: Heads) -> int:
        return self.prefill_tiles(heads).queries // heads.group

    def buckets(self, most_tokens: int) -> list[int]:
        """Doubling while rows are nearly free, then in steps of an eighth, which bounds the padding's cost."""
        sizes = [1]
        while sizes[-1] < most_tokens:
            size = sizes[-1]
            eighth = 1 << max(0, size.bit_length() - 4)  # Of the power of two below.
            sizes.append(size + max(min(size, NEARLY_FREE_ROWS), eighth))
        return [*sizes[:-1], most_tokens]

    def record(self, operations: Callable[[], None]) -> Replay:
        launch = self._graphs.record(operations) if self._graphs else operations

        def replay(meanwhile: Callable[[], None] | None = None) -> None:
            launch()
            if meanwhile:
                meanwhile()

        return replay

    def progress(self) -> int:
        """In the interpreter, the processor time used. On a GPU a replay returns at once, with nothing to report."""
        return 0 if self._graphs else time.process_time_ns() // 10**8

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        embedding.embed(table, batch, out)

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        embedding.gather(x, index, out)

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        if len(out.data) == 1:
            matvec.project_row(x, linear, out)
        else:
            matmul.project_rows(x, linear, out)

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        rowwise.add_norm(residual, update, total, norm)

    def normalise(self, x: Rows, norm: Norm) -> None:
        rowwise.add_norm(residual=None, update=x, total=None, norm=norm)

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        rowwise.modulate(x.data, by.data, activation, out=x, plus=plus.data if plus else None)

    def cap(self, x: Rows, limit: float) -> None:
        rowwise.cap(x, limit)

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        moe.mix_experts(x, scores, experts, out, plus)

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        gated_delta_rule(qkv, rates, rule, batch, cache, out)

    def call(self, function: Callable[[], object]) -> None:
        function()

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        if len(out.data) == 1:
            matvec.project_row(update, linear, out, matvec.AddNorm.of(residual, total, norm))
        else:
            rowwise.add_norm(residual, update, total, norm)
            matmul.project_rows(update, linear, out)

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        rope.rotate_and_store(qkv, heads, rotation, batch, cache)

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        return decode.plan_decodes(heads, batch, self.decode_tiles(heads))

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        if batch.has_prompts:
            prefill.attend_prefill(qkv, heads, batch, cache, out, self.prefill_tiles(heads))
        decode.attend_decodes(qkv, heads, batch, plan, cache, out, self.decode_tiles(heads), self.chip)

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        sampling.sample(logits, batch, out)

    def prefill_tiles(self, heads: Heads) -> Tiles:
        return prefill_tiles(self.chip, kv_cache.padded_size(heads) * self.dtype.itemsize, heads.group)

    def decode_tiles(self, heads: Heads) -> Tiles:
        return decode_tiles(self.chip, kv_cache.padded_size(heads) * self.dtype.itemsize, heads.group)

    def _cache(self, blocks: int, shape: Heads | DeltaRule) -> Tensor:
        if isinstance(shape, DeltaRule):
            return self.device.zeros((blocks, block_floats(shape)), torch.float32)
        return self.device.zeros((blocks, *kv_cache.block_shape(shape)), self._cache_dtype)

    def _join(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        joined = self.device.zeros((sum(map(len, parts)), *parts[0].shape[1:]), dtype)
        for place, part in zip(torch.split(joined, [len(part) for part in parts]), parts, strict=True):
            place.copy_(part)
        return joined


class GraphRecorder:
    """Graphs replay one at a time and keep no temporary between replays, so they share one pool of memory."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # A pool that loses its last graph cannot be used again.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def record(self, operations: Callable[[], None]) -> Callable[[], None]:
        """A plain run comes first, since kernels cannot be compiled or loaded during a capture."""
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            operations()
            graph.capture_begin(self._pool)
            try:
                operations()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._last = graph
        return functools.partial(self._replay, graph, operations)

    @staticmethod
    def _replay(graph: torch.cuda.CUDAGraph, _holds_the_tensors: Callable[[], None]) -> None:
        graph.replay()
