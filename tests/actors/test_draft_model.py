"""A draft model in a whole engine, with its processes."""

import os
import signal

import pytest

from chairlift import launch
from tests.support.checkpoints import save_checkpoint
from tests.support.processes import logged, pid_of

pytestmark = pytest.mark.slow

# Two random models agree often if they may choose between only a few tokens.
OPTIONS = {"max_tokens": 600, "logprobs": True, "seed": 1, "logit_bias": dict.fromkeys(b"abc", 40.0)}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("deep"), "llama", num_hidden_layers=40)


def test_answers_are_those_without_drafts_through_a_killed_executor_and_the_usage_counts_the_drafts(deep, tiny):
    with launch(deep, device="cpu", speculate=False) as plain:
        expected = {each: plain.generate("Hello", temperature=each, **OPTIONS) for each in (0, 4)}
    with launch(deep, device="cpu", draft_model=tiny) as engine:
        log = engine.info().log
        for temperature, answer in expected.items():
            pid = pid_of(log, "executor")
            stream = engine.stream("Hello", temperature=temperature, **OPTIONS)
            whole = next(stream)
            while len(whole.token_ids) < 20:
                whole.extend(next(stream))
            os.kill(pid, signal.SIGKILL)
            for delta in stream:
                whole.extend(delta)
            assert (whole.token_ids, whole.logprobs) == (answer.token_ids, answer.logprobs)
            assert pid_of(log, "executor") != pid
        undisturbed = engine.generate("Hello", temperature=4, **OPTIONS)
    (received,) = logged(log, "request_received", request=undisturbed.request)
    restarted = logged(log, "engine_ready")[-1]["ts"]
    assert any(step["draft_seconds"] for step in logged(log, "step") if restarted < step["ended"] < received["ts"])
    steps = [step for step in logged(log, "step") if step["ended"] > received["ts"]]
    accepted = sum(sum(step["accepted"]) for step in steps)
    assert undisturbed.usage.accepted_draft_tokens == accepted > 0
    assert undisturbed.usage.rejected_draft_tokens == sum(step["drafted"] for step in steps) - accepted


def test_tensor_parallel_ranks_draft_alike_even_beside_a_grammar(deep, tiny):
    options = [
        OPTIONS | {"max_tokens": 60, "temperature": 4},
        {"structured_outputs": {"regex": "(ab|c-){20}"}, "seed": 1},
    ]
    answers = []
    for settings in ({"speculate": False}, {"draft_model": tiny}):
        with launch(deep, device="cpu", tensor_parallel_size=2, **settings) as engine:
            answers.append([answer.token_ids for answer in engine.generate_many(["Hello"] * 2, options)])
            log = engine.info().log
    assert answers[0] == answers[1]
    assert any(step["draft_seconds"] for step in logged(log, "step"))
