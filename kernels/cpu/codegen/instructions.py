"""What each kind of processor offers a matrix product: its vector registers, and its dot-product instructions.

Instructions are chosen by the processor's features, never by timing, so results are bit-identical from run to run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import binding, ir

from chairlift.kernels.cpu.codegen.compiler import HOST_FEATURES
from chairlift.kernels.cpu.codegen.intrinsics import INT8, INT16, INT32, emit_call
from chairlift.kernels.cpu.codegen.vectors import emit_fma, emit_unpack_bfloat16


@dataclass(frozen=True)
class Arithmetic:
    """The type of both operands of a product. Sums are float32, or integers for integers."""

    name: str
    bits: int
    integer: bool = False
    sum_bits: int = 32  # If this is 16, a 32-bit lane holds two sums, each over half of the lane's inputs.

    @property
    def depth(self) -> int:
        """The number of inputs in a 32-bit lane. One instruction multiplies all of them."""
        return 32 // self.bits


FLOAT32_DOT = Arithmetic("float32", bits=32)
BFLOAT16_DOT = Arithmetic("bfloat16", bits=16)
INT16_DOT = Arithmetic("int16", bits=16, integer=True)
INT8_DOT = Arithmetic("int8", bits=8, integer=True)
SHORT_INT8_DOT = Arithmetic("int8", bits=8, integer=True, sum_bits=16)


class Term(NamedTuple):
    """The operands of one dot-product instruction: three vectors of 32-bit lanes."""

    sums: Any  # The running sums. If they are an LLVM constant, it must be zero.
    weights: Any
    activations: Any


def emit_assembly(builder: Any, text: str, constraints: str, *operands: Any) -> Any:
    """Inline assembly, whose result has the last operand's type. LLVM does not move it past loads or other assembly."""
    signature = ir.FunctionType(operands[-1].type, [operand.type for operand in operands])
    return builder.asm(signature, text, constraints, operands, side_effect=True)


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies weights by activations, and adds each lane's products to that lane's sum.

    x86 instructions are given as assembly, because LLVM would split `vpdpwssd` in two. Arm's are intrinsics, because
    llvmlite can only assemble for its host. A `Dot` with neither is emitted as plain LLVM, which runs anywhere.
    """

    arithmetic: Arithmetic
    mnemonic: str
    assembly: str = ""  # The result is $0, the weights are $1, and the activations $2.
    intrinsic: str = ""
    accumulates: bool = True  # If false, it only multiplies, into a spare register, and a separate addition follows.
    unsigned_weights: bool = False

    def emit(self, builder: Any, terms: list[Term]) -> list[Any]:
        """Emit the instruction for each term, and return the new sums."""
        if self.intrinsic:
            return [self._emit_intrinsic(builder, *term) for term in terms]
        if not self.assembly:
            return [self._emit_portable(builder, *term) for term in terms]
        if self.accumulates:
            return [emit_assembly(builder, self.assembly, "=v,v,v,0", w, x, sums) for sums, w, x in terms]
        # On Zen 3, two products and then two additions are 5% faster than alternating them.
        products = [emit_assembly(builder, self.assembly, "=v,v,v", w, x) for _, w, x in terms]
        if all(isinstance(term.sums, ir.Constant) for term in terms):
            return products
        addition = "vpaddw $1, $0, $0" if self.arithmetic.sum_bits == 16 else "vpaddd $1, $0, $0"
        return [
            emit_assembly(builder, addition, "=v,v,0", product, term.sums)
            for product, term in zip(products, terms, strict=True)
        ]

    def _emit_intrinsic(self, builder: Any, sums: Any, weights: Any, activations: Any) -> Any:
        element = INT8 if self.arithmetic.integer else BFloatType()
        factors = ir.VectorType(element, sums.type.count * self.arithmetic.depth)
        operands = [builder.bitcast(each, factors) for each in (weights, activations)]
        return emit_call(builder, self.intrinsic, sums.type, sums, *operands)

    def _emit_portable(self, builder: Any, sums: Any, weights: Any, activations: Any) -> Any:
        activations = builder.bitcast(activations, weights.type)
        if self.arithmetic == FLOAT32_DOT:
            return emit_fma(builder, builder.bitcast(activations, sums.type), builder.bitcast(weights, sums.type), sums)
        for index in reversed(range(self.arithmetic.depth)):
            if self.arithmetic == BFLOAT16_DOT:
                left, right = (emit_unpack_bfloat16(builder, each, index) for each in (activations, weights))
                sums = emit_fma(builder, left, right, sums)
            else:
                left = unpack_integer(builder, activations, self.arithmetic.bits, index)
                right = unpack_integer(builder, weights, self.arithmetic.bits, index, signed=not self.unsigned_weights)
                sums = self._add_product(builder, sums, builder.mul(left, right), index)
        return sums

    def _add_product(self, builder: Any, sums: Any, product: Any, index: int) -> Any:
        if self.arithmetic.sum_bits == 32:
            return builder.add(sums, product)
        if index < self.arithmetic.depth // 2:
            in_its_half = builder.and_(product, product.type(0xFFFF))
        else:
            in_its_half = builder.shl(product, product.type(16))
        # The addition is 16 bits wide, so that no carry passes between the halves of a lane.
        total = builder.add(as_vector_of(builder, sums, INT16), as_vector_of(builder, in_its_half, INT16))
        return builder.bitcast(total, sums.type)


def as_vector_of(builder: Any, vector: Any, element: Any) -> Any:
    """The same bits, cut into integers of another width."""
    count = vector.type.count * vector.type.element.width // element.width
    return builder.bitcast(vector, ir.VectorType(element, count))


def unpack_integer(builder: Any, lanes: Any, bits: int, index: int, signed: bool = True) -> Any:
    """The index-th integer of this many bits in each lane, widened to fill it."""
    width = lanes.type.element.width
    in_top_bits = builder.shl(lanes, lanes.type(width - bits * (index + 1)))
    shift_right = builder.ashr if signed else builder.lshr
    return shift_right(in_top_bits, lanes.type(width - bits))


class BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat type, which llvmlite lacks."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)

    def _to_string(self) -> str:
        return "bfloat"


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: str  # The processor features that it needs, by LLVM's names.
    lanes: int  # The 32-bit lanes in a vector register.
    registers: int  # The number of vector registers.
    tile_rows: int  # The most rows of activations that a matrix product's inner loop multiplies at once.
    constraint: str | None  # How inline assembly asks for a vector register. None if no assembly is used.
    dots: tuple[Dot, ...]

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether an instruction can multiply by one lane of a register, as on Arm, which saves a broadcast."""
        return self.constraint == "w"

    def dot(self, arithmetic: Arithmetic) -> Dot | None:
        return next((dot for dot in self.dots if dot.arithmetic == arithmetic), None)

    def portable(self) -> "InstructionSet":
        """The same layouts, tiles and arithmetic in plain LLVM, so that any host can test them."""
        dots = tuple(replace(dot, assembly="", intrinsic="") for dot in self.dots)
        return replace(self, name=f"portable {self.name}", features="", constraint=None, dots=dots)

    def emit_add_pairs(self, builder: Any, sums: Any, factors: Any) -> Any:
        """Multiply 16-bit sums by `factors`, a vector of int16, and add the two products in each 32-bit lane."""
        if self.constraint:
            return emit_call(
                builder, MULTIPLY_PAIRS[self.lanes], sums.type, as_vector_of(builder, sums, INT16), factors
            )
        operands = (sums, as_vector_of(builder, factors, INT32))
        products = [builder.mul(*(unpack_integer(builder, each, 16, half) for each in operands)) for half in (0, 1)]
        return builder.add(*products)

    def emit_look_up(
        self, builder: Any, table: Sequence[int], indices: Any, read_constant: Callable[[Any], Any]
    ) -> Any:
        """Replace each byte of `indices` by that entry of the table, which has 4, 8 or 16 entries."""
        if self.constraint:
            repeated = indices.type([*table] * (indices.type.count // len(table)))
            return emit_call(builder, LOOK_UP[self.lanes], indices.type, read_constant(repeated), indices)
        choices = [indices.type(entry) for entry in table]
        for bit in (2**power for power in range(len(table).bit_length() - 1)):
            is_set = builder.icmp_unsigned("!=", builder.and_(indices, indices.type(bit)), indices.type(0))
            choices = [builder.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
        return choices[0]


# The names of LLVM's intrinsics, by the number of lanes in a register.
MULTIPLY_PAIRS = {8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}
LOOK_UP = {4: "llvm.aarch64.neon.tbl1.v16i8", 8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}

FMA = Dot(FLOAT32_DOT, "vfmadd231ps", assembly="vfmadd231ps $2, $1, $0")
DPBF16 = Dot(BFLOAT16_DOT, "vdpbf16ps", assembly="vdpbf16ps $2, $1, $0")
# Without VNNI the only 8-bit instruction has 16-bit sums. Only low-bit weights can use it without overflowing them.
MADD = (
    Dot(INT16_DOT, "vpmaddwd", assembly="vpmaddwd $2, $1, $0", accumulates=False),
    Dot(SHORT_INT8_DOT, "vpmaddubsw", assembly="vpmaddubsw $2, $1, $0", accumulates=False, unsigned_weights=True),
)
VNNI = (
    Dot(INT16_DOT, "vpdpwssd", assembly="vpdpwssd $2, $1, $0"),
    Dot(INT8_DOT, "vpdpbusd", assembly="vpdpbusd $2, $1, $0", unsigned_weights=True),
)
VEX_VNNI = tuple(replace(dot, assembly=f"{{vex}} {dot.assembly}") for dot in VNNI)  # VNNI without AVX-512.
FMLA = Dot(FLOAT32_DOT, "fmla")
SDOT = Dot(INT8_DOT, "sdot", intrinsic="llvm.aarch64.neon.sdot.v4i32.v16i8")
BFDOT = Dot(BFLOAT16_DOT, "bfdot", intrinsic="llvm.aarch64.neon.bfdot.v4f32.v8bf16")
PLAIN_FMA = Dot(FLOAT32_DOT, "fma")
binding.initialize_native_asmparser()

AVX512 = InstructionSet("AVX-512", "avx512bw", lanes=16, registers=32, tile_rows=12, constraint="v", dots=(FMA, *MADD))
AVX2 = InstructionSet("AVX2", "avx2 fma", lanes=8, registers=16, tile_rows=6, constraint="x", dots=(FMA, *MADD))
NEON = InstructionSet("NEON", "neon", lanes=4, registers=32, tile_rows=6, constraint="w", dots=(FMLA,))

# A processor gets the first set whose features it has. The first set asks for SSE4a, which only AMD has, because
# Intel's `vdpbf16ps` is no faster than float32.
INSTRUCTION_SETS = (
    replace(AVX512, name="AVX-512 BF16", features="avx512bw avx512vnni avx512bf16 sse4a", dots=(FMA, *VNNI, DPBF16)),
    replace(AVX512, name="AVX-512 VNNI", features="avx512bw avx512vnni", dots=(FMA, *VNNI)),
    AVX512,
    replace(AVX2, name="AVX-VNNI", features="avx2 fma avxvnni", dots=(FMA, *VEX_VNNI)),
    AVX2,
    replace(NEON, name="NEON BF16", features="neon dotprod bf16", dots=(FMLA, SDOT, BFDOT)),
    replace(NEON, name="NEON DotProd", features="neon dotprod", dots=(FMLA, SDOT)),
    NEON,
    InstructionSet("Plain LLVM", "", lanes=4, registers=16, tile_rows=2, constraint=None, dots=(PLAIN_FMA,)),
)


def instructions_for(features: str) -> InstructionSet:
    """`features` is in LLVM's form: "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(each for each in INSTRUCTION_SETS if present.issuperset(each.features.split()))


def host_instructions() -> InstructionSet:
    return instructions_for(HOST_FEATURES)
