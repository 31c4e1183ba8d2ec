"""Trials of the matrix products: of one row, of many rows, and of experts."""

from functools import partial
from typing import NamedTuple

import torch

from chairlift.kernels.interface import SILU
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import INT4, INT5, INT6, INT8, WeightFormat
from tests.gpu_check import baselines
from tests.gpu_check.card import DTYPE, copies_beyond_cache, random_tensor, sized
from tests.gpu_check.trials import Trial
from tests.support import oracle
from tests.support.engines import ON_GPU
from tests.support.steps import RandomExperts, random_norm, rows_of
from tests.support.weights import QUANTIZED, random_weight

DENSE = WeightFormat.of(DTYPE)
FLOAT8 = WeightFormat.of(torch.float8_e4m3fn, group=128)
FORMATS = {"16 bits": DENSE, "int8": INT8, "int4": INT4, "fp8": FLOAT8} | QUANTIZED
ROWS = sized([1, 16, 32, 64, 256, 1024, 4096], toy=[1, 20])
MIN_FLOAT8_CAPABILITY = 89
GROUPED_PRODUCT_CAPABILITIES = (90, 100)  # Elsewhere torch waits for the device, which a graph cannot hold.


class Projection(NamedTuple):
    inputs: int
    outputs: int
    stored: WeightFormat
    gated: int = 0
    has_norm: bool = False  # Whether the residual's sum and its norm come first, in the same operation.


class ExpertSizes(NamedTuple):
    routed: int
    chosen: int
    hidden: int
    inner: int


QWEN3_30B_EXPERTS = sized(ExpertSizes(128, 8, 2048, 768), toy=ExpertSizes(4, 2, 32, 32))


def projections_of(shape, stored):
    """A model's matrices. As with `--quantize int4`, some of them then have more bits."""
    hidden = shape["hidden_size"]
    inner = shape["intermediate_size"]
    queries, kv = (shape[heads] * shape["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
    for_outputs, for_head = (INT5, INT6) if stored == INT4 else (stored, stored)
    return {
        "qkv": Projection(hidden, queries + 2 * kv, stored, has_norm=True),
        "output": Projection(queries, hidden, for_outputs),
        "gate and up": Projection(hidden, inner, stored, gated=SILU, has_norm=True),
        "down": Projection(inner, hidden, for_outputs),
        "head": Projection(hidden, shape["vocab_size"], for_head, has_norm=True),
    }


def model_trials(shape, stored, row_counts):
    return {
        f"{name}, {rows} rows": partial(product, projection._replace(has_norm=projection.has_norm and rows == 1), rows)
        for rows in row_counts
        for name, projection in projections_of(shape, stored).items()
    }


def format_trials(stored):
    projection = Projection(*sized((4096, 14_336), toy=(128, 32)), stored)
    return {f"{rows} rows": partial(product, projection, rows) for rows in ROWS}


def expert_trials(stored):
    return {f"{rows} rows": partial(experts, QWEN3_30B_EXPERTS, stored, rows) for rows in ROWS}


def random_matrix(kernels, stored, outputs, inputs):
    if stored == DENSE:
        return Weight.dense(random_tensor(kernels.device, outputs, inputs) / inputs**0.5)
    with torch.device(kernels.device.where):
        return random_weight(stored, outputs, inputs)


def product(projection, rows, kernels):
    inputs, outputs, stored, gated, has_norm = projection
    matrices = [random_matrix(kernels, stored, outputs, inputs) for _ in range(2 if gated else 1)]
    weights = len(matrices) * outputs * inputs
    weight_bytes = weights * stored.bytes_per_weight
    x = rows_of(kernels, random_tensor(kernels.device, rows, inputs))
    out = rows_of(kernels, random_tensor(kernels.device, rows, outputs))
    norm = random_norm(kernels, inputs)
    residual, total = (rows_of(kernels, torch.randn_like(x.data), dtype=torch.float32) for _ in range(2))
    project = partial(kernels.add_norm_project, residual, x, total, norm) if has_norm else partial(kernels.project, x)

    def call_on_new_copy():
        return partial(project, kernels.pack(matrices, [], gated), out)

    def expected():
        activations = oracle.norm(residual.data + x.data, norm.weight, norm.epsilon) if has_norm else x.data
        return oracle.linear(activations, [matrix.dequantize() for matrix in matrices], [], gated)

    return Trial(
        call=call_on_new_copy(),
        cold_calls=lambda: [call_on_new_copy() for _ in range(copies_beyond_cache(weight_bytes))],
        output=out.data,
        expected=expected,
        moved_bytes=weight_bytes,
        flops=2 * rows * weights,
        baselines=product_baselines(kernels.chip, stored, rows, len(matrices) * outputs, inputs),
    )


def product_baselines(chip, stored, *sizes):
    """None of them does the norm or the gate."""
    found = {"torch.mm in 16 bits": partial(baselines.dense_product, *sizes)}
    if ON_GPU and stored.bits == 4 and not stored.table:
        found["torch._weight_int4pack_mm"] = partial(baselines.int4_product, *sizes, stored.group)
    if stored == FLOAT8 and chip.capability >= MIN_FLOAT8_CAPABILITY:
        found["torch._scaled_mm"] = partial(baselines.float8_product, *sizes)
    return found


def experts(sizes, stored, rows, kernels):
    """Each call routes differently, so that few rows do not find their experts in the L2 cache."""
    routed, chosen, hidden, inner = sizes
    layer = RandomExperts(kernels, routed, chosen, hidden, inner, stored=None if stored == DENSE else stored)
    x, out = (rows_of(kernels, each) for each in random_tensor(kernels.device, 2, rows, hidden))
    all_scores = torch.randn(sized(10, toy=1), rows, routed)
    routes = [rows_of(kernels, scores, dtype=torch.float32) for scores in all_scores]
    touched = sum(len(scores.topk(chosen).indices.unique()) for scores in all_scores) / len(all_scores)
    expert_weights = 3 * hidden * inner
    grouped = partial(baselines.grouped_products, [scores.data for scores in routes], chosen, hidden, inner)
    calls = [partial(kernels.mix_experts, x, scores, layer.packed, out) for scores in routes]
    has_baseline = kernels.chip.capability in GROUPED_PRODUCT_CAPABILITIES
    return Trial(
        call=calls[0],
        cold_calls=lambda: calls,
        output=out.data,
        expected=partial(oracle.mixture_of_experts, x.data, routes[0].data, *layer.weights, **layer.routing),
        moved_bytes=touched * expert_weights * stored.bytes_per_weight,
        flops=2 * rows * chosen * expert_weights,
        baselines={"torch._grouped_mm in 16 bits": grouped} if has_baseline else {},
    )
