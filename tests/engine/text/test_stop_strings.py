import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chairlift.engine.text.stop_strings import StopMatcher, StopStrings

stop_lists = st.lists(st.text("ab山", min_size=1, max_size=7), min_size=1, max_size=8)
token_lists = st.lists(st.text("ab山x", max_size=4), max_size=20)


def expected_release(text, stops, include_stop):
    """All that may have been sent of this text, and whether it has stopped."""
    found = [(text.find(stop), stop) for stop in stops if stop in text]
    if found:
        start, stop = min(found)
        return text[:start] + (stop if include_stop else ""), True
    safe = min(place for place in range(len(text) + 1) if any(stop.startswith(text[place:]) for stop in stops))
    return text[:safe], False


@settings(max_examples=300)
@given(stop_lists, st.lists(token_lists, min_size=1, max_size=3), st.booleans())
def test_choices_that_share_their_stops_release_what_a_naive_search_would(stops, choices, include_stop):
    shared = StopStrings(stops)
    for tokens in choices:
        matcher = StopMatcher(shared, include_stop)
        text = ""
        released = ""
        for token in tokens:
            text += token
            released += matcher.release(token, may_stop=True)
            assert (released, bool(matcher.found)) == expected_release(text, stops, include_stop)
            if matcher.found:
                break
            assert released + matcher.held == text


def test_a_stop_string_that_comes_too_early_is_released_and_a_later_one_stops():
    matcher = StopMatcher(StopStrings(["ab"]), include_stop=False)
    released = [matcher.release(text, may_stop) for text, may_stop in [("a", False), ("b", False), ("xab", True)]]
    assert (released, matcher.found) == (["", "ab", "x"], "ab")


CYCLE = "".join(chr(0x4E00 + number) for number in range(64))
NEAR_MISSES = {
    "one long run": (["a" * 999 + character for character in CYCLE], ("a" * 1100 + "b") * 2),
    "runs of many lengths": (["a" * (1000 - 15 * n) + CYCLE[n] for n in range(64)], ("a" * 1100 + "b") * 2),
    "each rotation of a cycle": ([(CYCLE * 6)[n : n + 300] + "!" for n in range(64)], CYCLE * 6 + "b"),
}


@pytest.mark.parametrize(("stops", "text"), NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_look_ups_average_two_a_character_and_the_longest_stop_bounds_the_worst(monkeypatch, stops, text):
    shared = StopStrings(stops)
    look_ups = []
    look_up = shared.any_starts_with
    monkeypatch.setattr(shared, "any_starts_with", lambda text: look_ups.append(1) or look_up(text))
    matcher = StopMatcher(shared, include_stop=False)
    for character in text:
        before = len(look_ups)
        matcher.release(character, may_stop=True)
        assert len(look_ups) - before <= max(map(len, stops)) + 1
    assert not matcher.found
    assert len(look_ups) <= 2 * len(text)
