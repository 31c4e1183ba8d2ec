"""The real tokenizer, scheduler and runner in one process, against sentence-transformers."""

import functools

import pytest
import torch

from chairlift import RequestError, StartError
from chairlift.actors.runtime.downloads import find_model
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.checkpoints import END, START, edit_json
from tests.support.engines import SLOW_IF_INTERPRETED, SLOW_TRITON, TRITON
from tests.support.pooling import (
    MEAN,
    POOLING,
    POOLING_MODELS,
    QUERY,
    LocalPooler,
    reference,
    save_modules,
    save_pooling_model,
)

SENTENCE = "A chairlift carries skiers up the mountain, four at a time. "
TEXTS = ["Snow.", SENTENCE, "Über die Brücke fährt ein Zug", SENTENCE + "Brr."]
PUBLISHED = ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"]
slow = pytest.mark.slow


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=slow), pytest.param(TRITON, marks=SLOW_TRITON)])
@pytest.mark.parametrize("name", POOLING_MODELS)
def test_random_checkpoints_agree_with_sentence_transformers(name, device, tmp_path):
    pooler = LocalPooler(save_pooling_model(name, tmp_path), device=device, dtype="float32", max_num_seqs=4)
    texts = TEXTS if device == "cpu" else TEXTS[:2]
    torch.testing.assert_close(pooler.pool(texts), reference(tmp_path, pooler.task, texts), atol=2e-3, rtol=0)


@slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_models_agree_with_sentence_transformers_on_truncated_texts_too(name):
    folder = find_model(name, revision=None)
    pooler = LocalPooler(folder)
    texts = [*TEXTS, "", SENTENCE * 50]
    expected = reference(folder, pooler.task, texts)
    tolerance = 5e-4 if pooler.task == "embed" else 2e-2  # The scores are logits of about ten.
    torch.testing.assert_close(pooler.pool(texts, truncate_prompt_tokens=-1), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["bert-cross", pytest.param("qwen3-last", marks=slow)])
def test_a_text_gets_the_same_bits_alone_and_in_a_crowd(name, tmp_path):
    pooler = LocalPooler(save_pooling_model(name, tmp_path), max_num_batched_tokens=128)
    alone = torch.cat([pooler.pool([text]) for text in TEXTS])
    assert torch.equal(pooler.pool(TEXTS * 5), alone.repeat(5, 1))


@pytest.mark.parametrize("name", ["bert-mean", pytest.param("qwen3-last", marks=slow)])
@pytest.mark.parametrize("aborted", [{1}, {2}, {3}, {1, 2, 3}], ids=str)
def test_an_aborted_text_gets_no_answer_and_changes_no_other(name, aborted, tmp_path):
    """The first text is in the running step. The second has a row but does not fit in it, and the third has no row."""
    pooler = LocalPooler(save_pooling_model(name, tmp_path), max_num_batched_tokens=128, max_num_seqs=2, policy="fcfs")
    texts = [list(range(first, first + 90)) for first in range(2, 6)]
    pooler.add(texts, add_special_tokens=False)
    assert pooler.launch().chunks[0][1] == 90
    for request in aborted:
        assert pooler.scheduler.finish(request, "abort")
    answers = pooler.finish()
    expected = dict(enumerate(pooler.pool(texts, add_special_tokens=False).tolist(), start=1))
    assert answers == {request: values for request, values in expected.items() if request not in aborted}


@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.02), pytest.param("int4", 0.15, marks=slow)])
@pytest.mark.parametrize("name", ["bert-mean", "bert-cross"])
def test_a_quantized_encoder_stays_near_the_exact_one(name, quantize, tolerance, tmp_path):
    exact = LocalPooler(save_pooling_model(name, tmp_path), dtype="float32").pool(TEXTS)
    error = (LocalPooler(tmp_path, quantize=quantize).pool(TEXTS) - exact).abs().max()
    assert tolerance / 100 < error < tolerance


@SLOW_IF_INTERPRETED
@pytest.mark.triton
@pytest.mark.parametrize(("name", "quantize"), [("bert-mean", None), ("bert-cross", None), ("bert-cross", "int8")])
def test_an_encoder_in_16_bits_on_the_triton_kernels_agrees_with_the_cpu(name, quantize, tmp_path):
    expected = LocalPooler(save_pooling_model(name, tmp_path), dtype="float32").pool(TEXTS[:2])
    actual = LocalPooler(tmp_path, device=TRITON, quantize=quantize, max_num_seqs=2).pool(TEXTS[:2])
    torch.testing.assert_close(actual, expected, atol=0.01 if quantize else 2e-3, rtol=0)


