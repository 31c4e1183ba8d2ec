"""Trials of paged attention."""

import importlib.util
import random
from functools import partial
from typing import NamedTuple

import torch

from chairlift.kernels.interface import Heads
from tests.gpu_check import baselines
from tests.gpu_check.card import copies_of, sized
from tests.gpu_check.trials import Trial
from tests.support import oracle
from tests.support.engines import ON_GPU
from tests.support.steps import AttentionLayer

MAX_BASELINE_HEAD_SIZE = 256


class AttentionStep(NamedTuple):
    sequences: int
    context: int  # The mean number of tokens that they have cached.
    tokens: int  # That each computes.

    @property
    def name(self):
        if self.tokens == 1:
            return f"decode {self.sequences}x{self.context}"
        if self.context:
            return f"{self.tokens} tokens after {self.sequences}x{self.context}"
        return f"prefill {self.tokens}"

    def contexts(self):
        """A ragged batch: each pair of sequences lies equally far above and below the mean."""
        if self.sequences == 1:
            return [self.context]
        offsets = random.Random(0).choices(range(self.context * 3 // 4), k=self.sequences // 2)
        return [self.context + sign * offset for offset in offsets for sign in (1, -1)]

    def work(self, heads, element_bytes):
        """The bytes of keys and values that it must read, and its floating-point operations."""
        window = heads.window or max(self.contexts()) + self.tokens
        keys = sum(min(window + self.tokens - 1, context + self.tokens) for context in self.contexts())
        pairs = sum(min(window, context + i + 1) for context in self.contexts() for i in range(self.tokens))
        return 2 * keys * heads.kv * heads.size * element_bytes, 4 * pairs * heads.queries * heads.size


def steps(real, toy):
    return [AttentionStep(*each) for each in sized(real, toy)]


DECODES = steps([(1, 8192, 1), (8, 4096, 1), (64, 1024, 1), (256, 1024, 1)], toy=[(2, 70, 1)])
DRAFTS = steps([(64, 1024, 4)], toy=[(2, 40, 4)])
PREFILLS = steps([(1, 16_384, 64), (1, 0, 512), (1, 0, 2048), (1, 0, 8192)], toy=[(1, 0, 20)])


def heads_of(shape):
    return Heads(queries=shape["num_attention_heads"], kv=shape["num_key_value_heads"], size=shape["head_dim"])


def attention_trials(heads, chosen_steps=(*DECODES, *DRAFTS, *PREFILLS)):
    return {step.name: partial(attention, heads, step) for step in chosen_steps}


def attention(heads, step, kernels):
    contexts = step.contexts()
    lengths = [context + step.tokens for context in contexts]
    bucket = max(step.sequences * step.tokens, sized(512, toy=64))
    layer = AttentionLayer(kernels, heads, lengths, bucket, has_prompts=step.tokens > 1)
    sequences = layer.random_inputs(kernels.device.where)
    layer.fill_cache(sequences, contexts)
    inputs = torch.cat([sequence[-step.tokens :] for sequence in sequences])
    layer.load_equal_runs(step.tokens, inputs)

    plan = kernels.plan_attention(heads, layer.batch)
    if step.tokens == 1:  # As the engine runs it, with RoPE and the cache write inside.
        attend = partial(kernels.rotate_and_attend, layer.inputs, heads, layer.rotation, layer.batch, plan)
    else:
        kernels.rotate_and_store(layer.inputs, heads, layer.rotation, layer.batch, layer.cache)
        attend = partial(kernels.attend, layer.inputs, heads, layer.batch, plan)

    def expected():
        float8_cache = layer.cache.itemsize == 1
        return torch.cat(
            [oracle.attention(each, heads, layer.rotation, step.tokens, float8_cache) for each in sequences]
        )

    moved_bytes, flops = step.work(heads, layer.cache.itemsize)
    return Trial(
        call=partial(attend, layer.cache, layer.out),
        cold_calls=lambda: [partial(attend, cache, layer.out) for cache in copies_of(layer.cache)],
        output=layer.out.data[: len(inputs)],
        expected=expected,
        moved_bytes=moved_bytes,
        flops=flops,
        baselines=baselines_for(heads, step),
    )


def baselines_for(heads, step):
    """All of them have a 16-bit cache."""
    if heads.window or heads.size > MAX_BASELINE_HEAD_SIZE:
        return {}
    found = {"torch": baselines.torch_attention}
    if ON_GPU and importlib.util.find_spec("flashinfer"):
        if step.tokens == 1:
            found["FlashInfer"] = baselines.flashinfer_decode
        elif not step.context:
            found["FlashInfer"] = baselines.flashinfer_prefill
    return {peer: partial(baseline, heads, step) for peer, baseline in found.items()}
