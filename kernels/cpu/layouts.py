"""How the operands of a matrix product lie in memory, and the terms for their parts.

The product is out[rows, N] = x[rows, K] @ weights[K, N]. So a weight's outputs are its columns, and its inputs run
along K.

panel       32 columns of the weights. The micro-kernel multiplies a few rows by one panel, and walks along K.
K step      The inputs that fill 8 bytes of a column, which are two words of 32 bits. A panel's K step is four cache
            lines. Each cache line holds one of the two words, for 16 columns.
plane       The four cache lines of a K step lie far apart, each in its own quarter of the weight, because a core
            reads memory a third faster as four sequential streams than as one. Such a quarter is a plane, and a
            packed weight is [planes, panels, K steps, cache line].
element     The inputs of one column that lie side by side in a cache line, because one instruction takes them
            together. An element takes 32, 16 or 8 bits.
code        A stored weight of 2 to 6 bits. Codes of b bits take b planes, and have 16 inputs in a K step.
level       The integer that a stored weight stands for, before any scale or zero point is applied.
sum group   The inputs whose products are summed before any scale is applied. Activations are quantized in these groups.
record      The coefficients, such as scales, that 32 columns have for one sum group. A panel's records lie end to end.
section     The longest range of inputs that share a coefficient, such as the 256 whose scales share a second scale.
header      The coefficients that cover more than one sum group. A section's header comes before the section's records.
K block     1024 inputs. A panel's K block stays in the processor's cache while all rows pass over it.
packed row  One K block of one row of x, in the type that the instruction takes. Metadata for each sum group
            follows. Activations are [K blocks, rows, packed row], so the micro-kernel finds its rows in one place.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from chairlift.kernels.cpu.codegen.cache import short_hash
from chairlift.kernels.cpu.codegen.compiler import also_compiled, inlined
from chairlift.kernels.cpu.codegen.instructions import (
    BFLOAT16_DOT,
    FLOAT32_DOT,
    INT8_DOT,
    INT16_DOT,
    SHORT_INT8_DOT,
    Arithmetic,
    Dot,
    InstructionSet,
)
from chairlift.kernels.cpu.codegen.signature import Longs
from chairlift.kernels.interface import Linear
from chairlift.kernels.weight_format import BFLOAT16, FIXED_POINT, FLOAT16, LARGEST_INT8, WeightFormat, ceil_div

PANEL = 32
HALF_PANEL = PANEL // 2
PLANES = 4  # For weights of 8 bits or more.
K_BLOCK = 1024  # Every quantization group divides it.
K_ALIGNMENT = 32  # A matrix's inputs are padded to a multiple of this.
STEP_WORDS = 2  # The 32-bit words that one column has in a K step.
WORD_BYTES = 4
FLOAT_BYTES = 4
CACHE_LINE = 64
# A plane's size is often a power of two. This gap between planes keeps a K step's cache lines in different cache sets.
PLANE_GAP = 9 * CACHE_LINE
DOTS_PER_ITERATION = 4  # The dot-product instructions that each sum gets in one iteration of the inner loop.

CODED_STEP_INPUTS = CACHE_LINE * 8 // PANEL  # A cache line has one bit for each code of a K step.
LONGEST_CODED_SUM = 32  # A longer sum group would overflow 16-bit sums, and would round activations more coarsely.
LARGEST_INT16 = 32767

# A packed row's metadata is four arrays, in this order. Each array has a 32-bit word for each sum group.
X_SCALE = 0  # float32: the activations' scale. With `Layout.sums_in_mantissa`, the float that the sums start from.
SUM_START = 1  # int32, or two int16: the initial value of the group's sums, which subtracts `Layout.centre`.
SUM_SHIFT = 2  # float32: added to the scaled sums, to undo `Layout.weight_offset - Layout.centre`.
X_TOTAL = 3  # float32: the sum of the activations, by which a minimum is multiplied.
METADATA_ARRAYS = 4
# With `Layout.multiplies_minimums_by_dot`, a section's eight `X_TOTAL`s become 16-bit integers, in these words.
TOTALS_HIGH_BYTES = 0  # Two words of int8.
TOTALS_LOW_BYTES = 2  # Two words of int8.
TOTALS_EMPTY_SUM = 4  # float32: as `X_SCALE` is with `Layout.sums_in_mantissa`.
TOTALS_SUM_START = 5  # int32: the bits of that float, without their lowest byte, which is zero.

# A descriptor is an array of int64 that tells a kernel about a packed weight. These are its entries.
WEIGHT_ADDRESS = 0
PANELS = 1
K_STEPS = 2
SCALES_ADDRESS = 3  # The address of the panels' headers and records, or zero if the format has no scales.
PANEL_SCALE_BYTES = 4  # The size of one panel's headers and records.
BIAS_ADDRESS = 5  # Zero if there is no bias.
GATE_ACTIVATION = 6  # Zero if the projection is not gated.
PLANE_BYTES = 7  # The distance from one plane to the next.


def descriptor_of(linear: Linear) -> Tensor:
    _, panels, k_steps, _ = linear.weight.shape
    entries = {
        WEIGHT_ADDRESS: linear.weight.data_ptr(),
        PANELS: panels,
        K_STEPS: k_steps,
        SCALES_ADDRESS: 0 if linear.scales is None else linear.scales.data_ptr(),
        PANEL_SCALE_BYTES: 0 if linear.scales is None else linear.scales[0].nbytes,
        BIAS_ADDRESS: 0 if linear.bias is None else linear.bias.data_ptr(),
        GATE_ACTIVATION: linear.gate_activation,
        PLANE_BYTES: linear.weight.stride(0),
    }
    return torch.tensor([entries[index] for index in range(len(entries))])


@also_compiled
def plane_of(word: int, column: int) -> int:
    """The plane that holds this word of a panel's column."""
    return 2 * (word % STEP_WORDS) + column // HALF_PANEL


