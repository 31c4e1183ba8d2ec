import functools
import shutil

import pytest

from chairlift.engine.runner.grammars import Grammars
from tests.support.chats import DIALECTS, TextSide, teach_markers
from tests.support.checkpoints import END


@pytest.fixture(scope="session")
def with_template(tiny, tmp_path_factory):
    """The text side of the tiny model, with a template or the name of a dialect."""

    @functools.cache
    def make(template, **settings):
        folder = shutil.copytree(tiny, tmp_path_factory.mktemp("chat") / "model")
        source = DIALECTS[template].template if template in DIALECTS else template
        return TextSide(teach_markers(folder, source), **settings)

    return make


@pytest.fixture(scope="session")
def allows():
    """Whether the request's grammar lets the model write this text, and then end."""
    grammars = functools.cache(lambda side: Grammars(side.checkpoint))

    def allows(side, request, text):
        matcher, tokens = grammars(side).matcher(request.rules.grammar), [*side.ids(text), END]
        assert not matcher.get_error()
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    return allows
