"""What each kind of processor offers a matrix product: its vector registers, and its dot-product instructions.

They are chosen by the processor's features and never by timing, so one kind of processor always gives the same bits.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from llvmlite import binding, ir

from chairlift.kernels.cpu.codegen.compiler import HOST_FEATURES
from chairlift.kernels.cpu.codegen.intrinsics import INT8, emit_call
from chairlift.kernels.cpu.codegen.vectors import emit_fma, emit_unpack_bfloat16


@dataclass(frozen=True)
class Arithmetic:
    """The type of both operands of a product. Sums are float32, or int32 for integers."""

    name: str
    bits: int
    integer: bool = False

    @property
    def depth(self) -> int:
        """The inputs in a 32-bit lane, all of which one instruction takes."""
        return 32 // self.bits


FLOAT32_DOT = Arithmetic("float32", bits=32)
BFLOAT16_DOT = Arithmetic("bfloat16", bits=16)
INT16_DOT = Arithmetic("int16", bits=16, integer=True)
INT8_DOT = Arithmetic("int8", bits=8, integer=True)


class Term(NamedTuple):
    """The operands of one dot-product instruction: three vectors of 32-bit lanes."""

    sums: Any
    weights: Any
    activations: Any


def emit_assembly(builder: Any, text: str, constraints: str, *operands: Any) -> Any:
    """Inline assembly, whose result has the last operand's type. LLVM does not move it past loads or other assembly."""
    signature = ir.FunctionType(operands[-1].type, [operand.type for operand in operands])
    return builder.asm(signature, text, constraints, operands, side_effect=True)


