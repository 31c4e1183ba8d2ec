"""What the replies of chat and text completions have in common: the list of choices, and the framing of a stream."""

import itertools
import json
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from chairlift.engine.api.dialect import KEEP_ALIVE_COMMENT
from chairlift.engine.api.json_pieces import Json, LongList, Pieces, encode_json
from chairlift.engine.api.openai.errors import error_body
from chairlift.engine.api.openai.requests import ReplyFormat
from chairlift.engine.api.replies import BufferedChoice, Reply, TokenRun, long_id_list, token_text
from chairlift.engine.errors import RequestError
from chairlift.engine.protocol import Delta, TopLogprobs

# A run is some consecutive tokens with their log-probabilities. A `Runs` is iterated several times.
Runs = Iterable[TokenRun]  # A list is rendered at once, so it must be short. Any other iterable is rendered lazily.

DONE = b"data: [DONE]\n\n"


def json_list(runs: Runs, render: Callable[[TokenRun], list[Any]]) -> list[Any] | LongList:
    """Concatenates what `render` returns for each run into one JSON list."""
    if isinstance(runs, list):
        return [item for run in runs for item in render(run)]
    return LongList(map(render, runs))


def with_logprobs(run: TokenRun, top_count: int | None) -> Iterator[tuple[int, float | None, TopLogprobs]]:
    """Each token, its log-probability, and at most `top_count` of the likeliest tokens at its position."""
    tops = (top[:top_count] for top in run.top_logprobs or itertools.repeat([]))
    return zip(run.token_ids, run.logprobs or (), tops, strict=False)


class ChoicesResponder(ABC):
    """Writes choices from deltas (pieces of output). An unstreamed choice is one delta that has the whole answer."""

    keep_alive = KEEP_ALIVE_COMMENT
    id_prefix: str
    whole_object: str  # The "object" field of an unstreamed response.
    chunk_object: str  # The "object" field of a streamed chunk.

    def __init__(self, reply_format: ReplyFormat, reply: Reply) -> None:
        self._format = reply_format
        self._reply = reply
        self._header = {"id": f"{self.id_prefix}-{reply.id}", "created": reply.created, "model": reply.model}
        self._started_choices: set[int] = set()  # The indexes of the choices that have had output.
        self._streamed_tokens: Counter[int] = Counter()  # Each choice's tokens so far, for `continuous_usage`.

    def whole(self, choices: list[BufferedChoice]) -> Json:
        rendered = LongList([self._choice(each.prompt, each.delta, each.runs)] for each in choices)
        return {**self._header, "object": self.whole_object, "choices": rendered, "usage": self._usage()}

    def first_events(self) -> bytes:
        return b""

    def events(self, prompt: int, delta: Delta) -> Pieces:
        choice = self._choice(prompt, delta, [cast(TokenRun, delta)])
        chunk = {**self._header, "object": self.chunk_object, "choices": [choice]}
        if self._format.continuous_usage:
            self._streamed_tokens[choice["index"]] += len(delta.token_ids)
            prompt_tokens = len(self._reply.prompts[prompt].token_ids)
            chunk["usage"] = token_counts(prompt_tokens, self._streamed_tokens[choice["index"]])
        return encode_json(chunk, b"data: ", b"\n\n")

    def last_events(self) -> bytes:
        if not self._format.include_usage:
            return DONE
        return chunk_and_done({**self._header, "object": self.chunk_object, "choices": [], "usage": self._usage()})

    def error_events(self, error: RequestError) -> bytes:
        return chunk_and_done(error_body(error))

    @abstractmethod
    def _content(self, prompt: int, index: int, delta: Delta, runs: Runs, is_first: bool) -> Json:
        """The route's own fields of a choice. `is_first` marks the choice's first delta."""

    def _choice(self, prompt: int, delta: Delta, runs: Runs) -> Json:
        index = prompt * self._reply.choices_per_prompt + delta.index
        is_first = index not in self._started_choices
        self._started_choices.add(index)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": delta.finish_reason}
        choice |= self._content(prompt, index, delta, runs, is_first)
        if self._format.return_token_ids:
            choice["token_ids"] = json_list(runs, lambda run: run.token_ids)
            if is_first:
                choice["prompt_token_ids"] = long_id_list(self._reply.prompts[prompt].token_ids)
        return choice

    def _completion_tokens(self) -> int:
        return self._reply.usage.completion_tokens

    def _usage(self) -> Json:
        usage = self._reply.usage
        from_disk = {"disk_cached_tokens": usage.disk_cached_tokens} if usage.disk_cached_tokens else {}
        return {
            **token_counts(usage.prompt_tokens, self._completion_tokens()),
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens} | from_disk,
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.accepted_draft_tokens,
                "rejected_prediction_tokens": usage.rejected_draft_tokens,
            },
        }

    def _prompt_logprobs(self, prompt: int) -> LongList:
        """In vLLM's form: for each position but the first, a map from token ids to their scores."""
        accepted = self._reply.prompts[prompt]  # The prompt as the engine accepted and tokenized it.
        ranks = iter(accepted.ranks)
        return LongList(
            [
                None if logprob is None else self._scores_by_id(token, logprob, next(ranks), top_logprobs)
                for token, logprob, top_logprobs in with_logprobs(run, self._format.prompt_top_count)
            ]
            for run in accepted.logprobs
        )

    def _scores_by_id(self, token: int, logprob: float, rank: int, top_logprobs: TopLogprobs) -> Json:
        """Clients rely on the prompt's own token coming first."""
        scores = [(rank, (token, logprob)), *enumerate(top_logprobs, start=1)]
        return {
            str(id): {"logprob": score, "rank": token_rank, "decoded_token": self._token_text(id)}
            for token_rank, (id, score) in scores
        }

    def _token_name(self, token: int) -> str:
        return f"token_id:{token}" if self._format.tokens_as_ids else self._token_text(token)

    def _token_text(self, token: int) -> str:
        return token_text(self._reply.vocabulary[token])


def token_counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def chunk_and_done(chunk: Json) -> bytes:
    """Uses `json`, because an error can quote a lone surrogate, which msgspec refuses."""
    return f"data: {json.dumps(chunk, separators=(',', ':'))}\n\n".encode() + DONE
