import pytest
import torch
from torch.nn import functional

from chairlift.kernels.interface import Heads, LayerNorm, Rows
from tests.support.engines import SLOW_IF_INTERPRETED
from tests.support.steps import count, rows_of, run


@pytest.mark.parametrize(
    ("size", "lengths"), [(24, [3, 70, 1]), pytest.param(64, [300, 33], marks=SLOW_IF_INTERPRETED)]
)
def test_each_query_attends_to_all_of_its_own_run_and_no_other(kernels, assert_near, size, lengths):
    heads = Heads(queries=2, kv=2, size=size)
    tokens = sum(lengths)
    values = torch.randn(tokens + 5, 6 * size).half().float()
    values[tokens:] = torch.nan
    qkv = rows_of(kernels, values, live=tokens)
    listed = [(sum(lengths[:index]), length) for index, length in enumerate(lengths)]
    runs = torch.tensor([*listed, (0, 9)], dtype=torch.int32, device=kernels.device.where)
    out = rows_of(kernels, torch.zeros(tokens + 5, 2 * size), live=tokens)
    run(kernels, kernels.attend_bidirectional, qkv, heads, Rows(runs, count(kernels, len(lengths))), out)
    for first, length in listed:
        by_head = qkv.data[first : first + length].cpu().double().view(length, 3, 2, size).permute(1, 2, 0, 3)
        expected = functional.scaled_dot_product_attention(*by_head).transpose(0, 1).flatten(1)
        assert_near(out.data[first : first + length], expected)


def test_layer_norm_is_of_the_sum(kernels, assert_near):
    x, update = (rows_of(kernels, each + 2) for each in torch.randn(2, 3, 48))
    weight, bias = torch.randn(2, 48)
    expected = functional.layer_norm(x.data.cpu().float() + update.data.cpu(), [48], weight, bias, 0.1)
    where = kernels.device.where
    run(kernels, kernels.add_layer_norm, x, update, LayerNorm(weight.to(where), bias.to(where), 0.1))
    assert_near(x.data, expected)


def test_layer_norm_can_keep_the_sum_in_float32(kernels, assert_near):
    x = rows_of(kernels, torch.randn(3, 48) + 2, dtype=torch.float32)
    update = rows_of(kernels, torch.randn(3, 48))
    weight, bias = torch.randn(2, 48)
    total = x.data.cpu() + update.data.cpu()
    where = kernels.device.where
    run(kernels, kernels.add_layer_norm, x, update, LayerNorm(weight.to(where), bias.to(where), 0.1), True)
    assert torch.equal(x.data.cpu(), total)
    assert_near(update.data, functional.layer_norm(total, [48], weight, bias, 0.1))


def test_gathering_and_scattering_change_only_their_own_rows_and_columns(kernels):
    x = rows_of(kernels, torch.randn(4, 48), live=3)
    out = kernels.matrix(6, 32, kernels.dtype)
    index = torch.tensor([5, 0, 2, 1], dtype=torch.int32, device=kernels.device.where)
    run(kernels, kernels.scatter, x, index, out)
    assert torch.equal(out[[5, 0, 2]], x.data[:3, :32])
    assert not out[[1, 3, 4]].any()
    run(kernels, kernels.scatter, x, torch.full_like(index, -1), out[2:])
    assert not out[[1, 3, 4]].any()

    expected = x.data.clone()
    expected[[0, 2], 16:] = out[[2, 5]]
    index = torch.tensor([2, -1, 5, 0], dtype=torch.int32, device=kernels.device.where)
    run(kernels, kernels.gather, Rows(out, x.live), index, x.last(32))
    assert torch.equal(x.data, expected)


def test_clamping_writes_only_its_own_columns(kernels):
    x, out = (rows_of(kernels, torch.randn(3, width)) for width in (32, 48))
    expected = torch.cat([out.data[:, :16], x.data.clamp(-0.5, 0.25)], dim=1)
    run(kernels, kernels.clamp, x, -0.5, 0.25, out.last(32))
    assert torch.equal(out.data, expected)


@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_has_an_exact_and_an_approximate_form(kernels, assert_near, form):
    x = rows_of(kernels, torch.linspace(-15, 15, 600).view(2, 300))
    expected = functional.gelu(x.data.cpu().double(), approximate=form)
    run(kernels, kernels.gelu, x, form == "tanh")
    assert_near(x.data, expected)


def test_a_mean_is_of_its_own_range_of_rows(kernels, assert_near):
    x = rows_of(kernels, torch.randn(80, 80))
    out = rows_of(kernels, torch.zeros(2, 80))
    ranges = torch.tensor([(1, 1), (5, 70)], dtype=torch.int32, device=kernels.device.where)
    run(kernels, kernels.average, x, ranges, out)
    assert_near(out.data, torch.stack([x.data[1].float(), x.data[5:75].float().mean(0)]).cpu())
