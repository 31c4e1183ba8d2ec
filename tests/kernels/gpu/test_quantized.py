from dataclasses import replace
from unittest import mock

import pytest
import torch
from msgspec import structs

from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options
from chairlift.kernels.gpu import cublas
from chairlift.kernels.interface import SILU, Experts, Rows
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import INT8, WeightFormat
from tests.support import oracle
from tests.support.engines import SLOW_IF_INTERPRETED
from tests.support.steps import buffers_for, random_norm, rows_of, run, step_of
from tests.support.weights import QUANTIZED, random_weight

pytestmark = pytest.mark.triton

FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
FORMATS = QUANTIZED | {"int8": INT8, "fp8": FLOAT8, "fp8 by 8": replace(FLOAT8, group=8)}
CODED = [name for name, stored in FORMATS.items() if stored.is_coded]
OTHER_TILES = [(1, SILU), (5, SILU), (20, SILU), (70, 0), (130, SILU)]
PROJECTIONS = [(name, rows, 0) for name in FORMATS for rows in (1, 5)] + [
    pytest.param(name, rows, gated, marks=SLOW_IF_INTERPRETED)
    for name in ("int8", "fp8", "fp8 by 8", "Q5_K", "NVFP4", "AWQ")
    for rows, gated in OTHER_TILES
]


def project(kernels, linear, x):
    out = rows_of(kernels, torch.zeros(len(x), linear.outputs))
    run(kernels, kernels.project, rows_of(kernels, x), linear, out)
    return out.data


def embed(kernels, table, tokens):
    buffers = buffers_for(kernels, rows=1, tokens=len(tokens), positions=len(tokens) + 1)
    buffers.load(step_of([NewRequest(0, tokens, 0, Options())], chunks=[(0, len(tokens))]))
    batch = buffers.batch(len(tokens), has_prompts=True)
    out = Rows(kernels.matrix(len(tokens), table.inputs, kernels.dtype), batch.token_count)
    run(kernels, kernels.embed, table, batch, out)
    return out.data


def random_projection(kernels, name, outputs, inputs, rows, gated):
    """The packed matrix, some activations, and what the oracle makes of them."""
    weights = [random_weight(FORMATS[name], outputs, inputs) for _ in range(2)]
    biases = [torch.randn(outputs).to(kernels.dtype) for _ in weights]
    x = torch.randn(rows, inputs).to(kernels.dtype) / 2  # A large gate would magnify the rounding of the weights.
    expected = oracle.linear(x, [weight.dequantize() for weight in weights], biases, gated)
    return kernels.pack(weights, biases, gated), x, expected


@pytest.mark.parametrize(("name", "rows", "gated"), PROJECTIONS)
def test_a_projection_matches_its_dequantized_weights(kernels, assert_near, name, rows, gated):
    """The inputs end within a group and within a block of codes, and the outputs within a tile."""
    linear, x, expected = random_projection(kernels, name, 3 if rows == 1 else 19, 280, rows, gated)
    assert_near(project(kernels, linear, x), expected)


@pytest.mark.parametrize(
    ("name", "inputs", "rows", "gated", "parts"),
    [("Q5_K", 1100, 17, SILU, 2), ("AWQ", 2056, 70, 0, 4), ("int8", 1030, 33, 0, 2), ("fp8", 1030, 130, SILU, 2)],
)
def test_a_split_projection_matches_and_leaves_padding_alone(
    kernels_for, assert_near, name, inputs, rows, gated, parts
):
    """The last part is shorter than the others."""
    kernels = kernels_for(multiprocessors=8)
    linear, x, expected = random_projection(kernels, name, 19, inputs, rows, gated)
    x[-1] = torch.nan
    out = rows_of(kernels, torch.full((rows, linear.outputs), 7.0), live=rows - 1)
    run(kernels, kernels.project, rows_of(kernels, x, live=rows - 1), linear, out)
    assert [tiles.parts for tiles in kernels.tiles.chosen.values()] == [parts]
    assert_near(out.data[:-1], expected[:-1])
    assert (out.data[-1] == 7).all()


@pytest.mark.parametrize("rows", [5, pytest.param(40, marks=SLOW_IF_INTERPRETED)])
def test_every_tile_that_a_sweep_tries_next_gives_the_right_product(kernels_for, assert_near, rows):
    """With eight parts, some lie wholly past the end of the inputs."""
    rules = kernels_for()
    linear, x, expected = random_projection(rules, "Q4_K", 19, 280, rows, SILU)
    project(rules, linear, x)
    ((key, default),) = rules.tiles.chosen.items()
    for tiles in [*default.neighbours(), structs.replace(default, parts=8)]:
        kernels = kernels_for(tile_table={key: tiles})
        assert_near(project(kernels, linear, x), expected)
        assert kernels.tiles.chosen == {key: tiles}


