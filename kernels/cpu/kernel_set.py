"""The kernel interface on a CPU: each call adds an operation to the program that is being recorded."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chairlift.kernels.cpu import (
    attention,
    embedding,
    gated_delta_rule,
    matmul,
    moe,
    program,
    quantize,
    rowwise,
    sampling,
)
from chairlift.kernels.cpu.codegen.compiler import Entry, choose_cache_folder
from chairlift.kernels.cpu.codegen.instructions import InstructionSet, host_instructions
from chairlift.kernels.cpu.layouts import CACHE_LINE, CHUNK, STRIP, Layout, choose_layout
from chairlift.kernels.cpu.packing import Packer
from chairlift.kernels.devices import Device, Host, untouched
from chairlift.kernels.formats import LONGEST_GROUP, Weight, WeightFormat, common_format
from chairlift.kernels.interface import (
    BLOCK_SIZE,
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

PRODUCT_ROWS = 96  # Rows that share one pass over a strip: they stay in the second-level cache.
ROWWISE_ROWS = 8
PACKED_STRIPS = 4
NO_WINDOW = ALL_ROWS = 1 << 30
EXPERT_SHARES = 64  # For each thread: the finest cut of the experts' work.

Word = int | Tensor | None


def bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


class CpuKernels:
    """Activations are float32 and the cache is float16. Products round their operands to the fastest instruction's."""

    dtype = torch.float32

    def __init__(
        self, threads: int | None = None, exact: bool = False, instructions: InstructionSet | None = None
    ) -> None:
        """If `exact`, products are float32 whatever the weights' format."""
        choose_cache_folder()
        self._exact = exact
        self._instructions = instructions or host_instructions()
        self._layouts: dict[WeightFormat, Layout] = {}  # Of the weights that have been packed.
        self.device: Device = Host()
        self._team = program.Team(threads or program.usable_cores())
        self._entry = functools.cache(Entry)
        self._packer = Packer(self.run_now)
        self._temporary = functools.cache(lambda name, *shape: self.matrix(*shape))  # For use within one operation.
        self._segments: list[Any] = []
        self._operations: list[tuple[Word, ...]] = []
        self._scratch_floats = PRODUCT_ROWS * STRIP

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Rows are padded, so that kernels can read and write whole strips and groups."""
        stride = width + -width % LONGEST_GROUP + 2 * CACHE_LINE // dtype.itemsize
        return self.device.zeros((rows, stride), dtype)[:, :width]

    def pack(
        self, weights: Sequence[Weight], biases: Sequence[Tensor], gated: int = 0, to: WeightFormat | None = None
    ) -> Linear:
        given = common_format(weights)
        to = to or given
        layout = choose_layout(to, self._instructions, self._exact)
        self._layouts[layout.format] = layout
        source = given if to.group and not given.group else to  # The packer quantizes faster than torch.
        return self._packer.pack([weight.convert(source) for weight in weights], biases, gated, layout)

    def describe(self) -> str:
        products = ", ".join(f"{layout.arithmetic.name} ({layout.dot.mnemonic})" for layout in self._layouts.values())
        return f"{self._instructions.name} on {self._team.threads} threads, products in {products}"

    def caches(self, blocks: int, shapes: Sequence[Heads | DeltaRule]) -> list[Tensor]:
        """A block lies together for all layers. Apart, one new block could have a huge page cleared for each layer."""
        dtype = torch.float32 if isinstance(shapes[0], DeltaRule) else torch.float16
        sizes = [
            gated_delta_rule.slot_floats(each) if isinstance(each, DeltaRule) else attention.block_halves(each)
            for each in shapes
        ]
        return list(torch.split(untouched((blocks, sum(sizes)), dtype, huge_pages=True), sizes, dim=1))

    def span_tokens(self, heads: Heads) -> int:
        return attention.span_tokens(heads)

    def buckets(self, most_tokens: int) -> list[int]:
        """Padding costs nothing here, so one recording serves every step."""
        return [most_tokens]

    def record(self, operations: Callable[[], None]) -> Replay:
        operations()
        self._end_program()
        (first, *rest), self._segments = self._segments, []

        def replay(meanwhile: Callable[[], None] | None = None) -> None:
            first(meanwhile)
            for segment in rest:
                segment()

        return replay if rest else first

    def call(self, function: Callable[[], object]) -> None:
        self._end_program()
        self._segments.append(function)

    def run_now(self, kernel: Callable[..., None], count: int, scratch_floats: int, *arguments: Word) -> None:
        """Outside any recording: call a kernel for the range up to `count`, on all threads."""
        live = torch.tensor([count], dtype=torch.int32)
        self._program([(self._entry(kernel).address, live, PACKED_STRIPS, 1, 0, *arguments)], scratch_floats)()

    def progress(self) -> int:
        return self._team.progress()

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        self._scratch_floats = max(self._scratch_floats, out.data.stride(0))
        self._add(
            embedding.embed_kernel(self._layouts[table.format]), out.live, ROWWISE_ROWS, 1, matmul.describe(table),
            batch.rows, batch.positions, *strided(batch.token_table), *strided(out.data),
        )  # fmt: skip

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        self._add(rowwise.gather, out.live, ROWWISE_ROWS, 1, x.data, index, *strided(out.data))

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        layout, bounds = self._layouts[linear.format], matmul.cut_into_parts(linear.weight.shape[1], self._team.threads)
        records = self._round(x, linear, skip_up_to=matmul.FEW_ROWS)
        own_records = len(records) * matmul.FEW_ROWS * layout.record_bytes // 4
        self._scratch_floats = max(self._scratch_floats, matmul.FEW_ROWS * STRIP + own_records)
        self._add(
            matmul.project_kernel(self._instructions, layout), out.live, PRODUCT_ROWS, len(bounds) - 1,
            *sized(x.data), *strided(records), matmul.describe(linear), bounds, *strided(out.data),
        )  # fmt: skip

    def add_norm(self, residual: Rows, update: Rows, total: Rows, norm: Norm) -> None:
        self._add(
            rowwise.add_norm, total.live, ROWWISE_ROWS, 1, residual.data, update.data, *strided(total.data),
            len(norm.weight), norm.weight, bits(norm.epsilon), bits(norm.carry),
        )  # fmt: skip

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        self.add_norm(residual, update, total, norm)
        self.project(update, linear, out)

    def normalise(self, x: Rows, norm: Norm) -> None:
        arguments = *sized(x.data), len(norm.weight), norm.weight, bits(norm.epsilon)
        self._add(rowwise.normalise_stretches, x.live, ROWWISE_ROWS, 1, *arguments)

    def modulate(self, x: Rows, by: Rows, activation: int, plus: Rows | None = None) -> None:
        arguments = *sized(x.data), *strided(by.data), activation, plus.data if plus else None
        self._add(rowwise.modulate, x.live, ROWWISE_ROWS, 1, *arguments)

    def cap(self, x: Rows, limit: float) -> None:
        self._add(rowwise.cap, x.live, 1, 1, *sized(x.data), bits(limit))

    def mix_experts(self, x: Rows, scores: Rows, experts: Experts, out: Rows, plus: Rows | None = None) -> None:
        each, count, live = experts.chosen + experts.shared, experts.count + experts.shared, x.live
        pairs, bounds = (
            len(x.data) * each,
            matmul.cut_into_parts(EXPERT_SHARES * self._team.threads, self._team.threads),
        )
        choices, weights, slots, next_slot, tiles = self._temporary("routes", 5, 3 * (pairs + count), torch.int32)
        self._scratch_floats = max(self._scratch_floats, count)
        self._add(
            moe.route, live, ROWWISE_ROWS, 1,
            *strided(scores.data), experts.count, experts.chosen, experts.shared, experts.normalised, choices, weights,
        )  # fmt: skip
        self._add(moe.sort_pairs, live, ALL_ROWS, 1, choices, each, count, next_slot, slots, tiles)
        rows = self._temporary("sorted", pairs, x.data.shape[1], self.dtype)
        self._add(moe.scatter, live, ROWWISE_ROWS, 1, *strided(x.data), each, slots, rows)
        inner = self._temporary("inner", pairs, experts.down.inputs, self.dtype)
        for source, linear, target in ((rows, experts.gate_up, inner), (inner, experts.down, rows)):
            kernel = moe.project_kernel(self._instructions, self._layouts[linear.format])
            self._add(
                kernel, live, ALL_ROWS, len(bounds) - 1,
                *strided(self._round(Rows(source, live), linear, each)), matmul.describe(linear), count, tiles,
                bounds, int(bounds[-1]), *strided(target),
            )  # fmt: skip
        added = plus.data if plus else None
        self._add(moe.combine, live, ROWWISE_ROWS, 1, rows, each, slots, weights, added, *sized(out.data))

    def gated_delta_rule(self, qkv: Rows, rates: Rows, rule: DeltaRule, batch: Batch, cache: Tensor, out: Rows) -> None:
        (taps, channels), where = (
            rule.taps.shape,
            (batch.runs, batch.rows, batch.positions, *strided(batch.block_table)),
        )
        convolved = self._temporary("convolved", len(qkv.data), channels, self.dtype)
        self._add(
            gated_delta_rule.convolve, batch.run_count, 1, -(-channels // gated_delta_rule.CHANNELS_IN_A_TASK),
            *strided(qkv.data), rule.taps, taps, convolved.stride(0), channels, *where,
            *strided(cache[:, gated_delta_rule.state_floats(rule) :]), convolved,
        )  # fmt: skip
        self._add(
            gated_delta_rule.recur, batch.run_count, 1, rule.value_heads,
            *strided(convolved), *strided(rates.data), rule.key_heads, rule.value_heads, rule.key_size, rule.value_size,
            rule.decay, rule.rate_bias, *where, *strided(cache), *strided(out.data),
        )  # fmt: skip

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        *norms, epsilon = rotation.norm_arguments
        self._add(
            rowwise.rotate_and_store, qkv.live, BLOCK_SIZE, heads.kv,
            *strided(qkv.data), heads.kv, heads.group, heads.size, attention.padded_size(heads),
            rotation.table, rotation.table.shape[1] // 2, *norms, bits(epsilon),
            batch.rows, batch.positions, *strided(batch.block_table), cache if rotation.stores else None,
            cache.stride(0),
        )  # fmt: skip

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        """The spans are the plan: threads take them one by one."""
        return batch.spans

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        self._scratch_floats = max(self._scratch_floats, attention.scratch_floats(heads))
        task_heads = attention.heads_in_a_task(heads, self._team.threads)
        self._add(
            attention.attend_kernel(self._instructions), batch.span_count, 1, heads.kv // task_heads,
            *strided(qkv.data), heads.kv, task_heads, heads.group, heads.size, attention.padded_size(heads),
            heads.window or NO_WINDOW, bits(heads.score_scale), plan, batch.span_count, batch.rows, batch.positions,
            *strided(batch.block_table), 4 * self._team.threads, *strided(cache), *strided(out.data),
        )  # fmt: skip

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        self._scratch_floats = max(self._scratch_floats, 2 * logits.data.stride(0))
        self._add(
            sampling.sample, logits.live, 1, 1,
            *strided(logits.data), logits.data.shape[1], batch.sampling, *strided(batch.masks), batch.sample_at,
            batch.rows, batch.positions, batch.token_table, *strided(batch.bias_table), out,
        )  # fmt: skip

    def _add(
        self,
        kernel: Callable[..., None],
        live: Tensor,
        task_rows: int,
        parts: int,
        *arguments: Word,
        skip_up_to: int = 0,
    ) -> None:
        self._operations.append((self._entry(kernel).address, live, task_rows, parts, skip_up_to, *arguments))

    def _end_program(self) -> None:
        self._segments.append(self._program(self._operations, self._scratch_floats))
        self._operations = []

    def _program(self, operations: list[tuple[Word, ...]], scratch_floats: int) -> program.Program:
        words = np.zeros((len(operations), program.WORDS), np.int64)
        for row, operation in zip(words, operations, strict=True):
            row[: len(operation)] = [word.data_ptr() if isinstance(word, Tensor) else word or 0 for word in operation]
        scratch = self._temporary("scratch", self._team.threads, scratch_floats, torch.float32).numpy()
        return program.Program(self._team, words, scratch, operations)

    def _round(self, x: Rows, linear: Linear, repeats: int = 1, skip_up_to: int = 0) -> Tensor:
        """The rows as records, in the type that the product takes. `x` has `repeats` rows for each live one."""
        layout = self._layouts[linear.format]
        records = self._temporary("records", -(-linear.inputs // CHUNK), len(x.data) * layout.record_bytes, torch.int8)
        self._add(
            quantize.round_kernel(layout),
            x.live,
            ROWWISE_ROWS,
            1,
            *sized(x.data),
            repeats,
            *strided(records),
            skip_up_to=skip_up_to,
        )
        return records


def strided(matrix: Tensor) -> tuple[Tensor, int]:
    return matrix, matrix.stride(0)


def sized(matrix: Tensor) -> tuple[Tensor, int, int]:
    return matrix, matrix.stride(0), matrix.shape[1]
