"""Images through every interface of a running server, with the real clients and a tiny SmolVLM."""

import io
import json
import os
import signal
import subprocess

import anthropic
import openai
import pytest
from PIL import ExifTags, Image

from chairlift import RequestError, launch
from tests.support.http import fetch
from tests.support.image_host import serving
from tests.support.pictures import as_base64, data_url, image_part, noise, saved
from tests.support.processes import CHAIRLIFT, eventually, logged, pid_of
from tests.support.vision import save_idefics3

pytestmark = pytest.mark.slow

PICTURE = noise(40, 30)
FILE = saved(PICTURE)
DAMAGED = FILE[:-200]
QUESTION = "What?"
GREEDY = {"temperature": 0, "max_tokens": 12}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content if message.content is string }}"
    "{% for part in message.content if part is mapping %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{{ eos_token }}{% endfor %}assistant: "
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_idefics3(tmp_path_factory.mktemp("smolvlm"), max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    # Drafts from an earlier twin could end a stream before the kill.
    with launch(folder, device="cpu", http="127.0.0.1:0", served_model_name="m", share_outputs="none") as server:
        yield server


def asking(*parts):
    return [{"role": "user", "content": [*parts, QUESTION]}]


class ChatCompletions:
    """Each API class asks about a file, which is in a user's message or in a tool's result."""

    def __init__(self, server):
        self.api = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

    def ask(self, file, in_result=False):
        """The answer's text, and the count of prompt tokens."""
        reply = self.api.chat.completions.create(model="m", messages=self.messages(file, in_result), **GREEDY)
        return reply.choices[0].message.content, reply.usage.prompt_tokens

    @staticmethod
    def messages(file, in_result):
        content = [image_part(file), {"type": "text", "text": QUESTION}]
        if not in_result:
            return [{"role": "user", "content": content}]
        call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        result = {"role": "tool", "tool_call_id": "a", "content": content}
        return [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}, result]


class Responses(ChatCompletions):
    def ask(self, file, in_result=False):
        content = [{"type": "input_image", "image_url": data_url(file)}, {"type": "input_text", "text": QUESTION}]
        items = [{"role": "user", "content": "Go" if in_result else content}]
        if in_result:
            items.append({"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"})
            items.append({"type": "function_call_output", "call_id": "a", "output": content})
        reply = self.api.responses.create(model="m", input=items, temperature=0, max_output_tokens=12)
        assert self.api.responses.input_tokens.count(model="m", input=items).input_tokens == reply.usage.input_tokens
        return reply.output_text, reply.usage.input_tokens


class Messages:
    def __init__(self, server):
        self.api = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)

    def ask(self, file, in_result=False):
        source = {"type": "base64", "media_type": "image/jpeg", "data": as_base64(file)}  # The wrong media type.
        content = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
        messages = [{"role": "user", "content": "Go" if in_result else content}]
        if in_result:
            call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
            result = {"type": "tool_result", "tool_use_id": "a", "content": content}
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        reply = self.api.messages.create(model="m", messages=messages, max_tokens=12, extra_body={"temperature": 0})
        return reply.content[0].text, self.api.messages.count_tokens(model="m", messages=messages).input_tokens


@pytest.mark.parametrize("in_result", [False, True])
@pytest.mark.parametrize("api", [ChatCompletions, Responses, Messages])
def test_each_api_gives_the_python_clients_answer(server, api, in_result):
    expected = server.generate(ChatCompletions.messages(FILE, in_result), **GREEDY)
    assert api(server).ask(FILE, in_result) == (expected.text, expected.usage.prompt_tokens)
    other_picture = server.generate(ChatCompletions.messages(saved(noise(40, 30, seed=1)), in_result), **GREEDY)
    assert other_picture.prompt_token_ids == expected.prompt_token_ids
    assert other_picture.text != expected.text


@pytest.mark.parametrize(("api", "location"), [
    (ChatCompletions, "messages[2].content[0]"),
    (Responses, "input[2].output[0]"),
    (Messages, "messages[2].content[0].content[0]"),
])  # fmt: skip
def test_a_damaged_file_gets_a_400_that_names_it_in_the_apis_own_terms(server, api, location):
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as refusal:
        api(server).ask(DAMAGED, in_result=True)
    assert f"image 1 ({location}) is damaged" in str(refusal.value)


