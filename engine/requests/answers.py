"""A request as its client sees it: its options, the progress of its stream, and the finished answer."""

from array import array
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

from msgspec import Raw, msgpack

from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import (
    Accepted,
    Delta,
    Event,
    Failure,
    FinishReason,
    Options,
    ToolCall,
    TopLogprobs,
    Usage,
    resumed_choices,
)


class GivenOptions(TypedDict, total=False):
    """The keyword arguments that a Python client accepts for a request. `docs/usage.md` explains each.

    This class repeats the fields of `Options` only so that editors can offer them, and a test keeps the two equal.
    """

    max_tokens: int | None
    min_tokens: int | None
    n: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    response_format: Mapping[str, Any] | type | None
    structured_outputs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    thinking_token_budget: int | None
    reasoning_effort: str | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    priority: int | None
    deadline_seconds: float | None
    cache_salt: str | None
    request_id: str | None
    model: str | None
    resume: Sequence[int] | Sequence[Sequence[int] | int | None] | None


class Answer:
    """Records a stream's tokens, so that an error can carry the options that resume the stream."""

    def __init__(self, options: GivenOptions) -> None:
        self._options: dict[str, Any] = dict(options)
        self._outputs: list[array[int]] = []  # Each choice's tokens. Empty until the request is accepted.
        self._finished_lengths: dict[int, int] = {}  # The number of output tokens in each finished choice.
        self.ended = False

    @property
    def resume(self) -> dict[str, Any]:
        """The options that would resume the stream from here."""
        if not self._outputs:
            return dict(self._options)
        choices = [self._finished_lengths.get(index, output.tolist()) for index, output in enumerate(self._outputs)]
        return self._options | {"resume": choices}

    def record(self, event: Event) -> Accepted | Delta:
        """Returns the same event. A failure is raised as a RequestError."""
        if type(event) is Delta:
            output = self._outputs[event.index]
            output.fromlist(event.token_ids)
            if event.finish_reason:
                self._finished_lengths[event.index] = len(output)
                self.ended = event.usage is not None  # Only the stream's last delta carries the usage.
                del output[:]  # Resuming a finished choice needs only its token count.
            return event
        if type(event) is Failure:
            error = RequestError.from_event(event)
            error.resume = self.resume
            raise error
        assert type(event) is Accepted
        if not self._outputs:  # If a cluster resumes the stream on another replica, `Accepted` comes again.
            self._begin(event.options)
        return event

    def _begin(self, used_options: Options) -> None:
        self._options["seed"] = used_options.seed
        resume_option = self._options.get("resume")
        if isinstance(resume_option, Raw):  # The HTTP server keeps this option encoded as msgpack.
            resume_option = msgpack.decode(resume_option)
        elif hasattr(resume_option, "tolist"):  # A NumPy array or a torch tensor.
            resume_option = cast(Any, resume_option).tolist()
        for index, choice in enumerate(resumed_choices(resume_option, used_options.n)):
            if isinstance(choice, int):  # A finished choice is given as its number of tokens.
                self._finished_lengths[index] = choice
                self._outputs.append(array("i"))
            else:
                self._outputs.append(array("i", choice))


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall] | None
    finish_reason: FinishReason
    stop_string: str | None
    reasoning_tokens: int


@dataclass(frozen=True)
class Completion(Choice):
    """A whole answer. The fields that it inherits from `Choice` describe the first choice."""

    choices: list[Choice]
    usage: Usage
    options: Options  # The options that were used, including the seed.
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None
    prompt_top_logprobs: list[TopLogprobs] | None
    prompt_ranks: list[int] | None
    request: int  # The request's number in the engine's log.

    @classmethod
    async def gather(cls, events: AsyncIterator[Accepted | Delta]) -> "Completion":
        accepted = cast(Accepted, await anext(events))
        merged_deltas = [Delta(0, "", []) for _ in range(accepted.options.n)]
        async for delta in cast(AsyncIterator[Delta], events):
            merged_deltas[delta.index].extend(delta)
        choices = [Choice(**{name: getattr(each, name) for name in Choice.__annotations__}) for each in merged_deltas]
        return cls(
            **vars(choices[0]),
            choices=choices,
            usage=cast(Usage, delta.usage),
            options=accepted.options,
            prompt_token_ids=accepted.prompt_token_ids,
            prompt_logprobs=merged_deltas[0].prompt_logprobs,
            prompt_top_logprobs=merged_deltas[0].prompt_top_logprobs,
            prompt_ranks=merged_deltas[0].prompt_ranks,
            request=accepted.request,
        )
