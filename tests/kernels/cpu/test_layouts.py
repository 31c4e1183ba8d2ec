"""Every layout and tile of the CPU's products: this host's own, and other processors' through their portable forms."""

import functools

import pytest
import torch

from chairlift.engine.messages import NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.kernels.cpu.codegen.instructions import host_instructions
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.cpu.layouts import choose_layout
from chairlift.kernels.interface import SILU, Rows
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import BFLOAT16, FLOAT16, INT4, INT5, INT6, INT8, WeightFormat
from tests.support import oracle
from tests.support.assembly import instructions_of
from tests.support.steps import buffers_for, rows_of, run
from tests.support.weights import QUANTIZED, random_weight

FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
INPUTS = 1100  # More than one K block, with a short last group.
OTHERS = [
    ("znver3", BFLOAT16), ("znver3", INT8), ("znver5", BFLOAT16), ("znver5", FLOAT16), ("znver5", INT8),
    ("znver5", FLOAT8), ("skylake-avx512", INT8), ("alderlake", INT8), ("neoverse-v1", BFLOAT16), ("neoverse-v1", INT8),
    ("neoverse-n1", BFLOAT16),
]  # fmt: skip
FROM_FILES = [
    *(("host", name) for name in ("Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "MXFP4", "NVFP4", "AWQ", "GPTQ-8")),
    *(("host", name) for name in ("Q2_K", "IQ2_S")),
    *(("znver3", name) for name in ("Q4_K", "Q5_K", "Q6_K")),
    ("znver3", "IQ2_S"),
    ("alderlake", "IQ4_NL"),
    ("neoverse-n1", "Q4_K"),
    ("neoverse-n1", "Q6_K"),
]
CASES = [
    *(pytest.param(("host", each), id=f"host-{each.name}") for each in (BFLOAT16, FLOAT16, INT8, FLOAT8)),
    pytest.param(("host", QUANTIZED["Q4_0"]), id="host-Q4_0"),
    *(pytest.param(case, id=f"{case[0]}-{case[1].name}", marks=pytest.mark.slow) for case in OTHERS),
    *(pytest.param((on, QUANTIZED[name]), id=f"{on}-{name}", marks=pytest.mark.slow) for on, name in FROM_FILES),
]


class Case:
    def __init__(self, instructions, stored):
        self.kernels = kernel_set(instructions)
        self.stored = stored
        self.layout = choose_layout(stored, instructions)
        self.arithmetic = self.layout.arithmetic.name

    def weight(self, matrix):
        if self.stored == FLOAT8:
            scales = 0.5 + torch.rand(len(matrix), -(-matrix.shape[1] // FLOAT8.group))
            return Weight(FLOAT8, (30 * matrix).to(FLOAT8.dtype), scales / 30)
        if self.stored in QUANTIZED.values():
            return random_weight(self.stored, *matrix.shape)
        return Weight.dense(matrix).convert(self.stored)

    def quantized(self, x):
        """What the arithmetic makes of the activations, unless that is within the tolerance."""
        if self.arithmetic == "int8":
            group = self.layout.sum_group
            groups = torch.nn.functional.pad(x, (0, -x.shape[1] % group)).unflatten(1, (-1, group))
            scales = groups.abs().amax(-1, keepdim=True) * torch.tensor(1 / 127)
            if self.layout.sums_in_mantissa:
                scales = scales.log2().ceil().exp2()
            return ((groups * (1 / scales)).round() * scales).flatten(1)[:, : x.shape[1]]
        return x.bfloat16() if self.arithmetic == "bfloat16" else x

    @property
    def tolerance(self):
        """For outputs near 1. Fixed point errs by 2e-4 on average, where bfloat16 activations would by 2e-3."""
        return 1e-3 if self.arithmetic == "int16" else 2e-5

    def project(self, x, linear):
        out = rows_of(self.kernels, torch.full((len(x) + 1, linear.outputs), 7.0), live=len(x))
        run(self.kernels, self.kernels.project, rows_of(self.kernels, x), linear, out)
        assert (out.data[-1] == 7).all()
        return out.data[:-1]


@functools.cache
def kernel_set(instructions):
    return CpuKernels(instructions=instructions)


def case_for(processor, stored):
    return Case(host_instructions() if processor == "host" else instructions_of(processor).portable(), stored)


@pytest.fixture(params=CASES)
def case(request):
    torch.manual_seed(0)
    return case_for(*request.param)


def test_a_product_matches_torch_and_gives_a_row_the_same_bits_at_every_row_count(case):
    weights = [case.weight(torch.randn(count, INPUTS) / INPUTS**0.5) for count in (70, 30)]
    linear = case.kernels.pack(weights, [])
    x = torch.randn(200, INPUTS)
    whole = case.project(x, linear)
    expected = oracle.linear(case.quantized(x), [each.dequantize() for each in weights], [], gated=False)
    torch.testing.assert_close(whole.double(), expected, atol=case.tolerance, rtol=0)
    for count in [*range(1, 15), 25, 97]:
        assert torch.equal(case.project(x[-count:], linear), whole[-count:])


def test_a_packed_weight_takes_only_the_bytes_of_its_format(case):
    linear = case.kernels.pack([case.weight(torch.randn(64, 512))], [])
    coefficient_bytes = 0 if linear.scales is None else linear.scales.nbytes
    assert linear.weight.nbytes + coefficient_bytes <= 1.01 * 64 * 512 * case.stored.bytes_per_weight


def test_a_gated_product_with_biases_matches_torch(case):
    weights = [case.weight(torch.randn(50, 70) / 9) for _ in range(2)]
    biases = list(torch.randn(2, 50))
    x = torch.randn(7, 70)
    expected = oracle.linear(case.quantized(x), [each.dequantize() for each in weights], biases, gated=True)
    actual = case.project(x, case.kernels.pack(weights, biases, SILU))
    torch.testing.assert_close(actual.double(), expected, atol=4 * case.tolerance, rtol=0)


@pytest.mark.parametrize("size", [1e-6, 1, 1e6])
def test_integer_sums_cannot_overflow_when_a_row_is_parallel_to_a_column(case, size):
    directions = [torch.ones(512), -torch.ones(512), torch.eye(512)[3], torch.arange(512) % 256 < 4, torch.randn(512)]
    weight = case.weight(torch.stack(directions) * 0.999)
    x = size * weight.dequantize().float()
    expected = x.double() @ weight.dequantize().double().T
    actual = case.project(x, case.kernels.pack([weight], []))
    torch.testing.assert_close(actual.diagonal().double(), expected.diagonal(), rtol=0.01, atol=0)


def test_short_sums_cannot_overflow_with_the_largest_codes_and_activations(case):
    weight = case.weight(torch.randn(2, 256)).unpacked()
    if case.stored.is_coded:
        levels = torch.tensor(case.stored.levels)
        weight.values[0] = levels.argmin()
        weight.values[1] = levels.argmax()
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    expected = x.double() @ weight.dequantize().double().T
    actual = case.project(x, case.kernels.pack([weight], []))
    torch.testing.assert_close(actual.double(), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize("processor", ["host", "znver3", "neoverse-n1"])
def test_six_bit_minimums_keep_their_whole_range_and_survive_an_outlier_among_the_activations(processor):
    torch.manual_seed(0)
    case = case_for(processor, QUANTIZED["Q4_K"])
    weight = random_weight(case.stored, 64, 512)
    for coefficients in (weight.scales, weight.minimums):
        coefficients.random_(64)
        coefficients[0] = 63
    x = torch.randn(30, 512)
    x[0] = 127  # The largest totals that groups can have.
    x[1] = -127
    x[2, 40] = 10_000
    exact = weight.dequantize().double().T
    actual = case.project(x, case.kernels.pack([weight], []))
    errors = (actual - case.quantized(x).double() @ exact).abs().amax(1)
    assert (errors <= 1e-4 * x.abs().amax(1)).all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_number_that_is_not_finite_spoils_its_own_row_and_no_other(case, poison):
    linear = case.kernels.pack([case.weight(torch.randn(40, 70))], [])
    x = torch.randn(3, 70)
    x[2] = 0
    before = case.project(x, linear)
    x[1, 69] = poison
    after = case.project(x, linear)
    assert not after[1].isfinite().any()
    assert torch.equal(after[0], before[0])
    assert not after[2].any()


def embed_all(kernels, linear):
    count = linear.outputs
    buffers = buffers_for(kernels, rows=1, tokens=count, positions=count + 1)
    buffers.load(Step(1, [NewRequest(0, list(range(count)), 0, Options())], [], [], [(0, count)]))
    batch = buffers.batch(count, has_prompts=True)
    out = Rows(kernels.matrix(count, linear.inputs, torch.float32), batch.token_count)
    run(kernels, kernels.embed, linear, batch, out)
    return out.data


def test_embeddings_come_back_out_of_a_packed_weight(case):
    weight = case.weight(torch.randn(70, 300))
    actual = embed_all(case.kernels, case.kernels.pack([weight], []))
    expected = weight.dequantize().float()
    torch.testing.assert_close(actual, expected, atol=case.tolerance, rtol=0)
    if case.stored == BFLOAT16:
        assert (actual == expected).float().mean() > 0.9


@pytest.mark.parametrize(
    ("dtype", "to"),
    [
        (torch.bfloat16, INT8),
        (torch.float32, INT8),
        (torch.bfloat16, INT4),
        pytest.param(torch.float16, INT5, marks=pytest.mark.slow),
        pytest.param(torch.float32, INT6, marks=pytest.mark.slow),
    ],
)
def test_the_packer_quantizes_exactly_as_torch_does(cpu, dtype, to):
    matrix = (torch.randn(70, 300) * torch.logspace(-9, 3, 70)[:, None]).to(dtype)
    matrix[5, :64] = 0
    weight = Weight.dense(matrix)
    assert torch.equal(embed_all(cpu, cpu.pack([weight], [], to=to)), weight.convert(to).dequantize())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["AWQ", "W8A8"])
def test_a_weight_with_an_order_multiplies_each_input_by_its_own_column(cpu, name):
    weight = random_weight(QUANTIZED[name], 40, 256, order=torch.randperm(256, dtype=torch.int32))
    x = torch.randn(6, 256)
    out = rows_of(cpu, torch.zeros(6, 40))
    run(cpu, cpu.project, rows_of(cpu, x), cpu.pack([weight], []), out)
    torch.testing.assert_close(out.data, x @ weight.dequantize().T, atol=1e-4, rtol=0)
