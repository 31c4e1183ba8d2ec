"""Blocks go from the card to the disk and come back, while another request streams."""

import time

from tests.gpu_check.card import sized
from tests.gpu_check.cases import Figure
from tests.gpu_check.engine_cases import COMMON_SETTINGS, COMPILING_CACHE_TOKENS, compile_engine
from tests.gpu_check.models import saved_model
from tests.support.disk_engines import DiskEngine, always_using_the_disk
from tests.support.engines import random_prompt

PROMPT_LENGTH = sized(4001, toy=33)
STREAM_LENGTH = sized(200, toy=2)


def store_and_read_back(model, context):
    """A fast card computes a prompt sooner than a disk can read it, so this case makes the engine use the disk."""
    folder = saved_model(context, model)
    compile_engine(folder, COMMON_SETTINGS)
    settings = COMMON_SETTINGS | {"kv_cache_tokens": COMPILING_CACHE_TOKENS, "speculate": False}
    prompt = random_prompt(PROMPT_LENGTH)
    with always_using_the_disk():
        engine = DiskEngine(folder, **settings)

        def ask_beside_a_stream():
            stream = engine.add([1, 2, 3], max_tokens=STREAM_LENGTH)
            engine.step()
            began = time.perf_counter()
            request = engine.add(prompt, max_tokens=1)
            while not engine.answers[request].reason:
                engine.step()
            seconds = time.perf_counter() - began
            blocks = engine.bytes_of_prefix(prompt)
            engine.finish(stream)
            return seconds, blocks, engine.disk_tokens.get(request, 0)

        computing_seconds, stored, _ = ask_beside_a_stream()
        engine.restart()
        reading_seconds, read_back, disk_tokens = ask_beside_a_stream()
    if disk_tokens != PROMPT_LENGTH - 1:
        raise AssertionError(f"{disk_tokens} of {PROMPT_LENGTH - 1} tokens came from the disk")
    if read_back != stored:
        raise AssertionError("The blocks that were read differ from those that were stored")
    yield Figure("first token when computed", 1e3 * computing_seconds, "ms")
    yield Figure("first token when read", 1e3 * reading_seconds, "ms")
    yield Figure("reading", sum(map(len, stored.values())) / reading_seconds / 1e9, "GB/s")
