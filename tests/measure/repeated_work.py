"""Decoding speed on requests that are like an earlier one: the same edit to other code, or the same kind of call.

The first request of each task is not timed, and goes only to the first server: the others are baselines that keep no
outputs. The code is from Python's standard library. Times are read from each server's /metrics, because a stream holds
back a tool call's first tokens. The drafting rules were chosen on the tasks that `--tuning` runs, so only the other
tasks give a fair figure.
"""

import ast
import fnmatch
import glob
import hashlib
import inspect
import posixpath
import re
import shlex
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

import openai
import typer

from tests.measure.prompts import TEXT, prompts_by_category, record_of

PROSE_TOKENS = 48
DECODE_METRIC = re.compile(r"^vllm:request_decode_time_seconds_(sum|count)\S* (\S+)$", re.MULTILINE)


def source_of(function):
    """`inspect.getsource` cannot read the modules that are frozen into Python."""
    text = Path(inspect.getmodule(function).__file__).read_text()
    (node,) = [node for node in ast.parse(text).body if getattr(node, "name", None) == function.__name__]
    return ast.get_source_segment(text, node)


def edits(instruction, functions):
    prompts = [f"{instruction}\n\n```python\n{source_of(function)}\n```" for function in functions]
    return [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts]


def calls(tools, tool_choice, prompt, subjects):
    functions = [{"name": name, "parameters": record_of(**dict.fromkeys(keys, TEXT))} for name, keys in tools.items()]
    options = {"tools": [{"type": "function", "function": each} for each in functions], "tool_choice": tool_choice}
    return [{"messages": [{"role": "user", "content": prompt.format(each)}], **options} for each in subjects]


def prose(file, offset):
    prompts = prompts_by_category(file)["mt_bench"][offset::5][:4]
    return [{"messages": [{"role": "user", "content": each}], "max_tokens": PROSE_TOKENS} for each in prompts]


def tuning_tasks(file):
    functions = [posixpath.basename, posixpath.dirname, posixpath.isabs, posixpath.islink]
    mail = {"send_email": ("to", "subject", "body"), "search_contacts": ("query",)}
    files = {"read_file": ("path",), "search": ("pattern", "folder", "file_type")}
    return {
        "edit: type hints": edits("Add type hints to this function.", functions),
        "edit: timing": edits("Make this function print how long it took.", functions),
        "call: email": calls(mail, "auto", "Remind {} by email of Friday's review.", ("Ana", "Bo", "Chidi", "Dara")),
        "call: search": calls(files, "required", "Where is {} used?", ("retry", "Session", "MAX_SIZE", "parse_url")),
        "prose": prose(file, offset=0),
    }


def fair_tasks(file):
    first_functions = [shlex.quote, glob.escape, glob.has_magic, fnmatch.fnmatchcase]
    second_functions = [posixpath.split, posixpath.abspath, posixpath.splitdrive, posixpath.lexists]
    tracker = {"create_issue": ("title", "description", "label"), "close_issue": ("number",)}
    shell = {"run_command": ("command", "working_directory", "explanation"), "write_file": ("path", "content")}
    pages = ("login", "checkout", "profile", "search")
    modules = ("parser", "billing", "scheduler", "cache")
    return {
        "edit: errors": edits("Wrap this function's body in try/except, log the error and raise it.", first_functions),
        "edit: logging": edits("Add debug logging of the arguments and the result to this function.", second_functions),
        "call: issue": calls(tracker, "auto", "File a bug: the {} page times out since the last release.", pages),
        "call: command": calls(shell, "required", "Run the unit tests of the {} module, with coverage.", modules),
        "prose": prose(file, offset=2),
    }


def decode_totals(url):
    with urllib.request.urlopen(url.removesuffix("/v1") + "/metrics") as response:
        return defaultdict(
            float, {name: float(value) for name, value in DECODE_METRIC.findall(response.read().decode())}
        )


def time_answer(url, request):
    """The answer's text, and its tokens and seconds after the first token."""
    api = openai.OpenAI(base_url=url, api_key="none")
    before = decode_totals(url)
    reply = api.chat.completions.create(model=api.models.list().data[0].id, temperature=0, **request)
    while (after := decode_totals(url))["count"] == before["count"]:
        time.sleep(0.05)
    message = reply.choices[0].message
    text = (message.content or "") + "".join(call.function.arguments for call in message.tool_calls or ())
    return text, reply.usage.completion_tokens - 1, after["sum"] - before["sum"]


def main(file: Path, urls: list[str], tasks: str = "", tuning: bool = False, max_tokens: int = 256):
    """FILE is Spec-Bench's `question.jsonl`. The servers take turns. --tasks is the start of the wanted names."""
    for url in urls:  # Each server learns what a step and a draft cost.
        time_answer(url, {"messages": [{"role": "user", "content": "Write 'up and down' 9 times."}], "max_tokens": 24})
    for name, requests in (tuning_tasks if tuning else fair_tasks)(file).items():
        if not name.startswith(tasks):
            continue
        first, *later = ({"max_tokens": max_tokens} | each for each in requests)
        time_answer(urls[0], first)
        answers = [[time_answer(url, request) for url in urls] for request in later]
        for url, own_answers in zip(urls, zip(*answers, strict=True), strict=True):
            texts, tokens, seconds = zip(*own_answers, strict=True)
            digest = hashlib.sha256("".join(texts).encode()).hexdigest()[:8]  # Equal digests mean equal texts.
            print(f"{name:16} {url:28} {sum(tokens) / sum(seconds):7.2f} tokens/s {sum(tokens):5} tokens  {digest}")


if __name__ == "__main__":
    typer.run(main)
