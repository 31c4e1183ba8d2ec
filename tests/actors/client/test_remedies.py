"""What people who know other clients try first either works, or says what to do instead."""

from typing import Literal

import pydantic
import pytest

from chairlift import Client, RequestError
from chairlift.engine.errors import ChairliftError


class Lift(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    kind: Literal["chair", "gondola"]
    is_open: bool


@pytest.mark.parametrize("options", [{"response_format": Lift}, {"structured_outputs": {"json": Lift}}], ids=str)
def test_a_pydantic_class_stands_for_its_schema(client, options):
    answer = client.generate("Hi", seed=1, max_tokens=500, **options)
    assert Lift.model_validate_json(answer.text).kind in ("chair", "gondola")
    assert client.generate_many(["Hi"], seed=1, max_tokens=500, **options)[0].text == answer.text


@pytest.mark.parametrize("prompts", [["a", "b"], [[1], [2]], [[{"role": "user", "content": "Hi"}]]], ids=str)
def test_a_list_of_prompts_is_sent_to_generate_many(client, prompts):
    with pytest.raises(RequestError, match="generate_many"):
        client.generate(prompts)


@pytest.mark.parametrize("prompt", [[1, 2], [{"role": "user", "content": "Hi"}]], ids=str)
def test_a_single_prompt_is_sent_to_generate(client, prompt):
    with pytest.raises(RequestError, match=r"Pass it to generate\."):
        client.generate_many(prompt)


def test_an_http_address_is_answered_with_the_zeromq_one(client):
    with pytest.raises(ChairliftError, match=r"HTTP address.*tcp://127\.0\.0\.1:5555"):
        Client(f"{client.url}/v1")
    with Client(client.url.replace("http", "tcp")) as misdirected, pytest.raises(RequestError, match="HTTP port"):
        misdirected.info()
