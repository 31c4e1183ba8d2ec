"""Penalties, log-probabilities, grammars and speculation, under run-ahead, preemption and the prefix cache."""

import re

import pytest
import torch

from chairlift.kernels.paging import BLOCK_SIZE
from tests.support import oracle
from tests.support.checkpoints import END, TINY_MODELS, load_reference, reference_logprobs, save_checkpoint
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt

PROMPT = random_prompt(70)
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2, "logit_bias": {7: 3.0}}
FEW_TOKENS = dict.fromkeys(b"abc", 14.0)  # The model then repeats itself enough to be guessed, and not always.
DEVICES = ["cpu", pytest.param(TRITON, marks=SLOW_TRITON)]


def pressed(tiny, device):
    """An engine in which the next request finds its first block cached, and is then preempted."""
    sizes = {"kv_cache_tokens": 5 * BLOCK_SIZE, "max_num_batched_tokens": 32, "max_num_seqs": 2}
    engine = LocalEngine(tiny, device=device, policy="fcfs", speculate=False, **sizes)
    engine.generate([PROMPT[:33]], max_tokens=1)
    engine.add([1] * 28, max_tokens=14)
    return engine


@pytest.mark.parametrize("device", DEVICES)
def test_penalties_and_logprobs_match_transformers(tiny, device):
    engine = pressed(tiny, device)
    reference = load_reference(tiny)
    prompt = PROMPT + random_prompt(22, seed=1)
    (answer,) = engine.finish(engine.add(prompt, max_tokens=12, top_logprobs=3, prompt_logprobs=True, **PENALTIES))
    assert ("request_preempted" in engine.events, answer.cached_tokens) == (True, 0)

    tokens = prompt + answer.tokens
    expected = reference_logprobs(reference, tokens[:1], tokens[1:])
    reported = answer.prompt_logprobs + list(zip(answer.logprobs, answer.top_logprobs, strict=True))
    for position, (row, (logprob, top_logprobs)) in enumerate(zip(expected, reported, strict=True), 1):
        assert logprob == pytest.approx(float(row[tokens[position]]), abs=0.05)
        assert [value for _, value in top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=0.05)
    for row, token, rank in zip(expected[: len(prompt) - 1], prompt[1:], answer.prompt_ranks, strict=True):
        assert (row > row[token] + 0.05).sum() < rank <= (row > row[token] - 0.05).sum()
    with torch.no_grad():
        logits = reference(torch.tensor([tokens])).logits[0]
    for position in range(len(prompt), len(tokens)):
        adjusted = oracle.adjust(logits[position - 1], tokens[:position], len(prompt), **PENALTIES)
        assert adjusted[tokens[position]] > adjusted.max() - 0.05


def test_penalties_count_the_part_of_a_prompt_that_was_cached(tiny):
    engine = LocalEngine(tiny)
    options = {"repetition_penalty": 5.0, "max_tokens": 30}
    engine.generate([random_prompt(70, seed=5), PROMPT])
    (warm,) = engine.generate([PROMPT], **options)
    assert ([warm], warm.cached_tokens) == (LocalEngine(tiny).generate([PROMPT], **options), 64)


@pytest.mark.parametrize("device", DEVICES)
def test_a_grammar_holds_through_preemption_and_an_end_token_waits_for_the_minimum_length(tiny, device):
    engine = pressed(tiny, device)
    prompt = PROMPT + random_prompt(22, seed=1)
    (answer,) = engine.finish(engine.add(prompt, "start: /[a-c]{7}-[0-9]{2}/", max_tokens=30, temperature=1))
    assert re.fullmatch(rb"[a-c]{7}-[0-9]{2}", bytes(answer.tokens[:-1]))
    assert (answer.tokens[-1], "request_preempted" in engine.events) == (END, True)
    (answer,) = engine.generate([[1]], min_tokens=3, stop_token_ids=(9,), logit_bias={9: 100.0})
    assert (answer.tokens.index(9), answer.reason) == (3, "stop")


@pytest.mark.parametrize("options", [
    {"temperature": 0}, {"temperature": 0.5, "top_p": 0.9, "top_logprobs": 2}, {"temperature": 0.2, **PENALTIES},
    {"temperature": 0.4, "min_tokens": 40, "stop_token_ids": (ord("a"),)}, {"grammar": "start: /(ab|c){60}/"},
], ids=str)  # fmt: skip
@pytest.mark.parametrize("blocks", [9, 100])
def test_speculation_changes_no_answer(tiny, options, blocks):
    prompts = [list(b"abcab" * 9), list(b"abcab" * 9), PROMPT]
    options = options | {"logit_bias": FEW_TOKENS}
    plain, drafting = (LocalEngine(tiny, speculate=on, kv_cache_tokens=blocks * BLOCK_SIZE) for on in (False, True))
    for seed in range(3):
        expected = plain.generate(prompts, max_tokens=90, seed=seed, **options)
        assert drafting.generate(prompts, max_tokens=90, seed=seed, **options) == expected
    assert (plain.drafted, drafting.drafted > 0) == (0, True)


@pytest.mark.parametrize("name", ["mistral-window-in-one-layer", "qwen2-groups-of-7", "gemma4-small", "qwen3.5"])
def test_speculation_changes_no_bit_with_windows_states_or_drafts_longer_than_a_span(tmp_path, name):
    model_type, fields = TINY_MODELS[name]
    folder = save_checkpoint(tmp_path, model_type, **fields)
    prompts = [list(b"abcab" * 50), PROMPT]
    options = {"max_tokens": 90, "temperature": 0.5, "seed": 1, "logit_bias": FEW_TOKENS}
    drafting = LocalEngine(folder)
    assert drafting.generate(prompts, **options) == LocalEngine(folder, speculate=False).generate(prompts, **options)
    assert drafting.drafted


@pytest.mark.parametrize("device", ["cpu", pytest.param(TRITON, marks=pytest.mark.triton)])
def test_accepted_drafts_save_steps_and_have_the_right_logprobs(tiny, device):
    engine = LocalEngine(tiny, device=device, max_num_batched_tokens=16, max_num_seqs=2)
    prompt = [97] * 12
    (answer,) = engine.generate([prompt], max_tokens=30, logit_bias={97: 100.0})
    expected = reference_logprobs(load_reference(tiny), prompt, answer.tokens)[:, 97]
    assert answer.logprobs == pytest.approx(expected.tolist(), abs=0.05)
    assert engine.events.count("step") < 20
