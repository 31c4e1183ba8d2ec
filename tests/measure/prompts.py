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


def decode_speed(api, prompts):
    """Tokens after the first, over the time after the first."""
    model, tokens, seconds = api.models.list().data[0].id, 0, 0
    for prompt in prompts:
        options = {"max_tokens": 128, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        chunks = api.chat.completions.create(model=model, messages=[{"role": "user", "content": prompt}], **options)
        timed = [(time.perf_counter(), chunk) for chunk in chunks]
        first = next(at for at, chunk in timed if chunk.choices and chunk.choices[0].delta.content)
        tokens, seconds = tokens + timed[-1][1].usage.completion_tokens - 1, seconds + timed[-1][0] - first
    return tokens / seconds


if __name__ == "__main__":
    url, file, count = sys.argv[1:]
    categories = defaultdict(list)
    for question in map(json.loads, Path(file).read_text().splitlines()):
        categories[question["category"] if question["category"] in OWN_CATEGORIES else "mt_bench"].append(
            question["turns"][0]
        )
    task = "Rewrite this file with the comments removed.\n\n```python\n{}```"
    categories["code_edit"] = [task.format(Path(name).read_text()) for name in EDITED]
    with openai.OpenAI(base_url=url, api_key="none") as api:
        print({name: round(decode_speed(api, prompts[: int(count)])) for name, prompts in categories.items()})
