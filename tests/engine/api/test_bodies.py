import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chairlift import RequestError
from chairlift.engine.api import bodies

TEXTS = st.text('a"\\,[{山', max_size=8)
VALUES = st.recursive(
    st.integers() | st.floats(allow_nan=False) | st.none() | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
    max_leaves=12,
)


def strings_and_containers(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(strings_and_containers, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(strings_and_containers, value))
    return 1 if isinstance(value, str) else 0


@given(VALUES, st.integers(1, 9))
def test_values_are_counted_exactly_wherever_the_body_is_cut(value, piece):
    body = {"value": value}
    data = json.dumps(body, ensure_ascii=False).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bodies, "BYTES_BETWEEN_PAUSES", piece)
        patch.setattr(bodies, "MAX_STRINGS_AND_CONTAINERS", strings_and_containers(body))
        assert bodies.read_large_body(data, pause=lambda: None) == body
        patch.setattr(bodies, "MAX_STRINGS_AND_CONTAINERS", strings_and_containers(body) - 1)
        with pytest.raises(RequestError, match="over the limit"):
            bodies.read_large_body(data, pause=lambda: None)


def test_commas_and_brackets_in_text_are_not_values():
    body = {"prompt": '[{,"' * 1_200_000}
    assert bodies.read_large_body(json.dumps(body).encode(), pause=lambda: None) == body


def test_the_parser_pauses_among_numbers():
    data = json.dumps({"tokens": [123456789] * 1000}).encode()
    pauses = []
    bodies.read_large_body(data, pause=lambda: pauses.append(None))
    assert len(pauses) == 1 + 9000 // bodies.DIGITS_BETWEEN_PAUSES  # One is for the count.
