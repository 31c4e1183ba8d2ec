import pytest
import torch

from tests.support import oracle
from tests.support.steps import RandomExperts, rows_of, run

HIDDEN = 96
INNER = 32


def mix(kernels, experts, x, scores, live=None, plus=None):
    live = len(x) if live is None else live
    out = rows_of(kernels, torch.full(x.shape, 7.0), live)
    plus = None if plus is None else rows_of(kernels, plus, live)
    scores = rows_of(kernels, scores, live, torch.float32)
    run(kernels, kernels.mix_experts, rows_of(kernels, x, live), scores, experts.packed, out, plus)
    return out.data.cpu()


def expected(experts, x, scores):
    return oracle.mixture_of_experts(x, scores, *(each.cpu() for each in experts.weights), **experts.routing)


@pytest.mark.parametrize(
    ("rows", "routing"),
    [
        (1, {"routed": 6, "chosen": 2}),
        (19, {"routed": 8, "chosen": 3, "normalised": False}),
        (70, {"routed": 3, "chosen": 1, "shared": 2}),
    ],
    ids=str,
)
def test_each_row_gets_the_weighted_sum_of_its_experts(kernels, assert_near, rows, routing):
    experts = RandomExperts(kernels, hidden=HIDDEN, inner=INNER, **routing)
    x = torch.randn(rows, HIDDEN).to(kernels.dtype)
    plus = torch.randn_like(x)
    scores = torch.randn(rows, routing["routed"] + min(1, routing.get("shared", 0)))
    assert_near(mix(kernels, experts, x, scores, plus=plus), expected(experts, x, scores) + plus)


def test_every_row_may_choose_the_same_expert(kernels, assert_near):
    experts = RandomExperts(kernels, routed=8, chosen=2, hidden=HIDDEN, inner=INNER)
    x = torch.randn(48, HIDDEN).to(kernels.dtype)
    scores = torch.randn(48, 8)
    scores[:, 7] = 5
    assert_near(mix(kernels, experts, x, scores), expected(experts, x, scores))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_of_nan_and_padding_leave_the_other_rows_alone(kernels, assert_near):
    experts = RandomExperts(kernels, routed=5, chosen=3, hidden=HIDDEN, inner=INNER)
    x = torch.randn(16, HIDDEN).to(kernels.dtype)
    scores = torch.randn(16, 5)
    x[2:] = torch.nan
    scores[2:] = torch.nan
    actual = mix(kernels, experts, x, scores, live=14)
    assert_near(actual[:2], expected(experts, x[:2], scores[:2]))
    assert actual[2:14].isnan().all()
    assert (actual[14:] == 7).all()