def test_the_python_client_takes_bytes_a_path_and_a_pil_image(server, tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(FILE)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    sideways = Image.open(io.BytesIO(saved(PICTURE.transpose(Image.Transpose.ROTATE_90), exif=exif)))
    forms = [FILE, bytearray(FILE), path, PICTURE, PICTURE.convert("CMYK"), sideways, {"type": "image", "image": path}]
    expected = server.generate(asking(image_part(FILE)), logprobs=True, **GREEDY)
    for answer in server.generate_many([asking(form) for form in forms], logprobs=True, **GREEDY):
        assert answer.logprobs == expected.logprobs
    assert server.tokenize(asking(path)).token_ids == expected.prompt_token_ids
    with pytest.raises(RequestError, match=r"cannot be read: .*missing\.png"):
        server.generate(asking(tmp_path / "missing.png"))


def test_only_a_request_with_images_may_pass_16_mib(server):
    expected = server.generate(asking(FILE), **GREEDY).text
    heavy_file = FILE + bytes(13 << 20)  # Decoders ignore what follows the image.
    assert ChatCompletions(server).ask(heavy_file)[0] == expected
    status, body = fetch(server, "/v1/chat/completions", {"messages": asking("a" * (17 << 20))})
    assert (status, "64 MiB with its images" in body["error"]["message"]) == (413, True)


def test_a_model_without_a_tower_notes_an_image_in_a_result_on_the_console(client):
    assert client.generate(ChatCompletions.messages(FILE, in_result=True), max_tokens=1).token_ids
    assert eventually(lambda: logged(client.info().log, "images_replaced", count=1))


def test_the_commands_take_images(server, tmp_path):
    def run(*arguments, typed=None):
        flags = ["--connect", server.endpoint, "--temperature", "0", "--max-tokens", "12"]
        return subprocess.run(
            [*CHAIRLIFT, *arguments, *flags], input=typed, cwd=tmp_path, capture_output=True, text=True
        )

    (tmp_path / "my picture.png").write_bytes(FILE)
    expected = server.generate(asking(FILE, FILE), **GREEDY)
    images = ["--image", "my picture.png"] * 2
    assert json.loads(run("generate", QUESTION, *images, "--json").stdout)["choices"][0]["text"] == expected.text
    chatted = run("chat", typed=f"/image my picture.png\n/image 'my picture.png'\n{QUESTION}\n")
    assert chatted.stdout == run("generate", QUESTION, *images).stdout != run("generate", QUESTION, "--chat").stdout
    assert "missing.png" in run("chat", typed="/image missing.png\n").stderr

    heavy_part = image_part(FILE + bytes(13 << 20))
    bodies = [{"messages": asking(image_part(FILE), heavy_part)}, {"messages": asking(image_part(DAMAGED))}]
    lines = [json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}) for body in bodies]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    run("batch", "in.jsonl", "out.jsonl")
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert good["response"]["body"]["choices"][0]["message"]["content"] == expected.text
    assert "image 1 (messages[0].content[0]) is damaged" in bad["error"]["message"]


def test_a_stream_with_an_image_is_the_same_after_its_executor_and_its_scheduler_are_killed(server):
    options = {"max_tokens": 1500, "seed": 1, "ignore_eos": True, "logprobs": True}
    expected = server.generate(asking(FILE), **options)
    log = server.info().log
    for actor in ("executor", "scheduler"):
        pid = pid_of(log, actor)
        stream = server.stream(asking(FILE), **options)
        answer = next(stream)
        os.kill(pid, signal.SIGKILL)
        for delta in stream:
            answer.extend(delta)
        assert answer.logprobs == expected.logprobs
    assert len(logged(log, "actor_died")) == 2


def test_the_flags_resize_limit_and_fetch_images(folder, server):
    settings = {"mm_processor_kwargs": {"do_image_splitting": False}, "limit_mm_per_prompt": {"image": 1}}
    with serving(FILE) as site, launch(folder, device="none", allowed_media_domains=site.host, **settings) as other:
        by_url = asking({"type": "image_url", "image_url": f"http://{site.host}/file"})
        with pytest.raises(RequestError, match="fetches none without --allowed-media-domains"):
            server.generate(by_url)
        assert site.paths == []
        tokens = other.generate(by_url, max_tokens=1).prompt_token_ids
        assert tokens == other.tokenize(asking(FILE)).token_ids
        assert len(tokens) < len(server.tokenize(asking(FILE)).token_ids) - 4 * 64
        with pytest.raises(RequestError, match="the limit is 1 "):
            other.generate(asking(FILE, FILE))
    with (
        launch(folder, device="none", limit_mm_per_prompt={"image": 0}) as other,
        pytest.raises(RequestError, match="only text"),
    ):
        other.generate(asking(FILE))
