"""One rule for the fields of a body: each is read, or refused by name, or ignored and named once."""

import inspect

import pytest
from anthropic.resources import Messages
from anthropic.resources.beta import Messages as BetaMessages
from openai.resources import Completions, Embeddings
from openai.resources.chat import Completions as ChatCompletions
from openai.resources.responses import InputTokens, Responses

from chairlift.engine.api.fields import MAX_LOGGED_FIELDS, UNSUPPORTED, IgnoredFields
from chairlift.engine.api.routes import DIALECTS
from chairlift.engine.api.tokenizing import read_detokenize, read_tokenize
from chairlift.engine.errors import RequestError

CHAT = [{"role": "user", "content": "Hi"}]
BODIES = {
    "/v1/chat/completions": {"messages": CHAT},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": CHAT},
    "/v1/embeddings": {"input": "Hi"},
    "/v2/embed": {"texts": ["Hi"]},
    "/pooling": {"input": "Hi"},
    **{route: {"queries": "Hi", "documents": ["Ho"]} for route in ("/score", "/v1/score")},
    **{route: {"query": "Hi", "documents": ["Ho"]} for route in ("/rerank", "/v1/rerank", "/v2/rerank")},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [1]},
}
READERS = {route: dialect.read_call for route, dialect in DIALECTS.items()}
READERS |= {"/tokenize": read_tokenize, "/detokenize": read_detokenize}
SDK_CALLS = [
    ("/v1/chat/completions", ChatCompletions.create),
    ("/v1/completions", Completions.create),
    ("/v1/responses", Responses.create),
    ("/v1/responses", InputTokens.count),
    ("/v1/embeddings", Embeddings.create),
    ("/v1/messages", Messages.create),
    ("/v1/messages", Messages.count_tokens),
    ("/v1/messages", BetaMessages.create),
    ("/v1/messages", BetaMessages.count_tokens),
]
NOT_IN_THE_BODY = {
    "self", "extra_headers", "extra_query", "extra_body", "timeout", "betas", "user_profile_id", "workspace_id",
}  # fmt: skip
HARMLESS = {
    # Accounts, storage and routing.
    "access_programs", "billing_policy", "diagnostics", "fallback_credit_token", "inference_geo", "metadata",
    "safety_identifier", "store", "storage_routing", "user",
    # Speed and caching.
    "cache_control", "prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention",
    "server_timeout_minutes", "service_tier", "speed", "stream_options",
    # They only matter with something that is refused or never happens here: background responses, images, hosted tools,
    # and a refusal by policy.
    "background_options", "image", "max_tool_calls", "fallbacks",
    # They permit the server to shorten a conversation. This one reads all of it, or says that it is too long.
    "context_management", "truncation",
    # Only the vendor's own models are trained to follow it.
    "verbosity",
}  # fmt: skip
ODD_VALUE = 12.5  # No field has it as its neutral value, and a route's own fields all have other types.


@pytest.mark.parametrize(("route", "method"), SDK_CALLS, ids=[method.__qualname__ for _, method in SDK_CALLS])
def test_each_parameter_of_the_official_sdks_is_passed_on_or_refused_unless_it_is_harmless(route, method):
    names = inspect.signature(method).parameters.keys() - NOT_IN_THE_BODY
    assert "model" in names
    for name in names:
        try:
            call = READERS[route](BODIES[route] | {name: ODD_VALUE})
        except RequestError as error:
            assert DIALECTS[route].error_body(error)["error"]["message"].startswith(f"{name}: ")  # noqa: PT017
        else:
            assert ODD_VALUE in call.options.values() or (name in HARMLESS and call.ignored_fields == [name]), name


@pytest.mark.parametrize("route", READERS)
def test_every_route_ignores_an_unknown_field_and_refuses_one_that_would_change_the_answer(route):
    read = READERS[route]
    unknown = {"speed": "fast", "x_proxy_hint": {}, "temprature": 0}
    assert read(BODIES[route] | unknown | {"best_of": 1}).ignored_fields == list(unknown)
    with pytest.raises(RequestError, match="best_of: this field is not supported"):
        read(BODIES[route] | {"best_of": 2})


def test_the_neutral_values_of_unsupported_fields_change_nothing():
    read = READERS["/score"]
    call = read(BODIES["/score"] | UNSUPPORTED)
    assert (call.options, call.ignored_fields) == (read(BODIES["/score"]).options, [])


def test_only_so_many_ignored_fields_are_kept_and_named():
    many = dict.fromkeys(map(str, range(10_000)), 1)
    names = READERS["/v1/completions"]({"prompt": "Hi"} | many).ignored_fields
    assert len(names) == MAX_LOGGED_FIELDS
    told = IgnoredFields()
    assert [told.take_unreported(each) for each in (["a"], ["a", "b\n"])] == [["a"], [r"b\n"]]
    assert (len(told.take_unreported(names)), told.take_unreported(["c"])) == (MAX_LOGGED_FIELDS - 2, [])
