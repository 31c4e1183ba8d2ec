"""`allowed_token_ids` and `bad_words`, from the tokenizer's filter to the tokens that are drawn."""

import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import NoBadWordsLogitsProcessor

from chairlift.engine.encoded import OutputRules, Thinking
from chairlift.engine.protocol import Options
from chairlift.engine.runner.constraint import Constraint
from chairlift.engine.text.token_filter import make_token_filter
from chairlift.engine.weights.checkpoint import read_checkpoint
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.checkpoints import END, load_reference
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt

ALLOWED = tuple(b"abcd")
BAD_WORDS = ("d", "aa", "bbb", "bcb", "cc")


def filter_of(vocab_size, **options):
    """For a tokenizer whose tokens are bytes."""
    return make_token_filter(Options(**options), lambda text: list(text.encode()), vocab_size)


@pytest.fixture
def token_filter(tiny):
    return filter_of(read_checkpoint(tiny).config.vocab_size, allowed_token_ids=ALLOWED, bad_words=BAD_WORDS)


def allowed_by(constraint, tokens, draft=()):
    mask = np.zeros(4, np.uint32)
    constraint.fill(tokens, mask, draft)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


@given(st.lists(st.text("abc", min_size=1, max_size=4), min_size=1), *[st.text("abc", max_size=6)] * 3)
def test_bad_words_ban_what_transformers_bans_after_any_output_and_draft(words, prompt, output, draft):
    constraint = Constraint(Options(), OutputRules(token_filter=filter_of(128, bad_words=tuple(words))), compiled=None)
    constraint.prompt_tokens = len(prompt)
    allowed = allowed_by(constraint, list((prompt + output).encode()), list(draft.encode()))

    ban = NoBadWordsLogitsProcessor([list(word.encode()) for word in words])
    seen = torch.tensor([list(f"....{output}{draft}".encode())])  # As in vLLM, no word begins in the prompt.
    assert allowed == ban(seen, torch.zeros(1, 128))[0].isfinite().nonzero().ravel().tolist()


def test_thinking_that_has_spent_its_budget_ends_even_if_its_end_token_is_not_allowed():
    rules = OutputRules(
        thinking=Thinking(start=1, end=2, state="open"), token_filter=filter_of(128, allowed_token_ids=(7,))
    )
    constraint = Constraint(Options(thinking_token_budget=1), rules, compiled=None)
    assert [allowed_by(constraint, output) for output in ([], [7], [7, 2])] == [[7], [2], [7]]


@pytest.mark.parametrize("device", ["cpu", pytest.param(TRITON, marks=SLOW_TRITON)])
def test_the_greedy_answer_is_that_of_transformers(tiny, token_filter, device):
    prompt = list(b"Hello")
    expected = load_reference(tiny).generate(
        torch.tensor([prompt]),
        max_new_tokens=12,
        do_sample=False,
        bad_words_ids=[list(word.encode()) for word in BAD_WORDS],
        prefix_allowed_tokens_fn=lambda *_: list(ALLOWED),
    )
    (answer,) = LocalEngine(tiny, device=device).generate([prompt], max_tokens=12, token_filter=token_filter)
    assert prompt + answer.tokens == expected[0].tolist()


@pytest.mark.parametrize("has_draft_model", [False, True])
def test_drafts_preemption_and_neighbours_change_no_answer(tiny, token_filter, has_draft_model):
    prompts = [list(b"abcab" * 9), random_prompt(70), list(b"abab" * 9)]
    options = {"max_tokens": 90, "temperature": 0.5, "seed": 1, "token_filter": token_filter}
    alone = LocalEngine(tiny, speculate=False, threads=1)
    expected = [alone.generate([prompt], **options)[0] for prompt in prompts]
    for answer in expected:
        assert set(answer.tokens) == set(b"abc")
        assert not any(word.encode() in bytes(answer.tokens) for word in BAD_WORDS)

    drafts = {"draft_model": tiny} if has_draft_model else {}
    engine = LocalEngine(tiny, kv_cache_tokens=9 * BLOCK_SIZE, threads=1, **drafts)
    assert engine.generate(prompts, **options) == expected
    assert engine.drafted
    assert "request_preempted" in engine.events


def test_a_grammar_and_bad_words_both_hold_or_the_request_fails_alone(tiny):
    engine = LocalEngine(tiny, threads=1)
    no_doubles = filter_of(read_checkpoint(tiny).config.vocab_size, bad_words=("aa", "bb"))
    possible = engine.add([1], "start: /[ab]{9}/", max_tokens=20, temperature=1, token_filter=no_doubles)
    impossible = engine.add([1], "start: /a{9}/", max_tokens=20, token_filter=no_doubles)
    answer, _ = engine.finish(possible, impossible)
    assert re.fullmatch(rb"(ab){4}a|(ba){4}b", bytes(answer.tokens[:-1]))
    assert answer.tokens[-1] == END
    failure = engine.failures[impossible]
    assert (failure.code, "bad_words" in failure.message) == ("invalid_request", True)
