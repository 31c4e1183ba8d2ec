"""The engine's answers are the same on a device that runs ahead of the host."""

import functools
import math

import numpy as np
import pytest

from chairlift.engine.runner import startup
from chairlift.engine.runner.heads.sampling import SamplingHead
from chairlift.engine.runner.in_flight import InFlightStep
from chairlift.engine.runner.speculation.speculator import Speculator
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.engines import LocalEngine, random_prompt
from tests.support.late_device import LateDevice

PROMPTS = [list(b"abcab" * 9), list(b"cabba" * 7), random_prompt(70)]
REPEATING = {"max_tokens": 70, "temperature": 2, "seed": 1, "logit_bias": dict.fromkeys(b"abc", 30.0)}
CASES = {
    "run-ahead": {"max_tokens": 70, "temperature": 1, "seed": 1, "logprobs": False},
    "log-probabilities": {"max_tokens": 70, "top_logprobs": 3, "prompt_logprobs": True, "presence_penalty": 0.5},
    "drafts": REPEATING,
    "grammars": REPEATING | {"grammar": "start: /(ab|c-){40}/"},
}
SIZES = {"kv_cache_tokens": 6 * BLOCK_SIZE, "max_num_batched_tokens": 48, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def expected(tiny):
    engine = LocalEngine(tiny, speculate=False, prefix_cache=False)
    return functools.cache(lambda case: engine.generate(PROMPTS, **CASES[case]))


@pytest.fixture
def late_engine(tiny, monkeypatch):
    def make(polls, speculate):
        kernels = CpuKernels()
        kernels.device = LateDevice(polls)
        monkeypatch.setattr(startup, "make_cpu_kernels", lambda settings: kernels)
        engine = LocalEngine(tiny, speculate=speculate, **SIZES)
        launch = engine.runner.launch

        def launch_with_a_price_on_waits(step):
            """Only every third step is worth a wait for drafts, so that the other steps run ahead."""
            step.min_batch_gain = math.inf if step.number % 3 else 0.0
            launch(step)

        engine.runner.launch = launch_with_a_price_on_waits
        return engine

    return make


@pytest.mark.parametrize("polls", [3, 20])
@pytest.mark.parametrize("case", CASES)
def test_late_results_change_no_answer_even_through_preemption(late_engine, expected, case, polls):
    engine = late_engine(polls, speculate=case == "drafts")
    assert engine.generate(PROMPTS, **CASES[case]) == expected(case)
    assert "request_preempted" in engine.events
    assert (engine.runner.kernels.device.waits > 0) == (case in ("drafts", "grammars"))
    assert (engine.drafted > 0) == (case == "drafts")


def read_without_waiting(monkeypatch):
    original = InFlightStep.wait_for_end

    def wait_for_end(self):
        too_early = np.nan_to_num(self.output)
        result = original(self)
        self.output[:] = too_early
        return result

    monkeypatch.setattr(InFlightStep, "wait_for_end", wait_for_end)


def never_wait(monkeypatch):
    original = SamplingHead.work_during_forward

    def work_during_forward(self, inputs, drafts, states, wait):
        return original(self, inputs, drafts, states, wait=lambda: None)

    monkeypatch.setattr(SamplingHead, "work_during_forward", work_during_forward)


def run_ahead_of_drafts(monkeypatch):
    """The host still waits in order to draft, but not for the step that checks the drafts."""
    original = Speculator.must_wait
    monkeypatch.setattr(Speculator, "must_wait", lambda self, step: step.number % 3 == 0 and original(self, step))


@pytest.mark.parametrize(
    ("plant", "case"), [(read_without_waiting, "drafts"), (never_wait, "grammars"), (run_ahead_of_drafts, "drafts")]
)
def test_a_missing_wait_is_noticed_only_on_the_late_device(tiny, late_engine, expected, monkeypatch, plant, case):
    answers = expected(case)
    plant(monkeypatch)
    assert LocalEngine(tiny, **SIZES).generate(PROMPTS, **CASES[case]) == answers
    assert late_engine(polls=3, speculate=True).generate(PROMPTS, **CASES[case]) != answers
