"""How soon an engine answers about a new image, and what the image costs a stream beside it.

Usage: python -m tests.measure.images URL_OR_MODEL PICTURE [--rounds N] [--dtype DTYPE]

A URL is the address of any OpenAI-compatible server. A model's name runs that model in transformers, in this process.
One pixel of the picture changes for each measurement, so that no cache has seen the image.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time

import aiohttp
from PIL import Image

from tests.support.pictures import image_part, saved

FIRST_QUESTION = "What is in this picture?"
LATER_QUESTIONS = [f"Name {count} of its colours, and say where each one is." for count in range(2, 9)]
WORDS = ["red", "green", "blue", "house", "tree", "water", "stone", "light"]  # Each is one token.
WARM_UP_SIZE = (640, 100)  # A model that cuts images into tiles makes few tiles of this shape.
STREAM_TOKENS = 6000  # The stream beside the image must outlast it.


def unseen_copy(picture):
    copy = picture.copy()
    copy.putpixel((0, 0), tuple(random.randbytes(3)))
    return copy


def text_part(text):
    return {"type": "text", "text": text}


def request_body(content, max_tokens):
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens, "ignore_eos": True}
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    return json.dumps(body).encode()


async def stream_events(session, body):
    async with session.post("/v1/chat/completions", data=body, raise_for_status=True) as reply:
        async for line in reply.content:
            if line.startswith(b"data: {"):
                yield json.loads(line.removeprefix(b"data: "))


async def ask(session, *content):
    """The seconds until an answer of one token is complete, and the count of prompt tokens."""
    body = request_body(content, max_tokens=1)
    start = time.perf_counter()
    *_, last_event = [event async for event in stream_events(session, body)]
    return time.perf_counter() - start, last_event["usage"]["prompt_tokens"]


async def ask_beside_a_stream(session, image):
    """The seconds until the image's first token, and the gaps of the stream meanwhile."""
    arrivals = []

    async def follow_stream():
        async for _ in stream_events(session, request_body("Tell a long story.", STREAM_TOKENS)):
            arrivals.append(time.perf_counter())

    async def wait_for_tokens(count):
        wanted = len(arrivals) + count
        while len(arrivals) < wanted:
            assert not stream.done(), f"The stream ended too soon: {stream.exception()}"
            await asyncio.sleep(0.01)

    stream = asyncio.create_task(follow_stream())
    await wait_for_tokens(20)
    del arrivals[:-1]
    seconds, _ = await ask(session, image, text_part(FIRST_QUESTION))
    await wait_for_tokens(2)
    stream.cancel()
    return seconds, [later - earlier for earlier, later in itertools.pairwise(arrivals)]


async def median_of_later_questions(session, context):
    return statistics.median([(await ask(session, context, text_part(each)))[0] for each in LATER_QUESTIONS])


async def measure_server(url, picture, rounds):
    async with aiohttp.ClientSession(url, headers={"Content-Type": "application/json"}) as session:
        _, question_tokens = await ask(session, text_part(FIRST_QUESTION))
        await ask(session, image_part(saved(unseen_copy(picture.resize(WARM_UP_SIZE)))), text_part(FIRST_QUESTION))
        for _ in range(rounds):
            image = image_part(saved(unseen_copy(picture)))
            seconds, tokens = await ask(session, image, text_part(FIRST_QUESTION))
            print(f"First token after a new image, in a prompt of {tokens} tokens: {seconds:.2f} s")
            print(f"A later question about that image: {1e3 * await median_of_later_questions(session, image):.0f} ms")
            text = text_part(" ".join(random.choices(WORDS, k=tokens - question_tokens)))
            await ask(session, text, text_part(FIRST_QUESTION))
            print(
                f"A later question about a text as long: {1e3 * await median_of_later_questions(session, text):.0f} ms"
            )
            seconds, gaps = await ask_beside_a_stream(session, image_part(saved(unseen_copy(picture))))
            print(f"Beside one stream: {seconds:.2f} s. The stream's longest gap: {1e3 * max(gaps):.0f} ms", flush=True)


def measure_transformers(name, picture, rounds, dtype):
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)

    def first_token_seconds(image):
        messages = [{"role": "user", "content": [{"type": "image"}, text_part(FIRST_QUESTION)]}]
        start = time.perf_counter()
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt").to(model.dtype)
        model.generate(**inputs, max_new_tokens=1, do_sample=False)
        return time.perf_counter() - start

    first_token_seconds(picture.resize(WARM_UP_SIZE))
    for _ in range(rounds):
        print(f"First token after a new image, in {dtype}: {first_token_seconds(picture):.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url_or_model")
    parser.add_argument("picture")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="bfloat16", help="for transformers")
    arguments = parser.parse_args()
    picture = Image.open(arguments.picture).convert("RGB")
    if arguments.url_or_model.startswith("http"):
        asyncio.run(measure_server(arguments.url_or_model, picture, arguments.rounds))
    else:
        measure_transformers(arguments.url_or_model, picture, arguments.rounds, arguments.dtype)


if __name__ == "__main__":
    main()
