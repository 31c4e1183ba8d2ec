"""Reads embeddings out of a packed weight, so that a tied head is stored once."""

import torch

from chairlift.kernels.cpu.compiler import Floats, Ints, Words
from chairlift.kernels.cpu.products import LINES, SCALE_BYTES, SCALES, STRIPS, WEIGHT
from chairlift.kernels.cpu.storage import CACHE_LINE, HALF, STRIP
from chairlift.kernels.cpu.vectors import as_bytes, as_floats, as_halves, float_of_bits, float_of_half

FORMATS = (torch.bfloat16, torch.float16, torch.float32, torch.int8)
BFLOAT16, FLOAT16, FLOAT32, INT8 = range(len(FORMATS))
INT8_GROUP = 32


def embed(
    begin: int, end: int, part: int, scratch: Floats, table: Words, number_format: int,
    rows: Ints, positions: Ints, token_table: Ints, table_stride: int, out: Floats, out_stride: int,
) -> None:  # fmt: skip
    inputs = 1 if number_format == FLOAT32 else 4 if number_format == INT8 else 2  # In one cache line.
    for index in range(begin, end):
        token = token_table[rows[index] * table_stride + positions[index]]
        strip, column = token // STRIP, token % HALF
        scales = as_halves(table[SCALES] + strip * table[SCALE_BYTES]) + token % STRIP
        for piece in range(2 * table[LINES]):
            plane = piece % 2 * 2 + token % STRIP // HALF
            line = table[WEIGHT] + ((plane * table[STRIPS] + strip) * table[LINES] + piece // 2) * CACHE_LINE
            for k in range(inputs):
                if number_format == BFLOAT16:
                    value = float_of_bits(as_halves(line)[2 * column + k] << 16)
                elif number_format == FLOAT16:
                    value = float_of_half(as_halves(line)[k * HALF + column])
                elif number_format == FLOAT32:
                    value = as_floats(line)[column]
                else:
                    scale = float_of_half(scales[piece * inputs // INT8_GROUP * STRIP])
                    value = as_bytes(line)[k // 2 * STRIP + 2 * column + k % 2] * scale
                out[index * out_stride + piece * inputs + k] = value
