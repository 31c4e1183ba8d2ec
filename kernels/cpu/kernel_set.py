"""`interface.Kernels` on a CPU: each operation adds kernel calls to a recording, which is replayed for every step."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from chairlift.kernels.cpu import (
    embedding,
    encoder,
    gated_delta_rule,
    matmul,
    moe,
    rope,
    rowwise,
    sampling,
)
from chairlift.kernels.cpu.attention.bidirectional import record_attend_bidirectional
from chairlift.kernels.cpu.attention.paged import record_attend
from chairlift.kernels.cpu.attention.plan import AttentionTables, record_plan, span_tokens
from chairlift.kernels.cpu.codegen.instructions import InstructionSet, host_instructions
from chairlift.kernels.cpu.kv_cache import KvFormat
from chairlift.kernels.cpu.layouts import Layout, choose_layout
from chairlift.kernels.cpu.lora import record_add_lora
from chairlift.kernels.cpu.packing import Packer
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import ROWS_IN_A_TASK, Recorder, padded_matrix
from chairlift.kernels.devices import Device, Host, lazy_zeros, usable_cores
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


class CpuKernels:
    """Activations are float32. Matrix products and the KV cache use the types that this processor is fastest in."""

    dtype = torch.float32

    def __init__(
        self,
        threads: int | None = None,
        exact: bool = False,
        instructions: InstructionSet | None = None,
        device: Host | None = None,
        int8_cache: bool = False,
    ) -> None:
        """If `exact`, products are float32 whatever the weights' format."""
        self.device: Device = device or Host()
        self.recorder = Recorder(threads or usable_cores())
        self.lora_dtype = torch.float32 if exact else torch.float16
        self._exact = exact
        self._instructions = instructions or host_instructions()
        self._kv = KvFormat.choose(self._instructions, exact, int8_cache)
        self._encoder_kv = KvFormat.choose(self._instructions, exact)
        self._layouts: dict[WeightFormat, Layout] = {}  # How `pack` has arranged each format in memory.
        self._packer = Packer(self.recorder)

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        return padded_matrix(rows, width, dtype)

    def pack(
        self,
        weights: Sequence[Weight],
        biases: Sequence[Tensor],
        gate_activation: int = 0,
        to: WeightFormat | None = None,
    ) -> Linear:
        given_format = common_format(weights)
        to = to or given_format
        layout = choose_layout(to, self._instructions, self._exact)
        self._layouts[layout.format] = layout
        needs_quantizing = to.group and not given_format.group  # The packer quantizes faster than torch does.
        source_format = given_format if needs_quantizing else to
        return self._packer.pack(
            unify([weight.convert(source_format) for weight in weights]), biases, gate_activation, layout
        )

    def describe(self) -> str:
        dots = dict.fromkeys(layout.dot for layout in self._layouts.values())  # The dot-product instructions in use.
        products = ", ".join(f"{dot.arithmetic.name} ({dot.mnemonic})" for dot in dots)
        return f"{self._instructions.name} on {self.recorder.team.threads} threads, products in {products}"

    def caches(self, blocks: int, layers: Sequence[CacheBlock]) -> list[Tensor]:
        """A block is contiguous over all layers. Otherwise its first use could fault in a huge page per layer."""
        sizes = [layer.nbytes for layer in layers]
        parts = torch.split(lazy_zeros((blocks, sum(sizes)), torch.uint8, huge_pages=True), sizes, dim=1)
        return [part.view(each.dtype).view(blocks, *each.shape) for part, each in zip(parts, layers, strict=True)]

    def kv_block(self, heads: Heads) -> CacheBlock:
        return CacheBlock((self._kv_format(heads).block_bytes(heads),), torch.int8)

    def delta_rule_block(self, rule: DeltaRule) -> CacheBlock:
        return CacheBlock((gated_delta_rule.block_floats(rule),), torch.float32)

    def span_tokens(self, heads: Heads) -> int:
        return span_tokens(heads)

    def buckets(self, max_batch_tokens: int) -> list[int]:
        """The batch sizes to record. Kernels skip padding tokens, so the largest size alone serves every step."""
        return [max_batch_tokens]

    def record(self, operations: Callable[[], None]) -> Replay:
        return self.recorder.record(operations)

    def call(self, function: Callable[[], object]) -> None:
        self.recorder.add_python(function)

    def progress(self) -> int:
        return self.recorder.team.progress()

    def limit_threads(self, limit: Callable[[], int]) -> None:
        self.recorder.team.limit = limit

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        embedding.record_embed(self.recorder, self._layouts[table.format], table, batch, out)

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        grid = Grid(out.live, ROWS_IN_A_TASK)
        self.recorder.add(rowwise.gather, grid, x=x.data, width=out.data.shape[1], index=index, out=out.data)

    def scatter(self, x: Rows, index: Tensor, out: Tensor) -> None:
        grid = Grid(x.live, ROWS_IN_A_TASK)
        self.recorder.add(rowwise.scatter, grid, x=x.data, width=out.shape[1], index=index, out=out)

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        matmul.record_project(self.recorder, self._instructions, self._layouts[linear.format], x, linear, out)

    def add_lora(self, x: Rows, lora: Lora, tiles: LoraTiles, out: Rows) -> None:
        record_add_lora(self.recorder, x, lora, tiles, out)

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        self.recorder.add(
            rowwise.add_norm,
            Grid(total.live, ROWS_IN_A_TASK),
            residual=residual.data,
            update=update.data,
            total=total.data,
            width=len(norm.weight),
            weight=norm.weight,
            epsilon=norm.epsilon,
            residual_scale=norm.residual_scale,
        )

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        self.add_norm(residual, update, total, norm)
        self.project(update, linear, out)

    def normalise(self, x: Rows, norm: Norm, out: Rows | None = None) -> None:
        self.recorder.add(
            rowwise.normalise,
            Grid(x.live, ROWS_IN_A_TASK),
            x=x.data,
            width=x.data.shape[1],
            norm_width=len(norm.weight),
            weight=norm.weight,
            epsilon=norm.epsilon,
            out=(out or x).data,
        )

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        self.recorder.add(
            rowwise.modulate,
            Grid(x.live, ROWS_IN_A_TASK),
            x=x.data,
            width=x.data.shape[1],
            by=by.data,
            activation=activation,
            plus=plus.data if plus else None,
        )

    def cap(self, x: Rows, limit: float) -> None:
        self.recorder.add(rowwise.cap, Grid(x.live, task_size=1), x=x.data, width=x.data.shape[1], limit=limit)

    def clamp(self, x: Rows, low: float, high: float, out: Rows) -> None:
        grid = Grid(x.live, ROWS_IN_A_TASK)
        self.recorder.add(rowwise.clamp, grid, x=x.data, width=x.data.shape[1], low=low, high=high, out=out.data)

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        moe.record_mix_experts(
            self.recorder, self._instructions, self._layouts, x=x, scores=scores, experts=experts, out=out, plus=plus
        )

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        gated_delta_rule.record_gated_delta_rule(
            self.recorder, qkv=qkv, rates=rates, rule=rule, batch=batch, cache=cache, out=out
        )

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        return record_plan(self.recorder, heads, batch)

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        rope.record_rotate_and_store(self.recorder, self._kv_format(heads), qkv, heads, rotation, batch, cache)

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        record_attend(
            self.recorder,
            self._kv_format(heads),
            qkv=qkv,
            heads=heads,
            tables=AttentionTables.of(plan),
            block_table=batch.block_table,
            cache=cache,
            out=out,
        )

    def rotate_and_attend(
        self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, plan: Tensor, cache: Tensor, out: Rows
    ) -> None:
        self.rotate_and_store(qkv, heads, rotation, batch, cache)
        self.attend(qkv, heads, batch, plan, cache, out)

    def add_layer_norm(self, x: Rows, update: Rows, norm: LayerNorm, keeps_sum: bool = False) -> None:
        self.recorder.add(
            encoder.add_layer_norm,
            Grid(x.live, ROWS_IN_A_TASK),
            x=x.data,
            update=update.data,
            width=len(norm.weight),
            weight=norm.weight,
            bias=norm.bias,
            epsilon=norm.epsilon,
            out=update.data if keeps_sum else x.data,
        )

    def gelu(self, x: Rows, approximate: bool = False) -> None:
        kernel = rowwise.approximate_gelu if approximate else encoder.gelu
        self.recorder.add(kernel, Grid(x.live, ROWS_IN_A_TASK), x=x.data, width=x.data.shape[1])

    def attend_bidirectional(self, qkv: Rows, heads: Heads, runs: Rows, out: Rows) -> None:
        record_attend_bidirectional(self.recorder, self._encoder_kv, qkv=qkv, heads=heads, runs=runs, out=out)

    def average(self, x: Rows, ranges: Tensor, out: Rows) -> None:
        grid = Grid(out.live, task_size=1)
        self.recorder.add(encoder.average_rows, grid, x=x.data, width=x.data.shape[1], ranges=ranges, out=out.data)

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        sampling.record_sample(self.recorder, logits, batch, out)

    def _kv_format(self, heads: Heads) -> KvFormat:
        return self._encoder_kv if heads.keeps_kv_unquantized else self._kv
