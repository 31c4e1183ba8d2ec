"""The fields and routes that vLLM adds to OpenAI's API, and the official clients' lesser calls."""

import anthropic
import openai
import pytest
import transformers

from chairlift import RequestError
from chairlift.engine.protocol import MAX_TOP_LOGPROBS
from chairlift.engine.text import prompts
from tests.support.chats import TextSide
from tests.support.checkpoints import load_reference, reference_logprobs
from tests.support.http import chunks_of, fetch
from tests.support.processes import eventually, logged

CHAT = [{"role": "user", "content": "Hi"}]
PROMPT = list(b"The lift is closed, but the piste is open.")


def complete(client, **body):
    status, reply = fetch(client, "/v1/completions", {"prompt": PROMPT, "max_tokens": 4, "seed": 1} | body)
    assert status == 200, reply
    return reply


@pytest.mark.parametrize("count", [0, 2, MAX_TOP_LOGPROBS])
def test_prompt_logprobs_have_the_scores_and_ranks_that_transformers_gives(client, tiny, count):
    one, other = complete(client, prompt_logprobs=count, logprobs=1, n=2)["choices"]
    first, *places = one["prompt_logprobs"]
    assert (first, one["prompt_logprobs"]) == (None, other["prompt_logprobs"])
    assert {len(top) for top in one["logprobs"]["top_logprobs"]} <= {1, 2}
    expected = reference_logprobs(load_reference(tiny), PROMPT[:1], PROMPT[1:])
    for token, row, scores in zip(PROMPT[1:], expected, places, strict=True):
        own_id, own = next(iter(scores.items()))
        assert (own_id, own["decoded_token"]) == (str(token), chr(token))
        assert sorted(score["rank"] for score in scores.values()) == sorted({*range(1, count + 1), own["rank"]})
        in_order = row.sort(descending=True).values.tolist()
        for id, score in scores.items():
            assert score["logprob"] == pytest.approx(float(row[int(id)]), abs=0.05)
            assert score["logprob"] == pytest.approx(in_order[score["rank"] - 1], abs=0.05)


def test_a_chat_has_its_prompt_logprobs_beside_its_choices(client):
    body = {"messages": CHAT, "max_tokens": 2, "prompt_logprobs": 1, "logprobs": True, "top_logprobs": 3, "seed": 1}
    _, reply = fetch(client, "/v1/chat/completions", body)
    expected = client.generate(CHAT, max_tokens=1, prompt_logprobs=True)
    own = [next(iter(scores.values())) for scores in reply["prompt_logprobs"][1:]]
    assert [score["logprob"] for score in own] == expected.prompt_logprobs
    assert [score["rank"] for score in own] == expected.prompt_ranks
    assert max(map(len, reply["prompt_logprobs"][1:])) == 2
    assert len(reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 3


def test_a_prompts_top_logprobs_are_refused_before_they_are_computed_if_they_would_be_too_many(tiny, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_PROMPT_TOP_LOGPROBS", 50 * len(PROMPT))
    side = TextSide(tiny)
    assert side.encode(PROMPT, prompt_logprobs=True, top_logprobs=50).options.top_logprobs == 50
    with pytest.raises(RequestError, match=r"top_logprobs: with a prompt of .* at most 50$"):
        side.encode(PROMPT, prompt_logprobs=True, top_logprobs=51)


def test_tokens_can_be_named_by_their_ids(client):
    asked = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 4, "seed": 1}
    (choice,) = complete(client, logprobs=1, echo=True, **asked)["choices"]
    names = [f"token_id:{token}" for token in PROMPT + choice["token_ids"]]
    assert choice["logprobs"]["tokens"] == names
    assert all(name in top for name, top in zip(names[1:], choice["logprobs"]["top_logprobs"][1:], strict=True))
    assert choice["logprobs"]["text_offset"][: len(PROMPT)] == list(range(len(PROMPT)))
    (choice,) = fetch(client, "/v1/chat/completions", {"messages": CHAT, "logprobs": True} | asked)[1]["choices"]
    names = [f"token_id:{token}" for token in choice["token_ids"]]
    assert [token["token"] for token in choice["logprobs"]["content"]] == names


def test_allowed_tokens_and_bad_words_hold_in_both_clients_and_after_resuming(client):
    options = {"allowed_token_ids": list(b"abc"), "bad_words": ["c", "aa", "bb"], "max_tokens": 8, "seed": 1}
    whole = client.generate(PROMPT, **options)
    assert complete(client, **options)["choices"][0]["text"] == whole.text
    assert whole.text in ("abababab", "babababa")
    assert client.generate(PROMPT, resume=whole.token_ids[:3], **options).token_ids == whole.token_ids[3:]


def test_a_bad_word_is_banned_after_a_space_too(real_client):
    def continuation(**options):
        return real_client.generate("The capital of France is", max_tokens=4, temperature=0, **options).text

    assert continuation().startswith(" Paris")
    assert "Paris" not in continuation(bad_words=["Paris"])


def test_each_chunk_can_have_the_usage_so_far(client):
    stream_options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = chunks_of(complete(client, stream=True, stream_options=stream_options, return_token_ids=True))
    tokens = 0
    for chunk in chunks:
        tokens += len(chunk["choices"][0]["token_ids"])
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (len(PROMPT), tokens)
    assert last["usage"]["total_tokens"] == chunks[-1]["usage"]["total_tokens"]


def test_tokenizer_info_says_what_transformers_says(client, tiny):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    status, info = fetch(client, "/tokenizer_info")
    expected = tokenizer.special_tokens_map | {"chat_template": tokenizer.chat_template}
    assert (status, {name: info[name] for name in expected}) == (200, expected)
    assert fetch(client, "/tokenizer_info?model=other")[0] == 404


def test_tokenize_can_give_the_text_of_each_token(client):
    _, reply = fetch(client, "/tokenize", {"prompt": "a é", "return_token_strs": True})
    assert reply["token_strs"] == ["<s>", "a", " ", "\\xc3", "\\xa9"]


def test_anthropics_client_lists_the_models(client):
    with anthropic.Anthropic(base_url=client.url, api_key="none", _strict_response_validation=True) as api:
        assert [model.id for model in api.models.list()] == [api.models.retrieve("tiny").display_name] == ["tiny"]


def test_openais_client_counts_the_input_tokens_of_a_response(client):
    with openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", _strict_response_validation=True) as api:
        counted = api.responses.input_tokens.count(model="tiny", input="Hi")
    assert counted.input_tokens == client.generate(CHAT, max_tokens=1).usage.prompt_tokens


def test_an_unknown_field_is_named_once_and_escaped(client):
    unknown = {"sped\x1b[2J\u202e\ud800": 1, "x" * 1000: 1}
    texts = {complete(client, **fields)["choices"][0]["text"] for fields in ({}, unknown, unknown)}
    assert len(texts) == 1
    assert fetch(client, "/detokenize", {"tokens": [97], "last_hint": 1}) == (200, {"prompt": "a"})
    log = client.info().log
    eventually(lambda: logged(log, "field_ignored", field="last_hint", route="/detokenize"))
    named = [line["field"] for line in logged(log, "field_ignored")]
    assert named[-3:] == [r"sped\x1b[2J\u202e\ud800", "x" * 64, "last_hint"]
