"""The real scheduler and the real runner in one process, with a step always in flight."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from msgspec import msgpack, structs

from chairlift.actors.frontend.plan import with_image_flags
from chairlift.engine.encoded import Encoded, OutputRules, PackedRequest
from chairlift.engine.messages import LoadGrammar, StepResult
from chairlift.engine.protocol import Options, TopLogprobs
from chairlift.engine.runner.startup import start_runner
from chairlift.engine.scheduling.scheduler import Scheduler
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import read_checkpoint, with_mmproj
from tests.support.checkpoints import END

TopLogprobsList = list[TopLogprobs] | None
ON_GPU = torch.cuda.is_available()
TRITON = "cuda" if ON_GPU else "interpreter"
TRITON_FORMATS = ["float16", "bfloat16" if ON_GPU else "float32"]  # The interpreter's bfloat16 is wrong.
SLOW_IF_INTERPRETED = pytest.mark.triton if ON_GPU else pytest.mark.slow  # bin/gpu-check runs no slow tests.
SLOW_TRITON = [pytest.mark.triton, SLOW_IF_INTERPRETED]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    reason: str | None = None
    top_logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    prompt_ranks: list | None = None
    cached_tokens: int = field(default=0, compare=False)


def random_prompt(length, seed=0, vocabulary=256):
    return random.Random(seed).choices(range(vocabulary), k=length)


class LocalEngine:
    seconds_per_multiply_add = 1e-12  # The pretended cost of the vision tower, which sets the size of its pieces.

    def __init__(self, folder, **settings):
        defaults = {"device": "cpu", "max_num_seqs": 32, "kv_cache_tokens": 8192, "target_gap_ms": 1e9}
        settings = Settings.checked(model=folder, **defaults | settings)
        checkpoint = read_checkpoint(folder, settings.max_model_len)
        if settings.mmproj:
            checkpoint = with_mmproj(checkpoint, Path(settings.mmproj))
        checkpoint = with_image_flags(checkpoint, settings)
        if (settings.device, settings.dtype) == ("cuda", "auto"):  # The tests' tolerances are for the stored format.
            settings = structs.replace(settings, dtype=checkpoint.config.dtype or "float32")
        self.runner, capacity = start_runner(checkpoint, settings)
        self.events = []
        self.scheduler = Scheduler(capacity, settings, lambda event, **_: self.events.append(event))
        self.drafted = 0
        self.decoded_images = 0
        self.tower_pieces = []
        self.answers = defaultdict(Answer)
        self.failures = {}
        self._results = []
        self._requests = 0
        self._clock = 0.0

    def add(self, prompt, grammar=None, adapter="", token_filter=None, images=(), **options):
        """Returns the request's number. Any further choices have the numbers after that."""
        options = Options(**{"max_tokens": 8, "temperature": 0, "logprobs": True} | options)
        request = self._requests + 1
        self._requests += options.n
        outputs = {choice: [] for choice in range(options.n)}
        end_tokens = [END] if grammar else []
        rules = OutputRules([*options.stop_token_ids, *end_tokens], grammar, token_filter=token_filter)
        packed = PackedRequest.pack(Encoded(request, 0, prompt, options, rules, outputs, images=list(images)))
        self.scheduler.add(structs.replace(packed, adapter_path=str(adapter), adapter_hash=str(adapter)), self._clock)
        return request

    def step(self):
        """Send what can be sent, then take in one result. False if there was nothing to do."""
        self._load_grammars()
        while (step := self.scheduler.schedule(self._tick())) or self._load_adapters() or self._load_images():
            if step:
                self.runner.launch(step)
                self.tower_pieces += step.tower_pieces
        self._load_grammars()
        if not self.scheduler.in_flight:
            return False
        while not self._results:
            self._results += self.runner.collect()
        self.drafted += self._results[0].drafted
        result = msgpack.decode(msgpack.encode(self._results.pop(0)), type=StepResult)
        result.seconds = 0.01  # All steps cost the same, so drafts always pay.
        result.tower_seconds = self.seconds_per_multiply_add * self.scheduler.in_flight[0].work.tower_size
        self._add_to_answers(self.scheduler.commit(result, self._tick()))
        return True

    def finish(self, *requests):
        while self.step():
            pass
        assert self.scheduler.due == math.inf
        assert not any(each.pool.held for each in (self.scheduler.cache, *self.scheduler.cache.bounded))
        return [self.answers[request] for request in requests]

    def generate(self, prompts, **options):
        return self.finish(*[self.add(prompt, **options) for prompt in prompts])

    def _add_to_answers(self, generated):
        for request, tokens in zip(generated.requests, generated.tokens, strict=True):
            answer = self.answers[request]
            answer.tokens += tokens
            for logprob, top_logprobs in generated.logprobs.get(request, []):
                answer.logprobs.append(logprob)
                answer.top_logprobs.append(top_logprobs)
            if prompt := generated.prompt_logprobs.get(request):
                values = msgpack.decode(prompt.logprobs)
                tops = msgpack.decode(prompt.top_logprobs, type=TopLogprobsList) or [[]] * len(values)
                answer.prompt_logprobs = list(zip(values, tops, strict=True))
                answer.prompt_ranks = msgpack.decode(prompt.ranks)
        for request, reason in generated.finished.items():
            self.answers[request].reason = reason
        for failed in generated.failed:
            self.answers[failed.request].reason = "error"
            self.failures[failed.request] = failed.failure
        for request, count in generated.cached_tokens.items():
            self.answers[request].cached_tokens = count

    def _load_grammars(self):
        loads = self.scheduler.grammars
        grammars = self.runner.grammars
        while messages := loads.take_messages(self._clock):
            for message in messages:
                if isinstance(message, LoadGrammar):
                    grammars.loaded[message.request] = grammars.load(message)
                    self.scheduler.grammar_loaded(message.request)
                else:
                    del grammars.loaded[message.request]

    def _load_adapters(self):
        """Returns whether there were any."""
        slots = self.scheduler.adapter_slots
        messages = slots.take_messages()
        for message in messages:
            self.runner.lora.hold(message.slot, message.adapter_path)
            slots.finish_loading(message.adapter_path, succeeded=True)
        return bool(messages)

    def _load_images(self):
        """Returns whether there were any."""
        messages = self.scheduler.images.take_messages() if self.scheduler.images else []
        for message in messages:
            self.runner.tower.images[message.slot] = self.runner.tower.decode(message.image)
            self.scheduler.image_loaded(message.slot, succeeded=True)
            self.decoded_images += 1
        return bool(messages)

    def _tick(self):
        self._clock += 1e6
        return self._clock