@also_compiled
def place_in_line(element: int, column: int) -> int:
    """The index in the cache line, counted in elements, of the given element of a column's word."""
    return element * HALF_PANEL + column % HALF_PANEL


@inlined
def line_address(weight: Longs, plane: int, panel: int, k_step: int) -> int:
    """The address of a K step's cache line in one plane. `weight` is a descriptor."""
    within_plane = (panel * weight[K_STEPS] + k_step) * CACHE_LINE
    address: int = weight[WEIGHT_ADDRESS] + plane * weight[PLANE_BYTES] + within_plane
    return address


@inlined
def scales_address(weight: Longs, panel: int) -> int:
    address: int = weight[SCALES_ADDRESS] + panel * weight[PANEL_SCALE_BYTES]
    return address


class RecordLayout(NamedTuple):
    """The layout of a record or a header: the first coefficient for all 32 columns, then the second, and so on."""

    starts: dict[str, int]  # The byte offset of each coefficient, by its name.
    size: int

    @classmethod
    def of(cls, dtypes: dict[str, torch.dtype]) -> "RecordLayout":
        starts = {}
        size = 0
        for name, dtype in dtypes.items():
            starts[name] = size
            size += PANEL * dtype.itemsize
        return cls(starts, size)


@dataclass(frozen=True)
class Layout:
    """A weight format, arranged for the instruction that multiplies it."""

    format: WeightFormat
    dot: Dot

    @property
    def planes(self) -> int:
        return self.format.bits if self.format.is_coded else PLANES

    @property
    def name(self) -> str:
        """Names the kernels that are compiled for this layout. No two formats get the same name."""
        return f"{self.format.name}_{self.format.group}_{short_hash(repr(self.format).encode())}_{self.dot.mnemonic}"

    @property
    def arithmetic(self) -> Arithmetic:
        return self.dot.arithmetic

    @property
    def element_inputs(self) -> int:
        """The inputs in an element. bfloat16 is always in pairs, which convert fastest. Unused for codes."""
        return 2 if self.format == BFLOAT16 else self.arithmetic.depth

    @property
    def element_bytes(self) -> int:
        return self.element_inputs * self.format.bits // 8

    @property
    def step_inputs(self) -> int:
        return CODED_STEP_INPUTS if self.format.is_coded else STEP_WORDS * WORD_BYTES * 8 // self.format.bits

    @property
    def unrolled_steps(self) -> int:
        """The K steps in one iteration of the inner loop."""
        if self.arithmetic == SHORT_INT8_DOT:  # Unroll a whole sum group, so its first product needs no addition.
            return self.sum_group // self.step_inputs
        return max(1, DOTS_PER_ITERATION * self.arithmetic.depth // self.step_inputs)

    @property
    def sum_group(self) -> int:
        """The inputs in a sum group, or zero if the format has no scales."""
        return sum_group_of(self.format)

    @property
    def section(self) -> int:
        return max((each.inputs for each in self.format.coefficients.values()), default=K_BLOCK)

    @property
    def header(self) -> RecordLayout:
        coefficients = self.format.coefficients.items()
        dtypes = {name: each.dtype for name, each in coefficients if each.inputs > self.sum_group}
        if self.format.has_six_bit_coefficients:  # See `minimums.py`.
            dtypes["minimums"] = torch.int32
        return RecordLayout.of(dtypes)

    @property
    def record(self) -> RecordLayout:
        coefficients = self.format.coefficients.items()
        return RecordLayout.of({name: each.dtype for name, each in coefficients if name not in self.header.starts})

    @property
    def section_bytes(self) -> int:
        return self.header.size + self.section // self.sum_group * self.record.size if self.sum_group else 0

    @property
    def has_minimums_in_groups(self) -> bool:
        """Whether a minimum or zero point is applied after each sum group. Six-bit minimums are applied later."""
        return self.format.offset != "none" and not self.format.has_six_bit_coefficients

    @property
    def weight_offset(self) -> int:
        """A constant that is added to each level before an 8-bit instruction multiplies it.

        The offset is needed if the instruction takes unsigned weights. It also saves decoding a code that has no table,
        because the code then equals its level plus the offset.
        """
        is_code_without_table = self.format.is_coded and not self.format.table
        if self.arithmetic.bits == 8 and (self.dot.unsigned_weights or is_code_without_table):
            return -min(self.format.levels)
        return 0

    @property
    def centre(self) -> int:
        """A constant that is in effect subtracted from each weight: sums start from -centre * sum(activations).

        With 32-bit sums that costs nothing, and undoes `weight_offset`. With 16-bit sums it costs an addition, so it is
        done only if the final sums would overflow otherwise. Partial sums may wrap around, which does no harm.
        """
        if self.arithmetic != SHORT_INT8_DOT:
            return self.weight_offset
        level_range = level_span(self.format)
        return 0 if fits_short_sums(level_range, self.sum_group) else ceil_div(level_range, 2)

    @property
    def sums_in_mantissa(self) -> bool:
        """Whether the integer sums are made in the low bits of a float32, whose exponent is the activations' scale.

        A subtraction then does the work of a conversion and a multiplication. But that scale must be a power of two,
        which costs activations half a bit. So it is only done for codes, whose own error is far larger.
        """
        return self.arithmetic == INT8_DOT and self.format.is_coded

    @property
    def multiplies_minimums_by_dot(self) -> bool:
        """Whether the 8-bit instruction applies a section's minimums, in five multiplications instead of eight."""
        return self.sums_in_mantissa and self.format.has_six_bit_coefficients

    @property
    def scales_in_integers(self) -> bool:
        """Whether the instruction that widens 16-bit sums also multiplies them by their integer scale, at no cost.

        The super-scale is then applied once, to the total of a section. The sums must need no other correction.
        """
        has_integer_scales = self.format.super_dtype is not None and self.format.scale_dtype == torch.int8
        needs_correction = self.has_minimums_in_groups or self.centre != self.weight_offset
        return self.arithmetic == SHORT_INT8_DOT and has_integer_scales and not needs_correction

    def locate(self, input_index: int, column: int) -> tuple[int, int]:
        """Where one weight of a K step lies: its plane, and the byte offset of its element in the cache line."""
        word, within_word = divmod(input_index, self.step_inputs // STEP_WORDS)
        element = within_word // self.element_inputs
        return plane_of(word, column), place_in_line(element, column) * self.element_bytes

    def metadata_offset(self, array: int) -> int:
        """The byte of a packed row at which one of its metadata arrays starts."""
        groups = K_BLOCK // self.sum_group if self.sum_group else 0
        return K_BLOCK * self.arithmetic.bits // 8 + array * groups * WORD_BYTES

    @property
    def packed_row_bytes(self) -> int:
        """The size is an odd number of cache lines, so that rows fall in different cache sets."""
        lines = ceil_div(self.metadata_offset(METADATA_ARRAYS), CACHE_LINE)
        return (lines | 1) * CACHE_LINE


def sum_group_of(stored: WeightFormat) -> int:
    return min(stored.group, LONGEST_CODED_SUM) if stored.is_coded else stored.group


def level_span(stored: WeightFormat) -> int:
    return max(stored.levels) - min(stored.levels)


def fits_short_sums(largest_weight: int, sum_group: int) -> bool:
    """Whether a sum group's products fit in 16-bit sums. A 32-bit SIMD lane has two sums, each of half the products."""
    return largest_weight * LARGEST_INT8 * sum_group // 2 <= LARGEST_INT16


def choose_layout(weights: WeightFormat, instructions: InstructionSet, exact: bool = False) -> Layout:
    """The fastest layout for weights of this format. If `exact`, activations stay float32."""
    choices = [] if exact else narrow_choices(weights)
    choices.append((weights, FLOAT32_DOT))
    for stored, arithmetic in choices:
        if dot := instructions.dot(arithmetic):
            return Layout(stored, dot)
    raise ValueError(f"{instructions.name} has no float32 instruction")


def narrow_choices(weights: WeightFormat) -> list[tuple[WeightFormat, Arithmetic]]:
    """The ways to multiply these weights in fewer than 32 bits, as (stored format, arithmetic), fastest first."""
    if weights == BFLOAT16:
        return [(BFLOAT16, BFLOAT16_DOT), (FIXED_POINT, INT16_DOT)]
    if weights == FLOAT16:
        return [(FIXED_POINT, INT16_DOT)]
    if not weights.is_integer:
        return []
    if weights.bits > 8:
        return [(weights, INT16_DOT)]
    if fits_short_sums(ceil_div(level_span(weights), 2), sum_group_of(weights)):
        return [(weights, INT8_DOT), (weights, SHORT_INT8_DOT)]
    return [(weights, INT8_DOT), (weights, INT16_DOT)]
