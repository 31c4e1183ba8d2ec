"""What the sublayers of one forward pass share: the batch, the caches, the residual stream and the buffers."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from chairlift.engine.model.projections import AdaptedLinear, AnyLinear, UnfusedGate
from chairlift.kernels.interface import Batch, Kernels, Linear, Norm, Rows

# Returns a buffer for activations, given a name, a width and a dtype. The same arguments give the same buffer.
Allocator = Callable[[str, int, torch.dtype], Tensor]


class ForwardContext:
    """A context exists only while a forward pass is recorded (as a CUDA graph, on a GPU). Steps replay the recording.

    A sublayer does not add its output to the residual stream. The output stays in `residual_update`, and the
    addition is fused with the next sublayer's norm.
    """

    residual: Rows  # The residual stream, as the last `add_norm` or `add_norm_project` left it.
    _next_residual: Rows
    _spare_residual: Rows

    def __init__(
        self, kernels: Kernels, batch: Batch, caches: list[Tensor], allocate: Allocator, embeddings: Rows
    ) -> None:
        self.kernels = kernels
        self.batch = batch
        self.caches = caches
        # Layers whose heads have the same shape, and whose caches are in the same group, share one plan.
        self.attention_plan = functools.cache(
            lambda heads, cache_group: kernels.plan_attention(heads, batch.for_group(cache_group))
        )
        self.residual_update = embeddings  # The embeddings are the first update to a residual stream of zeros.
        self._hidden_size = embeddings.data.shape[1]
        self._has_only_sampled_rows = False
        self._use_buffers(allocate, batch.token_count)

    def buffer(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        """Scratch space. Sublayers that ask for the same name and width get the same memory."""
        data = self.allocate(name, width, dtype or self.kernels.dtype)
        return Rows(data[: len(self.batch.rows)], self._live_rows)

    def add_norm(self, norm: Norm) -> Rows:
        """Add `residual_update` to the residual stream. Return the normalized sum, in the update's buffer."""
        old_residual = self._swap_residual_buffer()
        self.kernels.add_norm(old_residual, self.residual_update, self.residual, norm)
        return self.residual_update

    def add_norm_project(self, norm: Norm, linear: AnyLinear, out: Rows | None = None) -> Rows:
        """Add `residual_update` to the residual stream, and return the projection of the normalized sum."""
        out = out or self.buffer("projected", linear.outputs)
        if isinstance(linear, Linear):
            old_residual = self._swap_residual_buffer()
            self.kernels.add_norm_project(old_residual, self.residual_update, self.residual, norm, linear, out)
        else:
            self.project(self.add_norm(norm), linear, out)
        return out

    def peek(self, norm: Norm, out: Rows) -> None:
        """Write to `out` what `add_norm` would return, and leave the residual stream and its update as they are."""
        self.copy(self.residual_update, out)
        self.kernels.add_norm(self.residual, out, self._next_residual, norm)

    def copy(self, x: Rows, out: Rows) -> None:
        """`out` may be a range of a buffer's columns. Fill ranges from the left, as a copy may write past its end."""
        self.kernels.clamp(x, -math.inf, math.inf, out)

    def project(self, x: Rows, linear: AnyLinear, out: Rows) -> None:
        if isinstance(linear, Linear):
            self.kernels.project(x, linear, out)
        elif isinstance(linear, AdaptedLinear):
            tiles = linear.sample_tiles if self._has_only_sampled_rows else linear.token_tiles
            self.project(x, linear.linear, out)
            self.kernels.add_lora(x, linear.lora, tiles, out)  # `tiles` groups the rows by their LoRA adapter.
        elif isinstance(linear, UnfusedGate):
            gates = self.buffer("gates", linear.outputs)
            self.project(x, linear.gate, gates)
            self.project(x, linear.up, out)
            self.kernels.modulate(out, gates, linear.activation)
        else:
            start = 0
            for part in linear.parts:  # Go from left to right, because a kernel may write padding past its last column.
                self.kernels.project(x, part, Rows(out.data[:, start : start + part.outputs], out.live))
                start += part.outputs

    def fill_rows(self, row: Tensor, selected: Tensor, out: Rows) -> None:
        """out[i] = row, for each i at which the int32 tensor `selected` is not negative. `row` is [1, width]."""
        at_every_index = row.expand(torch.iinfo(torch.int32).max, -1)
        self.kernels.gather(Rows(at_every_index, out.live), selected, out)

    def keep_sampled_rows(self, allocate: Allocator) -> None:
        """Continue with only the tokens whose logits are needed, in the smaller buffers that `allocate` gives."""
        residual = self.residual
        update = self.residual_update
        self._has_only_sampled_rows = True
        self._use_buffers(allocate, self.batch.sample_count)
        self.residual = self._spare_residual
        self.residual_update = self.buffer("update", self._hidden_size)
        self.kernels.gather(residual, self.batch.sample_at, self.residual)
        self.kernels.gather(update, self.batch.sample_at, self.residual_update)

    def _use_buffers(self, allocate: Allocator, live_rows: Tensor) -> None:
        self.allocate = allocate
        self._live_rows = live_rows  # A device scalar: how many rows (tokens) of each buffer are not padding.
        self.residual = self.buffer("zero", self._hidden_size, torch.float32)  # Never written, so it stays all zeros.
        self._next_residual = self.buffer("residual a", self._hidden_size, torch.float32)
        self._spare_residual = self.buffer("residual b", self._hidden_size, torch.float32)

    def _swap_residual_buffer(self) -> Rows:
        """Switch the residual stream to its other buffer, and return the old buffer. Kernels cannot add in place."""
        old_residual = self.residual
        self.residual = self._next_residual
        self._next_residual, self._spare_residual = self._spare_residual, self._next_residual
        return old_residual
