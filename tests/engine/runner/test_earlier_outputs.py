"""A request drafts from the earlier outputs of its own key, salt and adapter, and from no others."""

from array import array

import pytest
from msgspec import structs

from chairlift.engine.messages import NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.engine.runner.in_flight import RequestState
from chairlift.engine.runner.speculation import earlier_outputs
from chairlift.engine.runner.speculation.earlier_outputs import EarlierOutputs
from chairlift.engine.runner.speculation.ngram import END_OF_TEXT
from chairlift.engine.settings import AllSettings
from tests.support.adapters import save_adapter
from tests.support.engines import LocalEngine

# The noise decides these draws, so the answer follows from the seed. It hardly ever repeats itself.
OPTIONS = {"max_tokens": 160, "temperature": 100, "seed": 1}


def ask(engine, prompt=(1, 2, 3), key="", **options):
    """The answer, and how many drafted tokens it accepted."""
    add = engine.scheduler.add
    engine.scheduler.add = lambda packed, now: add(structs.replace(packed, key=key), now)
    engine.events.clear()
    (answer,) = engine.generate([list(prompt)], **OPTIONS | options)
    del engine.scheduler.add
    return answer, len(answer.tokens) - engine.events.count("step")


def test_an_answer_like_an_earlier_one_is_drafted_in_long_pieces_and_is_unchanged(tiny):
    engine = LocalEngine(tiny)
    ask(engine)
    answer, accepted = ask(engine, prompt=(4, 5, 3))
    assert (answer, 0) == ask(LocalEngine(tiny, speculate=False), prompt=(4, 5, 3))
    assert accepted > 160 * 7 / 8  # Drafts of 7 tokens could not reach this.


def test_no_key_salt_or_adapter_drafts_from_the_output_of_another(tiny, tmp_path):
    engine = LocalEngine(tiny, enable_lora=True)
    scopes = [{}, {"key": "a"}, {"key": "b"}, {"cache_salt": "a"}, {"adapter": save_adapter(tiny, tmp_path)}]
    assert max(ask(engine, **scope)[1] for scope in scopes) < 5
    assert min(ask(engine, **scope)[1] for scope in scopes) > 120


@pytest.mark.parametrize("settings", [{"prefix_cache": False}, {"share_outputs": "none"}])
def test_the_sharing_of_outputs_can_be_turned_off(tiny, settings):
    engine = LocalEngine(tiny, **settings)
    assert max(ask(engine, key="a")[1] for _ in range(2)) < 5


def test_under_allow_keyless_only_requests_with_a_key_or_a_salt_share_outputs(tiny):
    share_outputs = AllSettings.checked(model=tiny, allow_keyless=True).common.share_outputs
    engine = LocalEngine(tiny, share_outputs=share_outputs)
    scopes = [{}, {"key": "a"}, {"cache_salt": "a"}]
    assert max(ask(engine, **scope)[1] for scope in [*scopes, {}]) < 5
    assert min(ask(engine, **scope)[1] for scope in scopes[1:]) > 120


def begin(outputs, row, scope, output):
    new = NewRequest(row, list(b"a prompt"), 0, Options(), scope=scope)
    outputs.add_request(new, RequestState(0, array("i", [*new.tokens, *output]), [], new.options))


def test_an_output_is_kept_once_when_its_sequence_leaves_the_batch():
    outputs = EarlierOutputs()
    for row, output in enumerate([b"first", b"second", b"", b"no"]):
        begin(outputs, row, b"scope", output)
    for decodes in ([0, 1, 3], [0], [0], []):
        outputs.store_ended_sequences(Step(1, [], [], decodes, []))
    assert outputs.text_for(2).split(END_OF_TEXT) == ["omptsecond", "omptfirst", ""]


@pytest.mark.parametrize("scopes", [1, 3, 50])
def test_the_oldest_outputs_and_scopes_are_forgotten_at_the_limits(monkeypatch, scopes):
    monkeypatch.setattr(earlier_outputs, "MAX_SCOPE_TOKENS", 100)
    monkeypatch.setattr(earlier_outputs, "MAX_TOTAL_TOKENS", 1000)
    outputs = EarlierOutputs()
    for number in range(200):
        begin(outputs, 0, b"%d" % (number % scopes), b"output %03d" % number)
    texts = []
    for scope in range(scopes):
        begin(outputs, 0, b"%d" % scope, b"")
        texts.append(outputs.text_for(0))
    assert texts[199 % scopes].endswith(f"output 199{END_OF_TEXT}")
    assert max(map(len, texts)) <= 100
    assert sum(len(text) + earlier_outputs.SCOPE_OVERHEAD_TOKENS for text in texts if text) <= 1000
    assert all(texts) == (scopes < 50)
