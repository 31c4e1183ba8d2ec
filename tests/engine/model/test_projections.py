import pytest
import torch

from chairlift.engine.model.builder import LayerBuilder
from chairlift.engine.model.context import ForwardContext
from chairlift.engine.model.dense_formats import DenseFormats
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.interface import SILU
from chairlift.kernels.weight import Weight
from chairlift.kernels.weight_format import FLOAT32, INT4
from tests.support import oracle
from tests.support.steps import buffers_for, rows_of, run
from tests.support.weights import random_weight


@pytest.mark.parametrize("gated", [0, SILU])
def test_matrices_of_different_formats_stay_packed_and_give_what_one_projection_would(gated, tiny):
    torch.manual_seed(0)
    kernels = CpuKernels(threads=1)
    builder = LayerBuilder(read_checkpoint(tiny).config, 16, None, kernels, DenseFormats())
    matrices = [random_weight(INT4, 40, 64), Weight.dense(torch.randn(40, 64) / 8)]
    biases = list(torch.randn(2, 40))
    linear = builder.gate_up("mlp", *matrices, biases) if gated else builder.fuse(matrices, biases)
    x = rows_of(kernels, torch.randn(3, 64))
    out = rows_of(kernels, torch.zeros(3, linear.outputs))
    batch = buffers_for(kernels, rows=3, tokens=3, positions=8).batch(3, has_prompts=True)
    batch.token_count.fill_(3)
    context = ForwardContext(kernels, batch, [], lambda name, width, dtype: kernels.matrix(3, width, dtype), x)

    run(kernels, context.project, x, linear, out)
    expected = oracle.linear(x.data, [matrix.dequantize() for matrix in matrices], biases, gated)
    parts = [linear.gate, linear.up] if gated else linear.parts
    assert [part.format for part in parts] == [INT4, FLOAT32]
    torch.testing.assert_close(out.data.double(), expected, atol=0.1, rtol=0)  # The activations have 8 bits.