@dataclass(frozen=True)
class Dot:
    """An instruction that multiplies weights by activations, and adds each lane's products to that lane's sum.

    On x86 it is given as assembly, because LLVM would split `vpdpwssd` in two. On Arm it is an intrinsic, because
    llvmlite can only assemble for its host. With neither it is spelled out in plain LLVM, which runs anywhere.
    """

    arithmetic: Arithmetic
    mnemonic: str
    assembly: str = ""  # The result is $0, the weights are $1, and the activations $2.
    intrinsic: str = ""
    accumulates: bool = True  # If not, an addition follows, and the product needs a register until then.
    weight_offset: int = 0  # Added to each weight, for an instruction that takes only unsigned ones.

    def emit(self, builder: Any, terms: list[Term]) -> list[Any]:
        """The new sums."""
        if self.intrinsic:
            return [self._emit_intrinsic(builder, *term) for term in terms]
        if not self.assembly:
            return [self._emit_portable(builder, *term) for term in terms]
        if self.accumulates:
            return [emit_assembly(builder, self.assembly, "=v,v,v,0", w, x, sums) for sums, w, x in terms]
        # On Zen 3, two products and then two additions are 5% faster than taking turns.
        products = [emit_assembly(builder, self.assembly, "=v,v,v", w, x) for _, w, x in terms]
        return [
            emit_assembly(builder, "vpaddd $1, $0, $0", "=v,v,0", product, term.sums)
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
                left = self._unpack_integer(builder, activations, index, signed=True)
                right = self._unpack_integer(builder, weights, index, signed=not self.weight_offset)
                sums = builder.add(sums, builder.mul(left, right))
        return sums

    def _unpack_integer(self, builder: Any, lanes: Any, index: int, signed: bool) -> Any:
        """The index-th integer of each lane, widened to fill it."""
        bits = self.arithmetic.bits
        count = lanes.type.count
        on_top = builder.shl(lanes, lanes.type([32 - bits * (index + 1)] * count))
        shift_right = builder.ashr if signed else builder.lshr
        return shift_right(on_top, lanes.type([32 - bits] * count))


class BFloatType(ir.Type):  # type: ignore[misc]
    """LLVM has this type, and llvmlite does not."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BFloatType)

    def __hash__(self) -> int:
        return hash(BFloatType)

    def _to_string(self) -> str:
        return "bfloat"


@dataclass(frozen=True)
class InstructionSet:
    name: str
    features: str  # LLVM's names for what it needs.
    lanes: int  # Of 32 bits, in a register.
    registers: int  # Vector registers.
    tile_rows: int  # The most rows that the micro-kernel multiplies at once.
    constraint: str | None  # How inline assembly asks for a vector register. None if no assembly is used.
    dots: tuple[Dot, ...]

    @property
    def by_element(self) -> bool:
        """Arm's instructions can take one lane of a register for all, so it need not be broadcast first."""
        return self.constraint == "w"

    def dot(self, arithmetic: Arithmetic) -> Dot | None:
        return next((dot for dot in self.dots if dot.arithmetic == arithmetic), None)

    def portable(self) -> "InstructionSet":
        """The same layouts, tiles and arithmetic in plain LLVM, so that any host can test them."""
        dots = tuple(replace(dot, assembly="", intrinsic="") for dot in self.dots)
        return replace(self, name=f"portable {self.name}", features="", constraint=None, dots=dots)


FMA = Dot(FLOAT32_DOT, "vfmadd231ps", assembly="vfmadd231ps $2, $1, $0")
DPBF16 = Dot(BFLOAT16_DOT, "vdpbf16ps", assembly="vdpbf16ps $2, $1, $0")
# Without VNNI the one 8-bit instruction saturates, and working around that costs more than 16-bit operands do.
MADD = Dot(INT16_DOT, "vpmaddwd", assembly="vpmaddwd $2, $1, $0", accumulates=False)
VNNI = (
    Dot(INT16_DOT, "vpdpwssd", assembly="vpdpwssd $2, $1, $0"),
    Dot(INT8_DOT, "vpdpbusd", assembly="vpdpbusd $2, $1, $0", weight_offset=128),
)
VEX_VNNI = tuple(replace(dot, assembly=f"{{vex}} {dot.assembly}") for dot in VNNI)  # Their encoding without AVX-512.
FMLA = Dot(FLOAT32_DOT, "fmla")
SDOT = Dot(INT8_DOT, "sdot", intrinsic="llvm.aarch64.neon.sdot.v4i32.v16i8")
BFDOT = Dot(BFLOAT16_DOT, "bfdot", intrinsic="llvm.aarch64.neon.bfdot.v4f32.v8bf16")
binding.initialize_native_asmparser()

# The first whose features a processor has is used. Only AMD has SSE4a: Intel's `vdpbf16ps` is no faster than float32.
INSTRUCTION_SETS = (
    InstructionSet(
        name="AVX-512 BF16",
        features="avx512bw avx512vnni avx512bf16 sse4a",
        lanes=16,
        registers=32,
        tile_rows=12,
        constraint="v",
        dots=(FMA, *VNNI, DPBF16),
    ),
    InstructionSet(
        name="AVX-512 VNNI",
        features="avx512bw avx512vnni",
        lanes=16,
        registers=32,
        tile_rows=12,
        constraint="v",
        dots=(FMA, *VNNI),
    ),
    InstructionSet(
        name="AVX-512", features="avx512bw", lanes=16, registers=32, tile_rows=12, constraint="v", dots=(FMA, MADD)
    ),
    InstructionSet(
        name="AVX-VNNI",
        features="avx2 fma avxvnni",
        lanes=8,
        registers=16,
        tile_rows=6,
        constraint="x",
        dots=(FMA, *VEX_VNNI),
    ),
    InstructionSet(
        name="AVX2", features="avx2 fma", lanes=8, registers=16, tile_rows=6, constraint="x", dots=(FMA, MADD)
    ),
    InstructionSet(
        name="NEON BF16",
        features="neon dotprod bf16",
        lanes=4,
        registers=32,
        tile_rows=6,
        constraint="w",
        dots=(FMLA, SDOT, BFDOT),
    ),
    InstructionSet(
        name="NEON DotProd",
        features="neon dotprod",
        lanes=4,
        registers=32,
        tile_rows=6,
        constraint="w",
        dots=(FMLA, SDOT),
    ),
    InstructionSet(name="NEON", features="neon", lanes=4, registers=32, tile_rows=6, constraint="w", dots=(FMLA,)),
    InstructionSet(
        name="Plain LLVM",
        features="",
        lanes=4,
        registers=16,
        tile_rows=2,
        constraint=None,
        dots=(Dot(FLOAT32_DOT, "fma"),),
    ),
)


def instructions_for(features: str) -> InstructionSet:
    """`features` is in LLVM's form: "+avx2,-avx512f"."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return next(each for each in INSTRUCTION_SETS if present.issuperset(each.features.split()))


def host_instructions() -> InstructionSet:
    return instructions_for(HOST_FEATURES)
