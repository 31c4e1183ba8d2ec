"""A `WeightFormat` for each kind of file, and random matrices in any of them."""

from dataclasses import replace

import torch

from chairlift.kernels.bit_packing import NIBBLES
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import FLOAT4_LEVELS, WeightFormat, ceil_div

NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
SIGNED_LEVELS = (8, 25, 43, 0, -8, -25, -43, 0)
QUANTIZED = {
    "Q4_0": WeightFormat("int", 4, 32, torch.float16),
    "Q4_1": WeightFormat("uint", 4, 32, torch.float16, offset="minimum"),
    "Q5_0": WeightFormat("int", 5, 32, torch.float16),
    "Q5_1": WeightFormat("uint", 5, 32, torch.float16, offset="minimum"),
    "Q4_K": WeightFormat("uint", 4, 32, torch.int8, offset="minimum", super_dtype=torch.float16),
    "Q5_K": WeightFormat("uint", 5, 32, torch.int8, offset="minimum", super_dtype=torch.float16),
    "Q6_K": WeightFormat("int", 6, 16, torch.int8, super_dtype=torch.float16),
    "Q3_K": WeightFormat("int", 3, 16, torch.int8, super_dtype=torch.float16),
    "Q2_K": WeightFormat("uint", 2, 16, torch.int8, offset="minimum", super_dtype=torch.float16),
    "IQ2_S": WeightFormat("table", 3, 16, torch.int8, super_dtype=torch.float32, table=SIGNED_LEVELS),
    "IQ1_S": WeightFormat("table", 2, 32, torch.int8, super_dtype=torch.float32, table=(-7, 1, 9, 0)),
    "IQ4_NL": WeightFormat("table", 4, 32, torch.float16, table=NONLINEAR_LEVELS),
    "IQ4_XS": WeightFormat("table", 4, 32, torch.int8, super_dtype=torch.float16, table=NONLINEAR_LEVELS),
    "MXFP4": WeightFormat("table", 4, 32, torch.bfloat16, table=FLOAT4_LEVELS),
    "NVFP4": WeightFormat("table", 4, 16, torch.float8_e4m3fn, super_dtype=torch.float32, table=FLOAT4_LEVELS),
    "AWQ": WeightFormat("uint", 4, 128, torch.float16, offset="zero_point"),
    "W4A16": WeightFormat("int", 4, 128, torch.bfloat16),
    "W8A8": WeightFormat("int", 8, 128, torch.bfloat16),
    "GPTQ-8": WeightFormat("int", 8, 128, torch.float16, offset="zero_point"),
}


def random_weight(stored, outputs, inputs, order=None):
    """Its weights are of the order of 1 / sqrt(inputs). Those of 4 bits come two to a byte."""
    if not stored.is_integer:
        values = torch.randn(outputs, inputs)
    else:
        codes = torch.randint(2**stored.bits, (outputs, inputs))
        values = codes if stored.is_coded else codes - 128
    spread = max(stored.levels) / 2 if stored.is_integer else 1
    size = 1 / spread / inputs**0.5
    inner_size = 32 if stored.super_dtype else size
    sizes = {
        "scales": inner_size,
        "minimums": inner_size if stored.super_dtype else -spread * size,
        "zero_points": spread,
        "super_scales": size / inner_size,
        "super_minimums": -spread * size / inner_size,
    }
    coefficients = {
        name: (sizes[name] * (0.5 + torch.rand(outputs, ceil_div(inputs, each.inputs)))).to(each.dtype)
        for name, each in stored.coefficients.items()
    }
    weight = Weight(stored, values.to(stored.dtype), order=order, **coefficients)
    if stored.bits != 4 or inputs % 2:
        return weight
    return replace(weight, values=weight.values[:, ::2] | weight.values[:, 1::2] << 4, packing=NIBBLES)
