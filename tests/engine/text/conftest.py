import functools
import shutil

import llguidance
import pytest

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

    @functools.cache
    def tokenizer_of(side):
        checkpoint = side.checkpoint
        return llguidance.LLTokenizer(side.tokenizer.to_str(), checkpoint.config.vocab_size, checkpoint.eos_token_ids)

    @functools.lru_cache(16)
    def compiled(side, grammar):
        return llguidance.LLMatcher(tokenizer_of(side), grammar, log_level=0)

    def allows(side, request, text):
        matcher = compiled(side, request.rules.grammar).deep_copy()
        assert not matcher.get_error()
        tokens = [*side.ids(text), END]
        return all(matcher.compute_logit_bias()[token] and matcher.consume_token(token) for token in tokens)

    return allows
