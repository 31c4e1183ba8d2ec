"""A draft model changes no answer, and its own cache stays right, whether its drafts go through the host or not."""

import functools
import json

import pytest

from chairlift.engine.errors import StartError
from chairlift.engine.messages import DraftPass, DraftWork, NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.engine.runner import startup
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.speculation import speculator
from chairlift.engine.runner.speculation.draft_model import DraftModel
from chairlift.engine.runner.speculation.earlier_outputs import EarlierOutputs
from chairlift.engine.runner.speculation.guessing_model import TimedPass
from chairlift.engine.runner.speculation.on_host import HostGuesser
from chairlift.kernels import fields
from chairlift.kernels.cpu.kernel_set import CpuKernels
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.checkpoints import END, save_checkpoint, save_tiny_model
from tests.support.engines import SLOW_IF_INTERPRETED, TRITON, LocalEngine, random_prompt
from tests.support.late_device import LateDevice

SHARED = random_prompt(2 * BLOCK_SIZE + 5)
PROMPTS = [[*SHARED, 1], [*SHARED, 2, 3], random_prompt(9, seed=1)]
SEEDED = {"max_tokens": 70, "temperature": 1, "seed": 1}
CRAMPED = {"kv_cache_tokens": 7 * BLOCK_SIZE, "max_num_batched_tokens": 48, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: save_tiny_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture
def results(monkeypatch):
    """Every step's result. Drafting is made to cost nothing, so that the clock does not decide on it."""
    seen = []
    collect = ModelRunner.collect

    def collect_and_keep(runner):
        ready = collect(runner)
        seen.extend(ready)
        return ready

    monkeypatch.setattr(ModelRunner, "collect", collect_and_keep)
    monkeypatch.setattr(TimedPass, "measured", lambda timed: DraftPass(timed.tokens, timed.rows, seconds=0.0))
    return seen


@pytest.fixture(params=["on the host", "on the device"])
def drafting(request, monkeypatch, results):
    """Starts an engine. On the device, the CPU's kernels give their results late, as a GPU's do."""

    def late_kernels(settings):
        kernels = CpuKernels(threads=1)
        kernels.device = LateDevice(polls=20)
        return kernels

    def start(folder, draft_model, **settings):
        results.clear()
        with monkeypatch.context() as patch:
            if request.param == "on the device":
                patch.setattr(speculator, "drafts_on_device", lambda capacity: True)
                patch.setattr(startup, "make_cpu_kernels", late_kernels)
            return LocalEngine(folder, draft_model=draft_model, threads=1, **settings)

    return start


def plain(folder, **settings):
    return LocalEngine(folder, speculate=False, threads=1, **settings)


def total(results, field):
    return sum(getattr(result, field) for result in results)


def spoil_passes(monkeypatch, is_spoiled=lambda number: number % 5 == 0):
    """These draw with other noise than the target. Returns a list with the number of guesses in each."""
    passes = []
    spoiled = []
    run = DraftModel.run

    def run_spoiled(self, meanwhile=None):
        passes.append(self.inputs.samples)
        if is_spoiled(len(passes)):
            self.sampler.batch.sampling[:, fields.KEY_LOW] = 0
            spoiled.append(self.inputs.samples)
        return run(self, meanwhile)

    monkeypatch.setattr(DraftModel, "run", run_spoiled)
    return spoiled


@pytest.mark.parametrize("name", ["llama-tied-bf16", "qwen3.5", pytest.param("gemma4-small", marks=pytest.mark.slow)])
def test_a_model_that_drafts_for_itself_is_right_through_rejections_preemption_and_prefix_hits(
    drafting, model, results, monkeypatch, name
):
    """In 8 bits both compute the same bits, so a wrong guess that was not planted shows a fault in the cache."""
    folder = model(name)
    expected = plain(folder, quantize="int8").generate(PROMPTS, **SEEDED)
    engine = drafting(folder, folder, quantize="int8", **CRAMPED)
    assert engine.generate(PROMPTS, **SEEDED) == expected
    assert total(results, "wrong_guesses") == 0
    assert total(results, "right_guesses") > 100
    assert "request_preempted" in engine.events

    results.clear()
    spoiled = spoil_passes(monkeypatch)
    monkeypatch.setattr(EarlierOutputs, "text_for", lambda outputs, row: "")  # They would leave no guess to the model.
    answers = engine.generate(PROMPTS[::-1], **SEEDED)
    assert answers[::-1] == expected
    assert 10 < total(results, "wrong_guesses") <= sum(spoiled)
    assert total(results, "right_guesses") > total(results, "wrong_guesses")


def test_the_draft_model_does_nothing_before_the_first_token_and_computes_a_shared_prefix_once(drafting, tiny, results):
    engine = drafting(tiny, tiny, quantize="int8")
    engine.generate([SHARED], max_tokens=1)
    assert not any(result.draft_passes for result in results)
    engine.generate([[*SHARED, 1]], max_tokens=30)
    results.clear()
    engine.generate([[*SHARED, 2]], max_tokens=30)
    first_pass = next(result.draft_passes[0] for result in results if result.draft_passes)
    assert first_pass.tokens == len(SHARED) + 2 - 2 * BLOCK_SIZE
    assert total(results, "wrong_guesses") == 0


EQUALS = dict.fromkeys(b"abc", 40.0)  # With so little choice, two models that share their noise often agree.
OPTIONS = {
    "greedy": {"temperature": 0},
    "filters and penalties": {"top_p": 0.9, "top_logprobs": 2, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
    "a minimum length": {"min_tokens": 40, "stop_token_ids": (ord("a"),)},
    "a grammar": {"grammar": 'start: (/[a-c]{5}/ "-and-"){6}'},
    "a grammar that holds back the end": {"grammar": "start: /[a-c]{25,}/", "logit_bias": EQUALS | {END: 40.0}},
}


@pytest.mark.parametrize("case", OPTIONS)
def test_another_model_changes_no_answer(drafting, tiny, model, results, case):
    options = SEEDED | {"temperature": 3, "logit_bias": EQUALS} | OPTIONS[case]
    expected = plain(tiny).generate(PROMPTS, **options)
    engine = drafting(tiny, model("mistral-window"), **CRAMPED)
    answers = engine.generate(PROMPTS, **options)
    assert (engine.failures, answers) == ({}, expected)
    assert total(results, "right_guesses") > 0
    assert total(results, "wrong_guesses") > 0


def test_a_recurrent_answer_leaves_a_snapshot_that_the_next_turn_resumes_from(drafting, model, monkeypatch):
    folder = model("qwen3.5")
    spoil_passes(monkeypatch)
    engine = drafting(folder, folder, quantize="int8")
    (first,) = engine.generate([[1]], **SEEDED)
    (second,) = engine.generate([[1, *first.tokens, 2]], **SEEDED)
    assert second.cached_tokens == 2 * BLOCK_SIZE
    assert [second] == plain(folder, quantize="int8").generate([[1, *first.tokens, 2]], **SEEDED)


@pytest.mark.parametrize("drafting", ["on the device"], indirect=True)
def test_drafts_on_the_device_never_make_the_host_wait(drafting, tiny, results, monkeypatch):
    monkeypatch.delattr(HostGuesser, "extend")
    engine = drafting(tiny, tiny)
    engine.generate(PROMPTS, **SEEDED)
    assert total(results, "right_guesses") > 100
    assert engine.runner.kernels.device.waits == 0


@SLOW_IF_INTERPRETED
@pytest.mark.triton
def test_the_gpus_kernels_draft_and_recover_from_a_rejection(model, monkeypatch):
    """The steps are written out, since each pass takes the interpreter seconds. The second guess is spoiled."""
    folder = model("qwen3.5")
    (expected,) = plain(folder, dtype="float32").generate([[1, 2]], **SEEDED)
    spoil_passes(monkeypatch, lambda number: number == 2)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 4}
    runner = LocalEngine(folder, draft_model=folder, device=TRITON, dtype="float32", **sizes).runner
    request = NewRequest(0, [1, 2], 0, Options(**SEEDED, logprobs=True))
    steps = [Step(1, [request], blocks=[(0, 0, 0, 0), (0, 1, 0, 0)], decodes=[], chunks=[(0, 2)])]
    for cached in (0, 3):
        work = DraftWork(chunks=[], rows={0: cached}, acceptance=1.0, min_gain=0.0)
        steps.append(Step(len(steps) + 1, [], [], [0], [], {0: 2}, min_acceptance=[0.0, 0.0], draft_work=work))
    for step in steps:
        runner.launch(step)
    results = runner.collect(wait=True)
    assert [result.tokens for result in results] == [
        [expected.tokens[:1]],
        [expected.tokens[1:3]],
        [expected.tokens[3:6]],
    ]
    logprobs = [logprob for result in results for logprob, _ in result.logprobs[0]]
    assert logprobs == pytest.approx(expected.logprobs[:6], abs=0.02)


@pytest.mark.parametrize("vocab_size", [260, 640])
def test_the_embedding_may_be_padded_differently(tiny, tmp_path, results, vocab_size):
    """The target has 300 ids, and is made to use one that the smaller draft model lacks."""
    draft_model = save_checkpoint(tmp_path, "llama", vocab_size=vocab_size)
    options = SEEDED | {"temperature": 3, "logit_bias": EQUALS | {299: 40.0}}
    answers = LocalEngine(tiny, draft_model=draft_model).generate([[299]], **options)
    assert total(results, "right_guesses") > 0
    assert 299 in answers[0].tokens
    assert answers == plain(tiny).generate([[299]], **options)


def test_another_vocabulary_is_refused_before_any_weights_are_read(tiny, tmp_path, monkeypatch):
    path = save_checkpoint(tmp_path, "llama") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    path.write_text(json.dumps(tokenizer))
    monkeypatch.delattr(startup, "load_model")
    with pytest.raises(StartError, match="another vocabulary: token 97 is 'b' in the draft model, and 'a' in the"):
        LocalEngine(tiny, draft_model=tmp_path)


def test_a_draft_model_with_speculation_off_is_refused(tiny):
    with pytest.raises(StartError, match="--no-speculate"):
        LocalEngine(tiny, draft_model=tiny, speculate=False)
