"""Speculative decoding: the n-gram drafter, the seam for other drafters, and how drafts are laid out."""

from array import array

import pytest
import torch

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.engine.runner import startup
from chairlift.engine.runner.drafters.interface import Draft, DraftRequest
from chairlift.engine.runner.drafters.ngram import MOST_SEARCHED_TOKENS, NgramDrafter, as_text
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.scheduling.costs import Work
from chairlift.kernels.devices import Host
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.engines import LocalEngine, random_prompt


def admitting(prompts, computed=0):
    new_requests = [NewRequest(row, prompt, computed, Options()) for row, prompt in enumerate(prompts)]
    return Step(1, new_requests, blocks=[], decodes=[], chunks=[])


def ngram_drafter(rows=1):
    """A function from the sequence that all rows have to the first row's drafted tokens."""
    drafter = NgramDrafter()
    drafter.begin_step(admitting([[0]] * rows))

    def draft(tokens, min_acceptance):
        return drafter.propose([DraftRequest(row, tokens, min_acceptance) for row in range(rows)])[0].tokens

    return draft


def test_the_ngram_drafter_copies_what_followed_and_learns_to_give_up():
    text = list(b"the lift climbs slowly; the lift cl")
    assert bytes(ngram_drafter()(text, [0.1] * 4)) == b"imbs"
    assert ngram_drafter()(text, [0.95]) == []
    draft = ngram_drafter()
    noise = random_prompt(2000, vocabulary=8)
    assert sum(len(draft(noise[:end], [0.4])) for end in range(1, 2000)) < 100


def test_the_longest_ngram_wins_over_a_later_and_shorter_one():
    assert ngram_drafter()([1, 2, 3, 10, 2, 3, 11, 3, 12, 1, 2, 3], [0.1]) == [10]


def test_every_token_is_one_character():
    tokens = [0, 65, 0xD83D, 0xDE00, 262_143, 0, 0]
    assert [ord(character) for character in as_text(array("i", tokens))] == tokens


def test_one_row_searches_a_whole_long_context_and_many_rows_share_that_work():
    quote = [1, 2, 3, 4, 5]
    tokens = array("i", [*quote, *range(10, MOST_SEARCHED_TOKENS // 32), *quote[:-1]])
    assert ngram_drafter(rows=1)(tokens, [0.1]) == [5]
    assert ngram_drafter(rows=4)(tokens, [0.1]) == []


def test_a_rows_last_token_and_its_draft_are_one_span_after_the_plain_decodes():
    input_batch = InputBatch(Host(), Capacity("cpu", 0, BLOCK_SIZE, 64, 4, 32), vocabulary=32, span_tokens=4)
    input_batch.load(admitting([[1] * 10] * 3, computed=9))
    inputs = input_batch.load(Step(2, [], [], decodes=[0, 1, 2], chunks=[]), {0: [5, 6, 7], 2: [8] * 5})
    batch = input_batch.batch(32, has_prompts=True)
    assert inputs.has_spans
    assert batch.decode_count.item() == 1
    assert batch.spans[: batch.span_count].tolist() == [[0, 1], [1, 4], [5, 4], [9, 2]]  # The last is cut at 4 tokens.
    sample_at = batch.sample_at[: batch.sample_count]
    assert batch.rows[sample_at].tolist() == [0] * 4 + [1] + [2] * 6
    assert batch.positions[sample_at].tolist() == [*range(9, 13), 9, *range(9, 15)]
    assert batch.token_table[0, 9:13].tolist() == [1, 5, 6, 7]


def test_the_cost_of_drafts_does_not_count_the_context_again():
    assert Work(tokens=2, rows=2, context=2000).with_drafts(6) == Work(tokens=8, rows=8, context=2006, pairs=6000)


class KnowingDrafter:
    """Stands for a draft model. It keeps a table on the device, with each row's whole text, and is always right."""

    def __init__(self, texts, kernels, capacity):
        self.texts = texts
        self.table = kernels.device.zeros((capacity.max_num_seqs, 128), torch.int32)
        self.batch_sizes = []

    def begin_step(self, step):
        for new in step.new_requests:
            text = self.texts[new.request]
            self.table[new.row, : len(text)] = torch.tensor(text)

    def propose(self, requests):
        self.batch_sizes.append(len(requests))
        return [
            Draft(self.table[row, len(tokens) :][: len(needed)].tolist(), chances=[1.0] * len(needed))
            for row, tokens, needed in requests
        ]


@pytest.mark.parametrize("temperature", [0, 1])
def test_another_drafter_is_called_once_for_the_batch_and_saves_steps(tiny, monkeypatch, temperature):
    prompts = [random_prompt(20, seed) for seed in range(3)]
    options = {"max_tokens": 60, "temperature": temperature, "seed": 1, "repetition_penalty": 1.2}
    expected = LocalEngine(tiny, speculate=False).generate(prompts, **options)
    texts = {number + 1: prompt + expected[number].tokens for number, prompt in enumerate(prompts)}
    drafters = []

    def choose_drafter(settings, kernels, capacity):
        drafters.append(KnowingDrafter(texts, kernels, capacity))
        return drafters[0]

    monkeypatch.setattr(startup, "choose_drafter", choose_drafter)
    engine = LocalEngine(tiny)
    assert engine.generate(prompts, **options) == expected
    assert len(drafters[0].batch_sizes) < engine.events.count("step") < 20
    assert max(drafters[0].batch_sizes) == 3
