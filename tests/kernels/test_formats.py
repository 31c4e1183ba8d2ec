import pytest
import torch

from chairlift.kernels.formats import BFLOAT16, Weight, WeightFormat, concatenate


def float8(rows, inputs, group):
    torch.manual_seed(0)
    values = torch.randn(rows, inputs).to(torch.float8_e4m3fn)
    return Weight(WeightFormat.of(values.dtype, group), values, 1 + torch.rand(rows, -(-inputs // group)))


@pytest.mark.parametrize(("start", "count", "group"), [(0, 200, 64), (0, 256, 64), (48, 96, 16), (100, 100, 0)])
def test_a_cut_keeps_every_value_and_no_group_is_too_short_for_the_kernels(start, count, group):
    weight = float8(3, 200, 64)
    part = weight.columns(start, count)
    padded = torch.nn.functional.pad(weight.dequantize(), (0, 56))
    assert torch.equal(part.dequantize(), padded[:, start : start + count])
    assert part.format.group == group


def test_joining_keeps_every_row_and_widens_only_beside_a_dense_matrix():
    coarse = float8(2, 100, group=64)
    fine = float8(3, 100, group=16)
    dense = Weight.dense(torch.ones(1, 100).bfloat16())
    joined = concatenate([coarse, fine])
    mixed = concatenate([coarse, dense])
    assert (joined.format, mixed.format) == (fine.format, BFLOAT16)
    assert torch.equal(joined.dequantize(), torch.cat([coarse.dequantize(), fine.dequantize()]))
    assert torch.equal(mixed.values, torch.cat([coarse.dequantize().bfloat16(), dense.values]))
