"""A tenant that cycles through the heaviest legal requests.

Usage: python -m tests.soak.noisy_neighbour URL ENDPOINT KEY CONTEXT SECONDS_EACH [--images]

It is a process of its own, and does not read its replies, so that it costs the measuring process and the cores little.
It prints the outcomes of each kind as a line of JSON.
"""

import asyncio
import itertools
import json
import sys
from collections import Counter

import aiohttp
import msgpack
import zmq
import zmq.asyncio
from PIL import ExifTags, Image

from chairlift.actors.runtime.keys import split_key
from chairlift.engine.images.files import MAX_PIXELS, MAX_WEBP_PIXELS
from chairlift.engine.text.prompt_images import MAX_REQUEST_PIXELS
from tests.support.pictures import image_part, saved

CHAT = [{"role": "user", "content": "Hi"}]
ENDLESS = {"max_tokens": 1000, "ignore_eos": True}
NEARLY_16_MIB = (16 << 20) - 8192
NEARLY_48_MIB = (48 << 20) - 8192  # In base64, a file of this size fills a body of 64 MiB.


def tool(number, description):
    parameters = {"type": "object", "properties": {"a": {"type": "string", "description": description}}}
    return {"type": "function", "function": {"name": f"f{number}", "parameters": parameters}}


def enum(values, salt=0):
    return {"json": {"enum": [f"{salt} {number}" for number in range(values)]}}


def http_bodies(context):
    """For each kind, the bodies that are sent at once."""
    long_prompt = [number % 200 + 10 for number in range(context - 16)]
    stops = ["a" * (999 - number) + "b" + "a" * number for number in range(64)]
    logprobs = {"messages": CHAT, "n": 128, "logprobs": True, "top_logprobs": 20} | ENDLESS
    return {
        "logprobs": [logprobs, logprobs | {"stream": True}],
        "enum": [{"prompt": ["a"] * 500, "structured_outputs": enum(15_000), "max_tokens": 4}],
        "stops": [{"prompt": "a", "n": 64, "stop": stops, "logit_bias": {"97": 100}} | ENDLESS],
        "schemas": [{"prompt": "a", "structured_outputs": enum(1000, salt), "max_tokens": 4} for salt in range(600)],
        "choices": [{"prompt": long_prompt, "n": 128, "max_tokens": 8}],
        "echo": [{"prompt": long_prompt, "echo": True, "logprobs": 20, "max_tokens": 1}],
        "prompts": [{"prompt": ["a"] * 2048, "logit_bias": dict.fromkeys(range(256), 1), "max_tokens": 2}],
        "tools": [{"messages": CHAT, "n": 64, "tools": [tool(number, "") for number in range(40)], "max_tokens": 8}],
        "resume": [{"prompt": "a", "n": 64, "resume": [long_prompt] * 64, "stop": stops, "max_tokens": context - 8}],
        "huge text": [{"prompt": "a " * (NEARLY_16_MIB // 2), "truncate_prompt_tokens": 64, "max_tokens": 1}] * 4,
        "huge list": [{"messages": CHAT, "chat_template_kwargs": {"a": [0] * (NEARLY_16_MIB // 3)}, "max_tokens": 1}],
        "priority": [{"prompt": "a", "priority": -100} | ENDLESS] * 300,
    }


def image_bodies():
    """Each image is new to the engine, and is stored sideways, which costs one more copy of its pixels."""
    serials = itertools.count()
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6

    def flat_file(mode, pixels, format, **options):
        return saved(Image.new(mode, (8192, pixels // 8192), (1, 2, 3, 4)), format, exif=sideways, **options)

    def chat_with(files):  # Decoders ignore what follows an image, but its hash does not.
        content = [image_part(file + next(serials).to_bytes(4)) for file in files]
        return {"messages": [{"role": "user", "content": content}], "max_tokens": 1}

    # The decoders of these three kinds of file take the most memory.
    largest = [
        flat_file("CMYK", MAX_PIXELS, "JPEG", progressive=True),
        flat_file("RGBA", MAX_PIXELS, "PNG", compress_level=1),
        flat_file("RGBA", MAX_WEBP_PIXELS, "WEBP", lossless=True, method=0, quality=0),
    ]
    one_pixel = saved(Image.new("RGB", (1, 1)))
    return {
        # The first requests soon reach the executor, which then decodes while the tokenizer checks the later ones.
        "huge images": [
            chat_with([file] * count) for count in (1, MAX_REQUEST_PIXELS // MAX_PIXELS) for file in largest
        ],
        "huge files": [chat_with([largest[0] + bytes(NEARLY_48_MIB - len(largest[0]))]) for _ in range(4)],
        "many images": [chat_with([one_pixel] * count) for count in (40, 1000) for _ in range(8)],
    }


def zeromq_commands():
    return {
        "huge frames": [{"prompt": "a", "options": {"chat_template_kwargs": {"a": [0] * NEARLY_16_MIB}}}] * 4,
        "unread": [{"prompt": "a", "options": {"n": 128, "logprobs": True, "top_logprobs": 20} | ENDLESS}] * 8,
        "cancelled": [{"prompt": "a", "options": ENDLESS}] * 8000,
    }


async def post(session, path, data, seconds):
    try:
        async with asyncio.timeout(seconds), session.post(path, data=data) as reply:
            async for _ in reply.content.iter_any():
                pass
            return str(reply.status)
    except TimeoutError:
        return "hung up"


async def send_and_vanish(endpoint, key, frames, seconds):
    with zmq.asyncio.Context.instance().socket(zmq.DEALER) as socket:
        socket.curve_serverkey, socket.curve_publickey, socket.curve_secretkey = split_key(key)
        socket.linger = 0
        socket.rcvhwm = 1
        socket.connect(endpoint)
        for frame in frames:
            await socket.send(frame)
        await asyncio.sleep(seconds)


async def main(url, endpoint, key, context, seconds, sends_images):
    posts = {
        kind: [
            ("/v1/chat/completions" if "messages" in each else "/v1/completions", json.dumps(each)) for each in bodies
        ]
        for kind, bodies in (http_bodies(context) | (image_bodies() if sends_images else {})).items()
    }
    frames = {
        kind: [msgpack.packb({"type": "generate", "id": id} | each) for id, each in enumerate(commands)]
        for kind, commands in zeromq_commands().items()
    }
    print(json.dumps(["ready", {}]), flush=True)
    headers = {"Authorization": f"Bearer {key}"}
    async with aiohttp.ClientSession(url, headers=headers, connector=aiohttp.TCPConnector(limit=0)) as session:
        for kind, calls in posts.items():
            outcomes = await asyncio.gather(*(post(session, path, data, seconds) for path, data in calls))
            print(json.dumps([kind, Counter(outcomes)]), flush=True)
    for kind, commands in frames.items():
        await send_and_vanish(endpoint, key, commands, seconds)
        print(json.dumps([kind, {"hung up": len(commands)}]), flush=True)


if __name__ == "__main__":
    url, endpoint, key, context, seconds, *flags = sys.argv[1:]
    asyncio.run(main(url, endpoint, key, int(context), float(seconds), sends_images="--images" in flags))