@pytest.mark.parametrize("name", [pytest.param("bert-mean"), pytest.param("qwen3-last", marks=slow)])
def test_a_text_may_fill_the_context_and_a_longer_one_is_cut_only_if_asked(name, tmp_path):
    pooler = LocalPooler(save_pooling_model(name, tmp_path))
    pool = functools.partial(pooler.pool, add_special_tokens=False)
    ids = list(range(2, 200))
    assert torch.equal(pool([ids], truncate_prompt_tokens=-1), pool([ids[:128]]))
    assert torch.equal(pool([ids], truncate_prompt_tokens=9, truncation_side="left"), pool([ids[-9:]]))
    with pytest.raises(RequestError, match=r"128 tokens, and the text has 129 tokens\. .* --truncate-prompt-tokens -1"):
        pool([ids[:129]])
    with pytest.raises(RequestError, match=r"the text has 100,000 characters\. .* --truncate-prompt-tokens -1"):
        pool(["a" * 100_000])


def test_the_servers_truncation_is_a_default_that_a_request_can_change(tmp_path):
    pooler = LocalPooler(save_pooling_model("bert-mean", tmp_path), truncate_prompt_tokens=12)
    text = "a" * 200
    assert torch.equal(pooler.pool([text]), pooler.pool([text[:10]]))
    assert torch.equal(pooler.pool([text], truncate_prompt_tokens=-1), pooler.pool([text[:126]], truncation=False))
    with pytest.raises(RequestError, match="too long"):
        pooler.pool([text], truncation=False)
    with pytest.raises(StartError, match="at least 5"):
        LocalPooler(tmp_path, truncate_prompt_tokens=0)


def test_token_ids_are_run_only_if_they_have_the_tokenizers_special_tokens(tmp_path):
    pooler = LocalPooler(save_pooling_model("bert-mean", tmp_path))
    own = [START, *b"Snow fell", END]
    assert torch.equal(pooler.pool([own]), pooler.pool(["Snow fell"]))
    assert torch.equal(pooler.pool([own], truncate_prompt_tokens=6), pooler.pool(["Snow"]))
    for foreign in (own[1:], own[:-1], [START], [90_000] * 1000):
        with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
            pooler.pool([foreign])


def test_where_the_tokenizer_adds_no_special_token_a_request_must_say_that_its_ids_are_the_models(tmp_path):
    edit_json(save_pooling_model("bert-mean", tmp_path) / "tokenizer.json", post_processor=None)
    pooler = LocalPooler(tmp_path)
    with pytest.raises(RequestError, match="check_embedding_ctx_length=False"):
        pooler.pool([list(b"Snow")])
    assert torch.equal(pooler.pool([list(b"Snow")], add_special_tokens=False), pooler.pool(["Snow"]))


@slow
@pytest.mark.parametrize("name", ["bert-cross", "qwen3-yes-no"])
def test_the_query_and_each_document_have_limits_of_their_own(name, tmp_path):
    """The tokenizer has a token for each byte, so the second limit falls inside the ü."""
    pooler = LocalPooler(save_pooling_model(name, tmp_path), dtype="float32")
    documents = ["A lift.", "Auf der Brücke"]
    assert torch.equal(pooler.pool(documents, max_tokens_per_doc=len(QUERY)), pooler.pool(documents))
    expected = reference(tmp_path, "rerank", ["A lift.", "Auf der Br"], query=QUERY[:4])
    actual = pooler.pool(documents, max_tokens_per_query=4, max_tokens_per_doc=11)
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


def test_without_its_activation_a_score_is_the_logit_and_an_embedding_is_not_normalised(tmp_path):
    reranker = LocalPooler(save_pooling_model("bert-cross", tmp_path / "reranker"))
    torch.testing.assert_close(reranker.pool(TEXTS, use_activation=False).sigmoid(), reranker.pool(TEXTS))
    embedder = LocalPooler(save_pooling_model("bert-mean", tmp_path / "embedder"))
    plain = embedder.pool(TEXTS, use_activation=False)
    assert plain.norm(dim=1).min() > 2
    torch.testing.assert_close(torch.nn.functional.normalize(plain), embedder.pool(TEXTS))


def test_what_cannot_be_run_exactly_is_refused_by_name(tmp_path):
    save_pooling_model("bert-mean", tmp_path)
    refused = {
        "Dense": MEAN | {"Dense": {}},
        "max_tokens": {"Pooling": POOLING | {"pooling_mode_max_tokens": True}},
        "cls and mean": {"Pooling": {"pooling_mode": ["cls", "mean"]}},
        "include_prompt": {"Pooling": MEAN["Pooling"] | {"include_prompt": False}},
    }
    for named, modules in refused.items():
        save_modules(tmp_path, modules)
        with pytest.raises(StartError, match=named):
            read_checkpoint(tmp_path)
    (tmp_path / "modules.json").unlink()
    with pytest.raises(StartError, match=r"no modules\.json"):
        read_checkpoint(tmp_path)
    edit_json(tmp_path / "config.json", architectures=["BertForSequenceClassification"], id2label={0: "a", 1: "b"})
    with pytest.raises(StartError, match="number of labels, 2"):
        read_checkpoint(tmp_path)
