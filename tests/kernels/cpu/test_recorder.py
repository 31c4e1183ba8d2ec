"""A kernel's arguments are checked when it is recorded, because a wrong one would corrupt memory in a replay."""

import pytest
import torch

from chairlift.kernels.cpu import rowwise
from chairlift.kernels.cpu.program import Grid
from chairlift.kernels.cpu.recorder import fixed_count, padded_matrix
from chairlift.kernels.interface import SIGMOID

TWO_ROWS = Grid(fixed_count(2), task_size=1)


def filled(value, width=16):
    return padded_matrix(2, width, torch.float32).fill_(value)


def modulate_arguments():
    """x = (x + plus) * sigmoid(by)"""
    return {"x": filled(6), "width": 16, "by": filled(0), "activation": SIGMOID, "plus": None}


def record(cpu, kernel, arguments, grid=TWO_ROWS):
    return cpu.record(lambda: cpu.recorder.add(kernel, grid, **arguments))


def test_arguments_are_matched_by_name_and_each_matrix_brings_its_own_stride(cpu):
    x = filled(6)
    plus = filled(0, width=300)[:, :16].copy_(torch.tensor([[2], [4]]))
    record(cpu, rowwise.modulate, {"plus": plus, "activation": SIGMOID, "by": filled(0), "width": 16, "x": x})()
    assert x.tolist() == [[4] * 16, [5] * 16]


@pytest.mark.parametrize(
    ("slip", "complaint"),
    [
        ({"height": 2}, "modulate does not take height"),
        ({"x_stride": 16}, "modulate does not take x_stride"),
        ({"by": 16}, "by must be a tensor of torch.float32, not 16"),
        ({"by": None}, "by must be a tensor of torch.float32, not None"),
        ({"width": fixed_count(16)}, "width must be an integer, not a tensor"),
        ({"width": 16.0}, "width must be an integer, not 16.0"),
        ({"plus": filled(0).half()}, "plus must be a tensor of torch.float32, not a tensor of torch.float16"),
        ({"x": filled(0).int()}, "x must be a tensor of torch.float32, not a tensor of torch.int32"),
        ({"x": torch.zeros(16, 2).T}, "x must be contiguous in its last dimension"),
        ({"x": filled(0).to("meta")}, "x must be on the CPU"),
    ],
)
def test_an_argument_that_does_not_fit_the_signature_is_refused(cpu, slip, complaint):
    with pytest.raises(TypeError, match=complaint):
        record(cpu, rowwise.modulate, modulate_arguments() | slip)


def test_a_missing_argument_is_refused_even_if_it_may_be_none(cpu):
    arguments = modulate_arguments()
    del arguments["plus"]
    with pytest.raises(TypeError, match="modulate is missing plus"):
        record(cpu, rowwise.modulate, arguments)


def test_a_tensor_is_refused_for_a_float(cpu):
    with pytest.raises(TypeError, match="limit must be a number, not a tensor"):
        record(cpu, rowwise.cap, {"x": filled(0), "width": 16, "limit": torch.tensor(3.0)})


def test_a_row_count_that_is_not_int32_is_refused(cpu):
    with pytest.raises(TypeError, match=r"count must be torch\.int32"):
        record(cpu, rowwise.modulate, modulate_arguments(), Grid(torch.tensor([2]), task_size=1))


def test_a_refused_recording_leaves_nothing_in_the_next(cpu):
    arguments = modulate_arguments()

    def good_then_bad():
        cpu.recorder.add(rowwise.modulate, TWO_ROWS, **arguments)
        cpu.recorder.add(rowwise.modulate, TWO_ROWS)

    with pytest.raises(TypeError):
        cpu.record(good_then_bad)
    record(cpu, rowwise.modulate, arguments)()
    assert (arguments["x"] == 3).all()
