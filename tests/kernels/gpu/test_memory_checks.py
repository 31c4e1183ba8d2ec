"""The checks that watch every kernel test notice planted faults, and pass a whole model's kernels."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from chairlift.kernels.gpu import moe
from chairlift.kernels.interface import Heads
from tests.kernels.interpreter import MemoryFault
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import ON_GPU, LocalEngine, random_prompt
from tests.support.steps import AttentionLayer, RandomExperts, rows_of, run

pytestmark = [pytest.mark.triton, pytest.mark.skipif(ON_GPU, reason="they watch the interpreter")]


@triton.jit
def _copy(x, READ_STEP: tl.constexpr, READ_FROM: tl.constexpr, WRITE_STEP: tl.constexpr, WRITE_FROM: tl.constexpr):
    value = tl.load(x + READ_FROM + READ_STEP * tl.program_id(0))
    tl.store(x + WRITE_FROM + WRITE_STEP * tl.program_id(0), value)


@triton.jit
def _hand_over(x, counter, BARRIER: tl.constexpr, ORDERING: tl.constexpr):
    tl.store(x + tl.program_id(0), 1.0)
    if BARRIER:
        tl.debug_barrier()
    if tl.atomic_add(counter, 1, sem=ORDERING) == 1:
        tl.store(x + 2, tl.load(x) + tl.load(x + 1))


@pytest.mark.parametrize(
    ("read_from", "write_from", "write_step", "fault"),
    [
        (0, 4, 0, "a store .* races with a store"),
        (0, 1, 1, "a store .* races with a load"),
        (1, 0, 1, "a load .* races with a store"),
    ],
)
def test_programs_that_share_an_address_are_noticed(read_from, write_from, write_step, fault):
    with pytest.raises(MemoryFault, match=fault):
        _copy[(2,)](torch.zeros(8), READ_STEP=1, READ_FROM=read_from, WRITE_STEP=write_step, WRITE_FROM=write_from)


@pytest.mark.parametrize(("read_from", "write_from", "kind"), [(-1, 0, "load"), (0, 2, "store"), (0, 8, "store")])
def test_an_access_before_between_or_after_an_arguments_rows_is_noticed(read_from, write_from, kind):
    some_columns = torch.zeros(4, 4)[1:3, :2]
    with pytest.raises(InterpreterError, match=f"a {kind} .* is outside the arguments"):
        _copy[(1,)](some_columns, READ_STEP=0, READ_FROM=read_from, WRITE_STEP=0, WRITE_FROM=write_from)


def test_data_may_be_handed_over_only_behind_a_barrier_and_an_ordering_atomic():
    def hand_over(barrier, ordering):
        x = torch.zeros(3)
        _hand_over[(2,)](x, torch.zeros(1, dtype=torch.int32), barrier, ordering)
        return x[2]

    assert hand_over(barrier=True, ordering="acq_rel") == 2
    for barrier, ordering in [(False, "acq_rel"), (True, "relaxed"), (True, "release"), (True, "acquire")]:
        with pytest.raises(MemoryFault, match="races"):
            hand_over(barrier, ordering)


def test_two_sequences_that_were_given_one_block_are_noticed(kernels):
    layer = AttentionLayer(kernels, Heads(1, 1, 16), lengths=[1, 1], bucket=2)
    layer.batch.block_table[1] = layer.batch.block_table[0]
    with pytest.raises(MemoryFault, match=r"_rotate_and_store: .* in cache\.pages"):
        layer.play(layer.random_inputs(), [([0, 1], [])])


def test_a_temporary_that_is_read_before_it_is_written_gives_nan(kernels):
    experts = RandomExperts(kernels, routed=2, chosen=1, hidden=32, inner=32)
    x = rows_of(kernels, torch.randn(2, 32))
    scores = rows_of(kernels, torch.randn(2, 2), dtype=torch.float32)
    with mock.patch.object(moe, "_project_experts", mock.MagicMock()):
        run(kernels, kernels.mix_experts, x, scores, experts.packed, x)
    assert x.data.isnan().all()


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-small"])
def test_a_whole_models_steps_have_no_race_or_stray_access(name, tmp_path):
    engine = LocalEngine(
        save_tiny_model(name, tmp_path), device="interpreter", max_num_seqs=2, max_num_batched_tokens=20
    )
    options = {"max_tokens": 2, "temperature": 1, "top_k": 5, "repetition_penalty": 1.1}
    answers = engine.generate([random_prompt(18), random_prompt(4, seed=1)], **options)
    assert [answer.reason for answer in answers] == ["length", "length"]
