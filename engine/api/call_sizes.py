"""How much a call needs of the engine's and the gateway's limits. Its prompts and its larger options are encoded."""

import msgspec
from msgspec import Raw

from chairlift.engine.api.dialect import Call
from chairlift.engine.api.replies import PACKED_LOGPROB_BYTES
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import (
    MAX_CHOICES,
    UNREADABLE,
    Accepted,
    EngineInfo,
    Options,
    Resume,
    TaskName,
    resumed_choices,
)

STREAM_BYTES = 16 << 10  # For each prompt: its task, its inbox and the deltas that wait there unmerged.
SPECIAL_TOKENS = 8  # More than a tokenizer adds to a text.
ID_BYTES = 4
FLOAT_BYTES = 32
ENDS_EARLY = ("stop", "stop_token_ids", "response_format", "structured_outputs", "tools", "resume")


def options_bytes(call: Call) -> int:
    return sum(len(value) for value in call.options.values() if isinstance(value, Raw))


def choices_per_prompt(call: Call) -> int:
    """The engine refuses a bad `n`, so here it counts as 1."""
    n = call.options.get("n", 1)
    return n if isinstance(n, int) and 1 <= n <= MAX_CHOICES else 1


def task_of(call: Call) -> TaskName:
    task: TaskName = msgspec.msgpack.decode(call.options["task"]) if "task" in call.options else "generate"
    return task


def check_choices(call: Call, info: EngineInfo) -> int:
    """Returns the count of all the call's choices."""
    choices = len(call.prompts) * choices_per_prompt(call)
    if choices > info.max_tenant_requests:
        problem = f"the call has {choices:,} choices, and a tenant's limit is {info.max_tenant_requests:,} at once"
        raise RequestError.invalid("prompt", problem, "too_large")
    return choices


def most_prompt_tokens(call: Call, info: EngineInfo) -> int:
    """A bound that needs no tokenizer, since a token takes a byte or more."""
    shared_texts = [call.options.get("query"), call.options.get("instruction")]
    common = SPECIAL_TOKENS + sum(len(text) for text in shared_texts if isinstance(text, Raw))
    return sum(min(common + len(prompt), info.max_model_len) for prompt in call.prompts)


def too_many_tokens(info: EngineInfo) -> RequestError:
    problem = f"together the prompts are over a tenant's limit of {info.max_tenant_tokens:,} tokens at once"
    return RequestError.invalid("prompt", problem, "too_large")


def resumed_tokens(call: Call) -> int:
    """The output that each prompt resumes from. It counts like prompt tokens."""
    if "resume" not in call.options:
        return 0
    try:
        resume = msgspec.msgpack.decode(call.options["resume"], type=Resume)
    except UNREADABLE:  # The engine refuses it.
        return 0
    return sum(len(each) for each in resumed_choices(resume, choices_per_prompt(call)) if isinstance(each, list))


def prompt_bytes(accepted: Accepted) -> int:
    """What the gateway holds for an accepted prompt, besides its stream. Its log-probabilities are included."""
    per_token = ID_BYTES
    if accepted.options.prompt_logprobs:
        per_token += FLOAT_BYTES + PACKED_LOGPROB_BYTES * accepted.options.top_logprobs
    return per_token * len(accepted.prompt_token_ids)


def certain_reply_bytes(call: Call, options: Options) -> int:
    """What the gateway will hold for the tokens that one prompt is sure to generate."""
    if call.stream:
        return 0
    runs_to_the_end = options.ignore_eos and not any(name in call.options for name in ENDS_EARLY)
    tokens = options.max_tokens if runs_to_the_end else options.min_tokens
    per_token = PACKED_LOGPROB_BYTES * (1 + options.top_logprobs) if options.logprobs else ID_BYTES
    return options.n * tokens * per_token
