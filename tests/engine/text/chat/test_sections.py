"""A chat that is encoded in sections has the ids of its whole text."""

import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers

from chairlift.engine.text.chat import sections

PIECES = ["<a>", "<b>", "<c>", "<d>", "[E]", "x[E]", "<not>", " ", "  ", "\n", "ab", "a", "b", "山"]


@pytest.mark.parametrize(
    "pre_tokenizer",
    [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.ByteLevel(add_prefix_space=True)],
    ids=["metaspace", "bytes"],
)
def test_sections_have_the_ids_of_the_whole_text(monkeypatch, pre_tokenizer):
    monkeypatch.setattr(sections, "MIN_SECTION_CHARACTERS", 3)
    dice = random.Random(0)
    texts = ["".join(dice.choices(PIECES, k=30)) for _ in range(200)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Prepend("_")
    tokenizer.pre_tokenizer = pre_tokenizer
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=60, show_progress=False))
    tokenizer.add_special_tokens(["<a>", AddedToken("<b>", rstrip=True), AddedToken("<c>", lstrip=True), "[E]", "x[E]"])
    tokenizer.add_tokens([AddedToken("<d>", normalized=True)])
    boundaries = sections.find_boundaries(tokenizer)
    for text in texts:
        parts = list(sections.split_sections(text, boundaries))
        assert [token for part in parts for token in tokenizer.encode(part).ids] == tokenizer.encode(text).ids
    assert len(parts) > 1


def test_a_growing_chat_is_encoded_as_it_would_be_whole(with_template):
    side = with_template("hermes")
    messages = []
    for turn in range(4):
        messages.append({"role": "user", "content": f"{turn} 山 " * 500})
        text = "".join(f"user: {message['content']}</s>" for message in messages)
        assert side.encode(messages).prompt == side.ids(f"<s>{text}assistant: ")
