import base64
import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from chairlift import RequestError, launch
from tests.support.http import fetch
from tests.support.pooling import save_pooling_model
from tests.support.processes import chairlift, eventually, logged, pid_of

pytestmark = pytest.mark.slow

TEXTS = ["Snow.", "A chairlift carries skiers.", "Über die Brücke"]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = save_pooling_model("bert-mean", tmp_path_factory.mktemp("embedder"))
    with launch(folder, device="cpu", http="127.0.0.1:0", served_model_name="tiny") as client:
        yield client


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = save_pooling_model("qwen3-yes-no", tmp_path_factory.mktemp("reranker"))
    with launch(folder, device="cpu", http="127.0.0.1:0") as client:
        yield client


def post(client, route, **body):
    return fetch(client, route, body)


def test_the_openai_package_gets_what_the_client_gets(embedder):
    create = openai.OpenAI(base_url=f"{embedder.url}/v1", api_key="none").embeddings.create
    expected = embedder.embed(TEXTS)
    ids = [embedder.tokenize(text).token_ids for text in TEXTS]
    for fields in ({"input": TEXTS}, {"input": ids}, {"input": TEXTS, "encoding_format": "float"}):
        answer = create(model="tiny", **fields)
        assert [each.embedding for each in answer.data] == expected
        assert answer.usage.total_tokens == sum(map(len, ids))
    start = expected[0][:8]
    shortened = create(model="tiny", input=TEXTS[0], dimensions=8).data[0].embedding
    assert shortened == pytest.approx([value / math.hypot(*start) for value in start], abs=1e-6)


def test_documents_come_back_best_first(reranker):
    scores = reranker.rerank("Lifts?", TEXTS)
    best = sorted(range(3), key=lambda index: -scores[index])
    results = [{"index": index, "relevance_score": scores[index], "document": {"text": TEXTS[index]}} for index in best]
    assert post(reranker, "/v1/rerank", query="Lifts?", documents=TEXTS)[1]["results"] == results
    objects = [{"text": text} for text in TEXTS]
    _, answer = post(reranker, "/v2/rerank", query="Lifts?", documents=objects, top_n=1, return_documents=False)
    assert answer["results"] == [{"index": best[0], "relevance_score": scores[best[0]]}]


@pytest.mark.parametrize("route", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_a_long_document_is_truncated_unless_that_is_turned_off_and_keeps_the_templates_end(reranker, route):
    body = {"query": "q", "documents": ["x" * 200]}
    fitting = "x" * (128 - len("<system>Judge.\n<query>q\n<document>\nRelevant?"))
    for fields in ({}, {"max_tokens_per_doc": 4000}):
        _, answer = post(reranker, route, **body, **fields)
        assert [answer["results"][0]["relevance_score"]] == reranker.rerank("q", [fitting])
    assert post(reranker, route, **body, truncation=False)[0] == 400


@pytest.mark.parametrize("names", [("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2")], ids=str)
def test_vllms_score_takes_one_query_or_one_for_each_document(reranker, names):
    def scores(route, *texts, **fields):
        _, answer = post(reranker, route, **dict(zip(names, texts, strict=True)), **fields)
        return [each["score"] for each in answer["data"]]

    assert scores("/score", "Lifts?", TEXTS) == reranker.rerank("Lifts?", TEXTS)
    assert scores("/v1/score", ["a", "b"], ["c", "d"]) == reranker.rerank("a", ["c"]) + reranker.rerank("b", ["d"])
    instructed = scores("/score", "a", "c", chat_template_kwargs={"instruction": "Rate."})
    assert instructed == reranker.rerank("a", ["c"], instruction="Rate.") != reranker.rerank("a", ["c"])
    assert post(reranker, "/score", **dict(zip(names, (["a", "b"], TEXTS), strict=True)))[0] == 400


def test_coheres_embed_truncates_and_answers_in_each_type_that_is_asked_for(embedder):
    from sentence_transformers.util import quantize_embeddings

    text = "abcdefg" * 30
    start, end = embedder.embed([text[:126], text[-126:]])
    types = ["float", "binary", "ubinary"]
    _, answer = post(embedder, "/v2/embed", texts=[text], input_type="search_document", embedding_types=types)
    bits = {name: quantize_embeddings(np.array([start]), name).tolist() for name in types[1:]}
    assert answer["embeddings"] == {"float": [start]} | bits
    assert post(embedder, "/v2/embed", texts=[text], truncate="START")[1]["embeddings"] == {"float": [end]}
    assert post(embedder, "/v2/embed", texts=[text], truncate="NONE")[0] == 400


def test_vllms_pooling_route_and_its_encodings_give_the_embedding(embedder):
    (expected,) = embedder.embed(TEXTS[:1])
    assert post(embedder, "/pooling", input=TEXTS[0], task="embed")[1]["data"][0]["data"] == expected
    fields = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big", "a_proxys_hint": 1}
    _, answer = post(embedder, "/v1/embeddings", input=TEXTS[0], **fields)
    assert base64.b64decode(answer["data"][0]["embedding"]) == np.array(expected, ">f2").tobytes()


@pytest.mark.parametrize(
    ("body", "field"),
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": ["fine", "x" * 200]}, "input"),
        ({"input": [260]}, "input"),
        ({"input": "a", "dimensions": 49}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "padding": "max_length"}, "padding"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ({"input": "a", "stream": True}, "stream"),
    ],
)
def test_a_bad_request_is_told_which_field_is_wrong(embedder, body, field):
    status, answer = post(embedder, "/v1/embeddings", **body)
    assert (status, answer["error"]["param"]) == (400, field)


def test_a_model_is_asked_only_for_its_own_task(embedder, reranker, client):
    with pytest.raises(RequestError, match=r"cannot generate\. It is an embedder"):
        embedder.generate([{"role": "user", "content": "Hi"}])
    with pytest.raises(RequestError, match=r"cannot embed\. It is a reranker"):
        reranker.embed(TEXTS)
    with pytest.raises(RequestError, match=r"cannot rerank\. It generates"):
        client.rerank("q", TEXTS)


def test_a_batch_embeds_each_line(embedder, tmp_path):
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    chairlift("batch", tmp_path / "in.txt", tmp_path / "out.jsonl", "--connect", embedder.endpoint).check_returncode()
    bodies = [json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [body["data"][0]["embedding"] for body in bodies] == embedder.embed(TEXTS)


def test_a_deadline_ends_a_request_that_waits(embedder):
    executor = pid_of(embedder.info().log, "executor")
    os.kill(executor, signal.SIGSTOP)
    status, _ = post(embedder, "/v1/embeddings", input=TEXTS, deadline_seconds=0.2)
    os.kill(executor, signal.SIGCONT)
    assert status == 408


@pytest.mark.parametrize("actor", ["executor", "detokenizer"])
def test_embeddings_are_unchanged_and_each_ends_once_if_an_actor_is_killed(embedder, actor):
    log = embedder.info().log
    texts = [f"Text number {number}" for number in range(100)]
    expected = embedder.embed(texts)
    admitted = len(logged(log, "request_admitted"))
    pid = pid_of(log, actor)
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool:
        embeddings = pool.submit(embedder.embed, texts)
        eventually(lambda: len(logged(log, "request_admitted")) > admitted)
        os.kill(pid, signal.SIGKILL)
        assert embeddings.result() == expected
    eventually(lambda: len(logged(log, "request_ended")) == len(logged(log, "request_received")))
