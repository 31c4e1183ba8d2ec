"""Tensor parallelism, on CPU ranks."""

import os
import signal

import psutil
import pytest

from chairlift import StartError, launch
from tests.support.checkpoints import TINY_MODELS, save_checkpoint
from tests.support.engines import LocalEngine, random_prompt
from tests.support.processes import pid_of

PROMPT = random_prompt(70)
OPTIONS = {
    "max_tokens": 300,
    "temperature": 0.3,
    "seed": 1,
    "logprobs": True,
    "logit_bias": dict.fromkeys(b"abc", 20.0),
}
OTHER_FAMILIES = ("qwen3.5-moe", "gemma4-small", "gemma4-large")
MODELS = {name: TINY_MODELS[name] for name in OTHER_FAMILIES}
MODELS["llama"] = ("llama", {"attention_bias": True, "mlp_bias": True})


def assert_close(result, expected):
    assert result.token_ids == expected.tokens
    assert result.logprobs == pytest.approx(expected.logprobs, abs=0.02)


@pytest.mark.parametrize("name", ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_FAMILIES)])
def test_two_ranks_match_one(name, tmp_path):
    family, fields = MODELS[name]
    options = OPTIONS | {"max_tokens": 30}
    expected = LocalEngine(save_checkpoint(tmp_path, family, **fields)).generate([PROMPT, PROMPT[:3]], **options)
    with launch(tmp_path, device="cpu", tensor_parallel_size=2, max_num_batched_tokens=48) as client:
        for result, answer in zip(client.generate_many([PROMPT, PROMPT[:3]], **options), expected, strict=True):
            assert_close(result, answer)
        assert client.generate("Hi", structured_outputs={"choice": ["yes"]}).text == "yes"


@pytest.mark.slow
def test_a_stream_goes_on_when_any_rank_or_the_scheduler_is_killed(tiny):
    (expected,) = LocalEngine(tiny).generate([PROMPT], **OPTIONS)
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(tiny, device="cpu", tensor_parallel_size=2, share_outputs="none") as client:
        for victim in ("executor-1", "executor", "scheduler"):
            stream = client.stream(PROMPT, **OPTIONS)
            pid = pid_of(client.info().log, victim)
            whole = next(stream)
            os.kill(pid, signal.SIGKILL)
            for delta in stream:
                whole.extend(delta)
            assert_close(whole, expected)
            client.generate("Is it back?", max_tokens=1)
        ranks = [psutil.Process(pid_of(client.info().log, name)) for name in ("executor", "executor-1")]
        assert {connection.laddr.ip for rank in ranks for connection in rank.net_connections()} == {"127.0.0.1"}


@pytest.mark.slow
def test_the_default_model_runs_on_three_ranks_and_not_on_two():
    """In float32, since bfloat16 products would turn the ranks' other order of sums into other roundings."""
    with pytest.raises(StartError, match=r"cannot be split over 2 ranks\. These sizes work: 1, 3\."):
        launch(tensor_parallel_size=2)
    options = {"max_tokens": 12, "temperature": 0, "logprobs": True}
    with launch(device="cpu", dtype="float32", tensor_parallel_size=3) as client:
        split = client.generate("The capital of France is", **options)
    with launch(device="cpu", dtype="float32") as client:
        whole = client.generate("The capital of France is", **options)
    assert (split.text, split.logprobs) == (whole.text, pytest.approx(whole.logprobs, abs=0.005))
