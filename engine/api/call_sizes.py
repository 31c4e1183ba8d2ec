"""How much room a call (one HTTP request) needs in the engine's queue. Its prompts and options are in msgpack."""

import msgspec
from msgspec import Raw

from chairlift.engine.api.dialect import ApiCall
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import MAX_CHOICES, UNREADABLE, EngineInfo, Resume, TaskName, resumed_choices

MAX_SPECIAL_TOKENS = 8  # An upper bound on the special tokens that a tokenizer adds to a text.


def options_bytes(call: ApiCall) -> int:
    return sum(len(value) for value in call.options.values() if isinstance(value, Raw))


def choices_per_prompt(call: ApiCall) -> int:
    """An invalid `n` counts as 1 here. The engine will refuse it later."""
    n = call.options.get("n", 1)
    return n if isinstance(n, int) and 1 <= n <= MAX_CHOICES else 1


def task_of(call: ApiCall) -> TaskName:
    task: TaskName = msgspec.msgpack.decode(call.options["task"]) if "task" in call.options else "generate"
    return task


def count_choices(call: ApiCall, info: EngineInfo) -> int:
    """Raises RequestError if the choices of all the prompts together are over a tenant's limit."""
    choices = len(call.prompts) * choices_per_prompt(call)
    if choices > info.max_tenant_requests:
        problem = f"the call has {choices:,} choices, and a tenant's limit is {info.max_tenant_requests:,} at once"
        raise RequestError.invalid("prompt", problem, "too_large")
    return choices


def max_prompt_tokens(call: ApiCall, info: EngineInfo) -> int:
    """An upper bound on the tokens of all the prompts. It needs no tokenizer, since a token is at least a byte."""
    shared_texts = [call.options.get("query"), call.options.get("instruction")]
    shared_tokens = MAX_SPECIAL_TOKENS + sum(len(text) for text in shared_texts if isinstance(text, Raw))
    return sum(min(shared_tokens + len(prompt), info.max_model_len) for prompt in call.prompts)


def resumed_tokens(call: ApiCall) -> int:
    """The earlier output that a client sends back to resume a broken stream. The queue counts it as prompt tokens."""
    if "resume" not in call.options:
        return 0
    try:
        resume = msgspec.msgpack.decode(call.options["resume"], type=Resume)
    except UNREADABLE:  # The engine will refuse the option.
        return 0
    return sum(len(each) for each in resumed_choices(resume, choices_per_prompt(call)) if isinstance(each, list))
