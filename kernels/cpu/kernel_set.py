"""The kernel interface on a CPU: each call adds an operation to the program that is being recorded."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from chairlift.kernels.cpu import attention, embedding, products, program, rowwise, sampling
from chairlift.kernels.cpu.compiler import Entry, choose_cache_folder
from chairlift.kernels.cpu.packing import Packer
from chairlift.kernels.cpu.storage import STRIP
from chairlift.kernels.devices import Device, Host
from chairlift.kernels.interface import BLOCK_SIZE, Batch, Heads, Linear, Matrix, Norm, Replay, Rotation, Rows

PRODUCT_ROWS = 96  # Rows that share one pass over a strip: they stay in the second-level cache.
ROWWISE_ROWS = 8
LONGEST_GROUP = 128
NO_WINDOW = 1 << 30


def bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


class CpuKernels:
    """Activations are float32 and the cache is float16. Weights stay in the format that they come in."""

    dtype = torch.float32

    def __init__(self, threads: int | None = None) -> None:
        choose_cache_folder()
        self.device: Device = Host()
        self._team = program.Team(threads or program.usable_cores())
        self._entries: dict[Callable[..., None], Entry] = {}
        self._packer = Packer()
        self._temporary = functools.cache(self.matrix)  # For what no operation needs after the next.
        self._operations: list[tuple[int | Tensor | None, ...]] = []
        self._scratch_floats = PRODUCT_ROWS * STRIP

    def matrix(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        """Rows are padded, so that kernels can read and write whole strips and groups."""
        stride = width + -width % LONGEST_GROUP + STRIP
        return self.device.zeros((rows, stride), dtype)[:, :width]

    def pack(self, weights: Sequence[Matrix], biases: Sequence[Tensor], gated: bool = False) -> Linear:
        return self._packer.pack(weights, biases, gated)

    def cache(self, blocks: int, heads: Heads) -> Tensor:
        return self.device.zeros((blocks, heads.kv, 2, BLOCK_SIZE * attention.padded_size(heads)), torch.float16)

    def span_tokens(self, heads: Heads) -> int:
        return attention.span_tokens(heads)

    def buckets(self, most_tokens: int) -> list[int]:
        """Padding costs nothing here, so one recording serves every step."""
        return [most_tokens]

    def record(self, operations: Callable[[], None]) -> Replay:
        operations()
        recorded, self._operations = self._operations, []
        words = np.zeros((len(recorded), program.WORDS), np.int64)
        for row, operation in zip(words, recorded, strict=True):
            row[: len(operation)] = [word.data_ptr() if isinstance(word, Tensor) else word or 0 for word in operation]
        scratch = self.matrix(self._team.threads, self._scratch_floats, torch.float32).numpy()
        return program.Program(self._team, words, scratch, recorded)

    def progress(self) -> int:
        return self._team.progress()

    def embed(self, table: Linear, batch: Batch, out: Rows) -> None:
        self._add(
            embedding.embed, out.live, ROWWISE_ROWS, 1,
            products.describe(table), embedding.FORMATS.index(table.weight.dtype),
            batch.rows, batch.positions, *strided(batch.token_table), *strided(out.data),
        )  # fmt: skip

    def gather(self, x: Rows, index: Tensor, out: Rows) -> None:
        self._add(rowwise.gather, out.live, ROWWISE_ROWS, 1, x.data, index, *strided(out.data))

    def project(self, x: Rows, linear: Linear, out: Rows) -> None:
        bounds = products.cut_into_parts(linear.weight.shape[1], self._team.threads)
        self._add(
            products.project_kernel(linear.weight.dtype), out.live, PRODUCT_ROWS, len(bounds) - 1,
            *strided(self._operand(x, linear)), products.describe(linear), bounds, *strided(out.data),
        )  # fmt: skip

    def add_norm_project(
        self, residual: Rows, update: Rows, total: Rows, norm: Norm, linear: Linear, out: Rows
    ) -> None:
        self._add(
            rowwise.add_norm, out.live, ROWWISE_ROWS, 1,
            residual.data, update.data, *strided(total.data), linear.inputs, norm.weight, bits(norm.epsilon),
        )  # fmt: skip
        self.project(update, linear, out)

    def rotate_and_store(self, qkv: Rows, heads: Heads, rotation: Rotation, batch: Batch, cache: Tensor) -> None:
        norms: tuple[Tensor | None, Tensor | None, int] = (None, None, 0)
        if rotation.query_norm and rotation.key_norm:
            norms = (rotation.query_norm.weight, rotation.key_norm.weight, bits(rotation.key_norm.epsilon))
        self._add(
            rowwise.rotate_and_store, qkv.live, BLOCK_SIZE, heads.kv,
            *strided(qkv.data), heads.kv, heads.group, heads.size, attention.padded_size(heads),
            rotation.table, *norms, batch.rows, batch.positions, *strided(batch.block_table), cache,
        )  # fmt: skip

    def plan_attention(self, heads: Heads, batch: Batch) -> Tensor:
        """The spans are the plan: threads take them one by one."""
        return batch.spans

    def attend(self, qkv: Rows, heads: Heads, batch: Batch, plan: Tensor, cache: Tensor, out: Rows) -> None:
        self._scratch_floats = max(self._scratch_floats, attention.scratch_floats(heads))
        self._add(
            attention.attend, batch.span_count, 1, heads.kv,
            *strided(qkv.data), heads.kv, heads.group, heads.size, attention.padded_size(heads),
            heads.window or NO_WINDOW, plan, batch.span_count, batch.rows, batch.positions,
            *strided(batch.block_table), cache, *strided(out.data),
        )  # fmt: skip

    def sample(self, logits: Rows, batch: Batch, out: Tensor) -> None:
        self._scratch_floats = max(self._scratch_floats, 2 * logits.data.stride(0))
        self._add(
            sampling.sample, logits.live, 1, 1,
            *strided(logits.data), logits.data.shape[1], batch.sampling, *strided(batch.masks), batch.sample_at,
            batch.rows, batch.positions, batch.token_table, *strided(batch.bias_table), out,
        )  # fmt: skip

    def _add(
        self, kernel: Callable[..., None], live: Tensor, task_rows: int, parts: int, *arguments: int | Tensor | None
    ) -> None:
        if kernel not in self._entries:
            self._entries[kernel] = Entry(kernel)
        self._operations.append((self._entries[kernel].address, live, task_rows, parts, *arguments))

    def _operand(self, x: Rows, linear: Linear) -> Tensor:
        if linear.weight.dtype != torch.int8:
            return x.data
        rounded = self._temporary(len(x.data), linear.inputs // 2, torch.int32)
        self._add(products.round_rows, x.live, ROWWISE_ROWS, 1, *strided(x.data), linear.inputs, *strided(rounded))
        return rounded


def strided(matrix: Tensor) -> tuple[Tensor, int]:
    return matrix, matrix.stride(0)