@pytest.mark.parametrize(
    ("name", "gated", "dtype"),
    [("Q6_K", SILU, None), ("AWQ", 0, None), ("MXFP4", 0, torch.float32), ("fp8", 0, None), ("int8", 0, None)],
)
def test_a_long_prompt_is_multiplied_by_slices_of_bounded_size(kernels, assert_near, monkeypatch, name, gated, dtype):
    rows = cublas.MIN_DEQUANTIZED_ROWS
    linear, x, expected = random_projection(kernels, name, 35, 280, rows, gated)
    out = rows_of(kernels, torch.zeros(rows, linear.outputs), live=3 if gated else rows, dtype=dtype)
    monkeypatch.setattr(cublas, "MAX_DEQUANTIZED_BYTES", 40 * 280 * kernels.dtype.itemsize)
    with mock.patch.object(cublas, "multiply_dense", wraps=cublas.multiply_dense) as multiply:
        run(kernels, kernels.project, rows_of(kernels, x), linear, out)
    assert_near(out.data[: out.live], expected[: out.live])
    slices = [call.args[1] for call in multiply.call_args_list]
    assert [len(each) for each in slices[:3]] == [32, 32, 6]
    assert max(each.untyped_storage().nbytes() for each in slices) <= cublas.MAX_DEQUANTIZED_BYTES


@pytest.mark.parametrize("name", CODED)
def test_every_code_stands_for_exactly_its_level(kernels, name):
    stored = WeightFormat(FORMATS[name].kind, FORMATS[name].bits, group=32, table=FORMATS[name].table)
    codes = torch.stack([torch.randperm(1088) % 2**stored.bits for _ in range(2)])
    table = kernels.pack([Weight(stored, codes.to(torch.uint8), torch.ones(2, 34))], [])
    assert embed(kernels, table, [1, 0]).tolist() == torch.tensor(stored.levels)[codes[[1, 0]]].tolist()


@pytest.mark.parametrize("name", ["Q4_K", "Q5_0", "AWQ"])
@pytest.mark.parametrize("act_order", [False, True])
def test_one_long_row_matches_with_its_norm(kernels, assert_near, name, act_order):
    inputs = 2304
    weight = random_weight(FORMATS[name], 3, inputs, order=torch.randperm(inputs).int() if act_order else None)
    norm = random_norm(kernels, inputs)
    update = rows_of(kernels, torch.zeros(1, inputs))
    residual, total = (rows_of(kernels, torch.randn(1, inputs), dtype=torch.float32) for _ in range(2))
    out = rows_of(kernels, torch.zeros(1, 3))
    linear = kernels.pack([weight], [])
    replay = kernels.record(lambda: kernels.add_norm_project(residual, update, total, norm, linear, out))
    update.data.zero_()
    replay()
    normed = oracle.norm(residual.data, norm.weight, norm.epsilon).cpu()
    assert_near(out.data, oracle.linear(normed, [weight.dequantize()], [], gated=False))


def test_an_embedding_in_act_order_gives_its_values_in_their_own_order(kernels, assert_near):
    weight = random_weight(FORMATS["AWQ"], 5, 256, order=torch.randperm(256).int())
    assert_near(embed(kernels, kernels.pack([weight], []), [4, 1]), weight.dequantize()[[4, 1]])


@pytest.mark.parametrize(("capability", "stored"), [(80, FLOAT8), (90, FLOAT8), (90, INT8)], ids=str)
@pytest.mark.parametrize("rows", [1, 2])
def test_every_8_bit_number_is_widened_exactly(kernels_for, capability, stored, rows):
    kernels = kernels_for(capability=capability)
    numbers = torch.arange(256).to(torch.uint8).view(stored.dtype).float().nan_to_num()
    values = torch.nn.functional.pad(numbers[:, None], (0, 31)).to(stored.dtype)
    linear = kernels.pack([Weight(stored, values, torch.ones(256, 1, dtype=stored.scale_dtype))], [])
    assert torch.equal(project(kernels, linear, torch.ones(rows, 32)).float().cpu(), numbers.expand(rows, -1))


@pytest.mark.parametrize(
    ("name", "act_order"), [("int8", False), ("fp8", False), ("MXFP4", False), ("Q6_K", False), ("AWQ", True)]
)
def test_quantized_experts_match_their_dequantized_weights(kernels, assert_near, name, act_order):
    order = torch.randperm(96).int() if act_order else None
    gate, up = (random_weight(FORMATS[name], 3 * 32, 96, order) for _ in range(2))
    down = random_weight(FORMATS[name], 3 * 96, 32)
    routing = {"top_k": 2, "shared": 0, "normalised": True}
    experts = Experts(gate_up=kernels.pack([gate, up], [], SILU), down=kernels.pack([down], []), count=3, **routing)
    x = rows_of(kernels, torch.randn(9, 96))
    scores = rows_of(kernels, torch.randn(9, 3), dtype=torch.float32)
    out = rows_of(kernels, torch.zeros(9, 96))
    run(kernels, kernels.mix_experts, x, scores, experts, out)
    weights = [each.dequantize().unflatten(0, (3, -1)) for each in (gate, up, down)]
    assert_near(out.data, oracle.mixture_of_experts(x.data.cpu(), scores.data.cpu(), *weights, **routing))
