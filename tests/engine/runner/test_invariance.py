"""Nothing that the engine does to a request changes its answer."""

import math
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from chairlift import RequestError
from chairlift.kernels.gpu.graphs import GraphRecorder
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.checkpoints import errors, load_reference
from tests.support.engines import ON_GPU, TRITON, LocalEngine, random_prompt

B = BLOCK_SIZE
PROMPT = random_prompt(300)
SEEDED = {"max_tokens": 70, "temperature": 0.9, "top_p": 0.9, "seed": 7}


@pytest.fixture(scope="module")
def cold(tiny):
    return LocalEngine(tiny, prefix_cache=False)


@pytest.fixture(scope="module")
def alone(cold):
    return cold.generate([PROMPT], **SEEDED)[0]


def add_crowd(engine, count, longest=120):
    dice = random.Random(count)
    prompts = [random_prompt(dice.randint(1, longest), seed + 1) for seed in range(count)]
    return {
        engine.add(prompt, max_tokens=dice.randint(1, longest), temperature=dice.choice([0, 1]), top_k=seed): prompt
        for seed, prompt in enumerate(prompts)
    }


def test_a_request_is_the_same_among_thirty_others(tiny, alone):
    engine = LocalEngine(tiny)
    add_crowd(engine, 30)
    assert engine.finish(engine.add(PROMPT, **SEEDED)) == [alone]


@pytest.mark.parametrize("chunk", [1, 7, 32, 100])
def test_a_request_is_the_same_at_any_chunk_size(tiny, alone, chunk):
    assert LocalEngine(tiny, max_num_batched_tokens=chunk).generate([PROMPT], **SEEDED) == [alone]


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_request_is_the_same_after_preemption_which_counts_as_no_cache_hit(tiny, alone, prefix_cache):
    engine = LocalEngine(tiny, kv_cache_tokens=13 * B, prefix_cache=prefix_cache, policy="fcfs")
    engine.add([1], max_tokens=200)
    (answer,) = engine.finish(engine.add(PROMPT, **SEEDED))
    assert "request_preempted" in engine.events
    assert (answer, answer.cached_tokens) == (alone, 0)


def test_the_real_model_gives_the_same_bits_alone_and_in_a_crowd(real_client):
    options = {"max_tokens": 12, "seed": 3, "logprobs": True, "temperature": 1}
    alone = real_client.generate("The lift " * 30, **options, cache_salt="alone")
    *_, crowded = real_client.generate_many([f"Count to {i}:" for i in range(30)] + ["The lift " * 30], **options)
    assert (crowded.token_ids, crowded.logprobs) == (alone.token_ids, alone.logprobs)


@pytest.mark.parametrize("length", [B - 1, B, B + 1, 2 * B])
def test_a_repeated_prompt_gives_the_cold_answer_and_computes_at_least_one_token(tiny, cold, length):
    prompt = PROMPT[:length]
    engine = LocalEngine(tiny)
    together = engine.generate([prompt, prompt])
    in_turn = engine.generate([prompt])
    assert together + in_turn == cold.generate([prompt]) * 3
    assert [answer.cached_tokens for answer in together + in_turn] == [0, *[(length - 1) // B * B] * 2]


def test_the_next_turn_of_a_conversation_finds_the_generated_tokens(tiny, cold):
    engine = LocalEngine(tiny)
    turn = PROMPT[:10] + engine.generate([PROMPT[:10]], max_tokens=3 * B)[0].tokens + [5]
    (answer,) = engine.generate([turn])
    assert ([answer], answer.cached_tokens) == (cold.generate([turn]), 3 * B)


def test_a_salt_keeps_caches_apart(tiny):
    engine = LocalEngine(tiny)
    hits = [engine.generate([PROMPT], cache_salt=salt)[0].cached_tokens for salt in ("a", "b", "", "a")]
    assert hits == [0, 0, 0, 9 * B]


def test_a_prefix_that_is_evicted_while_its_request_waits_is_computed_again(tiny, alone):
    engine = LocalEngine(tiny, kv_cache_tokens=12 * B, policy="fcfs")
    engine.generate([PROMPT])
    engine.add(random_prompt(12 * B - 8, seed=1))
    (answer,) = engine.finish(engine.add(PROMPT, **SEEDED))
    assert (answer, answer.cached_tokens) == (alone, 0)


@pytest.mark.parametrize("churn", [0, 8 * B, 11 * B])
def test_a_prompt_that_was_aborted_part_way_gives_the_cold_answer(tiny, alone, churn):
    engine = LocalEngine(tiny, kv_cache_tokens=12 * B, max_num_batched_tokens=100)
    request = engine.add(PROMPT)
    engine.step()
    engine.scheduler.finish(request, "abort")
    engine.generate([random_prompt(churn + 1, seed=1)])
    assert engine.generate([PROMPT], **SEEDED) == [alone]


def test_a_prompt_larger_than_the_pool_is_refused_and_an_output_larger_than_it_ends_by_length(tiny):
    engine = LocalEngine(tiny, kv_cache_tokens=2 * B)
    with pytest.raises(RequestError, match="maximum context length is 65 tokens, and its 300 tokens leave no room"):
        engine.add(PROMPT)
    (answer,) = engine.generate([PROMPT[:40]], max_tokens=1000)
    assert (len(answer.tokens), answer.reason) == (2 * B + 1 - 40, "length")
    assert "request_preempted" not in engine.events


def test_logits_that_are_not_finite_fail_only_their_own_request(tiny, tmp_path, alone):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file)
    poison = min(set(range(300)) - set(PROMPT + alone.tokens))
    tensors["model.embed_tokens.weight"][poison] = math.nan
    save_file(tensors, file)
    engine = LocalEngine(file.parent)
    bad, good = engine.finish(engine.add([1, poison]), engine.add(PROMPT, **SEEDED))
    assert (bad.reason, bad.tokens, good) == ("error", [], alone)


@pytest.mark.triton
def test_triton_steps_are_right_under_run_ahead_with_aborts_and_preemption(tiny):
    engine = LocalEngine(tiny, device=TRITON, kv_cache_tokens=4 * B, max_num_batched_tokens=32, max_num_seqs=4)
    prompts = {engine.add(prompt, max_tokens=36): prompt for prompt in (PROMPT[:30], PROMPT[1:31], PROMPT[:9])}
    for _ in range(4):
        engine.step()
    engine.scheduler.finish(prompts.popitem()[0], "abort")
    reference = load_reference(tiny)
    for prompt, answer in zip(prompts.values(), engine.finish(*prompts), strict=True):
        assert len(answer.tokens) == 36
        assert max(errors(reference, prompt, answer.tokens, answer.logprobs)) < 0.05
    assert "request_preempted" in engine.events


@pytest.mark.triton
@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
def test_replayed_graphs_give_what_eager_steps_give(tiny, monkeypatch):
    def answers():
        # Without drafts, since timing decides on those, and a GPU's results vary slightly with the batch.
        engine = LocalEngine(tiny, device="cuda", dtype="bfloat16", max_num_batched_tokens=32, speculate=False)
        return engine.finish(*add_crowd(engine, 20))

    replayed = answers()
    monkeypatch.setattr(GraphRecorder, "record", lambda self, operations: operations)
    assert answers() == replayed
