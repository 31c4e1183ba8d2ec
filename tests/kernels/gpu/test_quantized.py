import pytest
import torch

from chairlift.kernels.formats import INT8, Weight, WeightFormat
from chairlift.kernels.interface import SILU
from tests.support import oracle
from tests.support.steps import RandomExperts, quantized, rows_of, run

pytestmark = pytest.mark.triton

FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
FORMATS = [INT8, FLOAT8, WeightFormat.of(torch.float8_e4m3fn, group=8)]


@pytest.mark.parametrize("stored", FORMATS, ids=lambda each: f"{each.name} by {each.group}")
@pytest.mark.parametrize(("rows", "gated"), [(1, 0), (1, SILU), (5, SILU), (70, 0), (130, SILU)])
def test_a_projection_matches_its_dequantized_weights(kernels, assert_near, stored, rows, gated):
    """The inputs end within a group, and the outputs within a tile."""
    weights = [quantized(torch.randn(37, 200) / 14, stored) for _ in range(2)]
    biases = [torch.randn(37).to(kernels.dtype) for _ in weights]
    linear = kernels.pack(weights, biases, gated)
    x = torch.randn(rows, 200).to(kernels.dtype)
    out = rows_of(kernels, torch.zeros(rows, linear.outputs))
    run(kernels, kernels.project, rows_of(kernels, x), linear, out)
    assert_near(out.data, oracle.linear(x, [weight.dequantize() for weight in weights], biases, gated))


@pytest.mark.parametrize(("capability", "stored"), [(80, FLOAT8), (90, FLOAT8), (90, INT8)], ids=str)
@pytest.mark.parametrize("rows", [1, 2])
def test_every_8_bit_number_is_widened_exactly(kernels_for, capability, stored, rows):
    kernels = kernels_for(capability=capability)
    numbers = torch.arange(256).to(torch.uint8).view(stored.dtype).float().nan_to_num()
    values = torch.nn.functional.pad(numbers[:, None], (0, 31)).to(stored.dtype)
    linear = kernels.pack([Weight(stored, values, torch.ones(256, 1, dtype=stored.scale_dtype))], [])
    out = rows_of(kernels, torch.zeros(rows, 256))
    run(kernels, kernels.project, rows_of(kernels, torch.ones(rows, 32)), linear, out)
    assert torch.equal(out.data.float().cpu(), numbers.expand(rows, -1))


@pytest.mark.parametrize("stored", [INT8, FLOAT8], ids=lambda each: each.name)
def test_quantized_experts_match_their_dequantized_weights(kernels, assert_near, stored):
    experts = RandomExperts(kernels, routed=3, chosen=2, hidden=160, inner=64, stored=stored)
    x = rows_of(kernels, torch.randn(9, 160))
    scores = rows_of(kernels, torch.randn(9, 3), dtype=torch.float32)
    out = rows_of(kernels, torch.zeros(9, 160))
    run(kernels, kernels.mix_experts, x, scores, experts.packed, out)
    assert_near(out.data, oracle.mixture_of_experts(x.data, scores.data, *experts.weights, **experts.routing).cpu())
