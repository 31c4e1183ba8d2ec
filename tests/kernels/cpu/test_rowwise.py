"""The row-wise CPU kernels that otherwise only whole models execute."""

import torch
from torch.nn import functional

from chairlift.kernels.interface import SIGMOID
from tests.support.steps import random_norm, rows_of, run


def test_a_wide_row_is_normalised_in_pieces_of_the_norms_width(cpu):
    x = torch.randn(3, 72)
    norm = random_norm(cpu, 24)
    rows = rows_of(cpu, x)
    run(cpu, cpu.normalise, rows, norm)
    expected = functional.rms_norm(x.view(3, 3, 24), (24,), norm.weight, norm.epsilon)
    torch.testing.assert_close(rows.data, expected.flatten(1))


def test_a_sum_is_modulated_by_an_activated_gate(cpu):
    x, gate, plus = torch.randn(3, 5, 40)
    rows = rows_of(cpu, x)
    run(cpu, cpu.modulate, rows, rows_of(cpu, gate), SIGMOID, rows_of(cpu, plus))
    torch.testing.assert_close(rows.data, (x + plus) * gate.sigmoid())


def test_soft_capping_follows_tanh(cpu):
    x = 10 * torch.randn(3, 40)
    rows = rows_of(cpu, x)
    run(cpu, cpu.cap, rows, 3.0)
    torch.testing.assert_close(rows.data, 3 * torch.tanh(x / 3))
