"""Describes a matrix product (GEMM) to the code generator. `layouts.py` defines the terms.

A panel is 32 columns of the weights. A tile is the outputs that the micro-kernel sums in registers at once: a few rows
of a panel, or of half a panel. A weight is split into planes, which are read side by side, one K step at a time.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from chairlift.kernels.cpu.codegen.decoded_weights import Decoding
from chairlift.kernels.cpu.codegen.instructions import INT8_DOT, InstructionSet
from chairlift.kernels.cpu.layouts import HALF_PANEL, PANEL, Layout

# Sums of 8-bit products are scaled every 32 inputs. The processor overlaps the scaling with the next products only if
# the tile has few rows: on Zen 5, tiles of 6 rows are about 17% faster than tiles of 12.
MAX_8_BIT_ROWS = 6
SPARE_REGISTERS = 6  # What decoding weights and scaling sums need, besides the registers of sums, outputs and operands.


@dataclass(frozen=True)
class Gemm:
    """What is known at compile time about the product of some rows with one panel."""

    instructions: InstructionSet
    layout: Layout
    x_row_bytes: int
    out_stride: int
    decoding: Decoding = Decoding.ALONE

    @property
    def name(self) -> str:
        return f"{self.instructions.name}_{self.layout.name}_{self.x_row_bytes}_{self.out_stride}"

    @property
    def tile_rows(self) -> int:
        """The most rows in a tile."""
        layout = self.layout
        if layout.arithmetic.bits != 8:
            return self.instructions.tile_rows
        # If each 16 weights have their own offset, as in Q2_K, a tile with the most rows would spill a register on Arm.
        would_spill = self.instructions.multiplies_by_lane and layout.format.offset != "none" and layout.sum_group == 16
        return min(self.instructions.tile_rows, MAX_8_BIT_ROWS - 1 if would_spill else MAX_8_BIT_ROWS)

    @property
    def can_share_decoding(self) -> bool:
        """Whether many rows should decode the weights only once. That has been timed only with AVX-512 VNNI."""
        return self.layout.format.is_coded and self.layout.arithmetic == INT8_DOT and self.instructions.lanes == 16

    def tile_width(self, rows: int) -> int:
        """The columns in a tile. If a whole panel would need too many registers, the panel is taken in two halves."""
        registers_across = PANEL // self.instructions.lanes
        sums = rows * registers_across
        held_operands = min(rows, registers_across)
        temporaries = 1 if self.layout.dot.accumulates else max(2, held_operands)
        masks = 1 if self.layout.format.name == "float8" or self.layout.format.is_coded else 0
        needed = sums + held_operands + temporaries + masks
        return PANEL if needed <= self.instructions.registers else HALF_PANEL

    def holds_outputs(self, rows: int) -> bool:
        """Whether a tile's outputs fit in registers beside its sums, while one sum group after another is added."""
        registers_across = self.tile_width(rows) // self.instructions.lanes
        needed = 2 * rows * registers_across + min(rows, registers_across) + SPARE_REGISTERS
        return bool(self.layout.format.group) and needed <= self.instructions.registers


class MicroKernelOperands(NamedTuple):
    """The micro-kernel's run-time arguments, as LLVM values."""

    x: Any
    weights: Any  # The address of the first K step, in the first plane.
    plane_bytes: Any  # The distance from one plane to the next.
    k_steps: Any
    scales: Any  # The address of the panel's coefficients, if the format has scales.
    out: Any
    prefetch: Any  # Where prefetching starts, in the first plane.
    prefetch_step: Any  # The bytes by which prefetching advances for each K step.
    decoded: Any  # The buffer of `decoded_weights.py`. A tile that decodes for itself ignores it.
