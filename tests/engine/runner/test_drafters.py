"""Drafts without a model: from n-grams and from grammars, and how they are laid out."""

from array import array

import pytest

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.speculation.ngram import END_OF_TEXT, NgramMatcher, as_text
from chairlift.engine.runner.speculation.row_draft import RowDraft
from chairlift.engine.scheduling.costs import Work
from chairlift.kernels.devices import Host
from chairlift.kernels.paging import BLOCK_SIZE
from tests.support.engines import LocalEngine, random_prompt


def ngram_drafter(max_searched=1 << 20, eos_token_ids=(), earlier_outputs=""):
    """A function from one growing sequence to its drafted tokens."""
    state = RequestState(1, array("i"), list(eos_token_ids), Options())
    matcher = NgramMatcher(earlier_outputs)

    def draft(tokens, min_acceptance):
        state.tokens = tokens
        draft = RowDraft(state, matcher.look_ahead(tokens, max_searched), min_acceptance)
        draft.add_guesses_without_model()
        return draft.tokens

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


def test_a_draft_takes_each_token_from_the_likelier_text_and_stops_at_an_earlier_outputs_end():
    earlier = f"open(ab){END_OF_TEXT}open(ac){END_OF_TEXT}"
    assert bytes(ngram_drafter(earlier_outputs=earlier)(list(b"ox; open("), [0.0] * 9)) == b"ac)"
    assert bytes(ngram_drafter(earlier_outputs=earlier)(list(b"open(xy) open("), [0.1] * 2)) == b"xy"
    assert bytes(ngram_drafter(earlier_outputs=earlier)(list(b"(ac); open("), [0.0] * 4)) == b"ac);"


def test_every_token_is_one_character():
    tokens = [0, 65, 0xD83D, 0xDE00, 262_143, 0, 0]
    assert [ord(character) for character in as_text(array("i", tokens))] == tokens


def test_only_the_end_of_a_text_that_is_too_long_is_searched():
    quote = [1, 2, 3, 4, 5]
    tokens = array("i", [*quote, *range(10, 1000), *quote[:-1]])
    assert ngram_drafter(max_searched=32_000)(tokens, [0.1]) == [5]
    assert ngram_drafter(max_searched=8000)(tokens, [0.1]) == []


def test_a_draft_stops_before_an_end_token():
    assert ngram_drafter(eos_token_ids=[6])([1, 2, 3, 4, 5, 6, 7, 1, 2, 3, 4], [0.1] * 3) == [5]


def test_a_rows_last_token_and_its_draft_are_one_span_after_the_plain_decodes():
    input_batch = InputBatch(Host(), Capacity("cpu", 0, BLOCK_SIZE, 64, 4, 32), vocab_size=32, max_span_tokens=4)
    input_batch.load(Step(1, [NewRequest(row, [1] * 10, 9, Options()) for row in range(3)], [], [], []))
    inputs = input_batch.prepare(Step(2, [], [], decodes=[0, 1, 2], chunks=[]), draft_lengths={0: 3, 2: 5})
    batch = input_batch.batch(32, has_prompts=True)
    assert inputs.has_chunks_or_drafts
    assert (batch.decode_count.item(), batch.kept_run_count.item(), batch.run_count.item()) == (1, 1, 3)
    assert batch.spans[: batch.span_count].tolist() == [[0, 1], [1, 4], [5, 4], [9, 2]]  # The last is cut at 4 tokens.
    sample_at = batch.sample_at[: batch.sample_count]
    assert batch.rows[sample_at].tolist() == [1] + [0] * 4 + [2] * 6
    assert batch.positions[sample_at].tolist() == [9, *range(9, 13), *range(9, 15)]


def test_the_cost_of_drafts_does_not_count_the_context_again():
    assert Work(tokens=2, rows=2, context=2000).with_drafts(6) == Work(tokens=8, rows=8, context=2006, pairs=6000)


def test_text_that_a_grammar_forces_is_drafted(tiny):
    engine = LocalEngine(tiny)
    (answer,) = engine.generate([[1]], grammar='start: "abcdefghijklmnopqrstuvwxyz012345"', max_tokens=100)
    assert bytes(answer.tokens[:-1]) == b"abcdefghijklmnopqrstuvwxyz012345"
    assert 20 < engine.drafted < 32
    assert engine.events.count("step") < 10


@pytest.mark.parametrize("rule", ['word[stop="c"]', "word[max_tokens=4]"])
def test_a_grammar_that_cannot_be_rewound_gets_no_drafts(tiny, rule):
    options = {"grammar": f'start: (word "----"){{4}}\n{rule}: /[a-c]+/', "temperature": 2, "seed": 1, "max_tokens": 40}
    engine = LocalEngine(tiny)
    assert engine.generate([[1]], **options) == LocalEngine(tiny, speculate=False).generate([[1]], **options)
    assert (engine.drafted, engine.failures) == (0, {})
