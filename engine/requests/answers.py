"""A request as its client sees it: what it asks, how far it has got, and the whole answer."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, cast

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
)


class GivenOptions(TypedDict, total=False):
    """The keywords of a request. `docs/usage.md` explains each."""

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
    logprobs: bool | None
    top_logprobs: int | None
    prompt_logprobs: bool | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    response_format: Mapping[str, Any] | None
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
    resume: Sequence[int] | Sequence[Sequence[int] | None] | None


class Answer:
    """Follows a stream, so that an error can say how to take it up again."""

    def __init__(self, options: GivenOptions) -> None:
        self._options: dict[str, Any] = dict(options)
        self._outputs: list[Any] = []
        self.ended = False

    @property
    def resume(self) -> dict[str, Any]:
        """The options that would take it up from here."""
        outputs = [ids and ids.copy() for ids in self._outputs]
        return self._options | ({"resume": outputs} if outputs else {})

    def follow(self, event: Event) -> Accepted | Delta:
        if type(event) is Delta:
            if event.finish_reason:
                self._outputs[event.index], self.ended = None, event.usage is not None
            else:
                self._outputs[event.index] += event.token_ids
        elif type(event) is Accepted and not self._outputs:
            had = list(self._options.get("resume") or [()] * event.options.n)
            had = [had] if all(isinstance(each, int) for each in had) else had
            self._outputs, self._options["seed"] = (
                [None if ids is None else list(ids) for ids in had],
                event.options.seed,
            )
        elif type(event) is Failure:
            error = RequestError.from_event(event)
            error.resume = self.resume
            raise error
        return cast("Accepted | Delta", event)


@dataclass(frozen=True)
class Choice:
    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: list[TopLogprobs] | None
    reasoning: str
    tool_calls: list[ToolCall] | None
    finish_reason: FinishReason


@dataclass(frozen=True)
class Completion(Choice):
    """A whole answer. Its own fields are those of its first choice."""

    choices: list[Choice]
    usage: Usage
    options: Options  # As they were used, the seed included.
    prompt_token_ids: list[int]
    prompt_logprobs: list[float] | None
    prompt_top_logprobs: list[TopLogprobs] | None
    request: int  # Its number in the engine's log.

    @classmethod
    async def gather(cls, events: AsyncIterator[Accepted | Delta]) -> "Completion":
        accepted = cast(Accepted, await anext(events))
        wholes = [Delta(0, "", []) for _ in range(accepted.options.n)]
        async for delta in cast(AsyncIterator[Delta], events):
            wholes[delta.index].extend(delta)
        choices = [Choice(**{name: getattr(whole, name) for name in Choice.__annotations__}) for whole in wholes]
        return cls(
            **vars(choices[0]), choices=choices, usage=cast(Usage, delta.usage), options=accepted.options,
            prompt_token_ids=accepted.prompt_token_ids, prompt_logprobs=wholes[0].prompt_logprobs,
            prompt_top_logprobs=wholes[0].prompt_top_logprobs, request=accepted.request,
        )  # fmt: skip
