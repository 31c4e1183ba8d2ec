"""Decoding speed on real prompts, one at a time, by category.

Usage: python -m tests.measure.prompts URL FILE COUNT. FILE is Spec-Bench's `question.jsonl`, or a part of it. Code
edits are made from this project's own files.
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

import openai

OWN_CATEGORIES = ("summarization", "rag", "translation", "qa", "math_reasoning")  # The rest are MT-Bench.
EDITED = (
    "engine/requests/quotas.py",
    "engine/scheduling/kv_cache/block_pool.py",
    "actors/client/inbox.py",
    "engine/errors.py",
)
EDIT_TASK = "Rewrite this file with the comments removed.\n\n```python\n{}```"
OPTIONS = {"max_tokens": 128, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}


def decode_speed(api, prompts):
    """Tokens after the first, over the time after the first."""
    model = api.models.list().data[0].id
    tokens = 0
    seconds = 0
    for prompt in prompts:
        chunks = api.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}], **OPTIONS)
        timed = [(time.perf_counter(), chunk) for chunk in chunks]
        first_time = next(at for at, chunk in timed if chunk.choices and chunk.choices[0].delta.content)
        last_time, last_chunk = timed[-1]
        tokens += last_chunk.usage.completion_tokens - 1
        seconds += last_time - first_time
    return tokens / seconds


def prompts_by_category(file):
    categories = defaultdict(list)
    for question in map(json.loads, Path(file).read_text().splitlines()):
        category = question["category"] if question["category"] in OWN_CATEGORIES else "mt_bench"
        categories[category].append(question["turns"][0])
    categories["code_edit"] = [EDIT_TASK.format(Path(name).read_text()) for name in EDITED]
    return categories


if __name__ == "__main__":
    url, file, count = sys.argv[1:]
    with openai.OpenAI(base_url=url, api_key="none") as api:
        categories = prompts_by_category(file)
        print({name: round(decode_speed(api, prompts[: int(count)])) for name, prompts in categories.items()})
