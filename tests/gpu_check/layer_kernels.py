"""The speed of 8-bit products, experts and the delta rule, at the sizes of published models."""

import functools

import torch

from chairlift.engine.messages import CacheGroup, NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.kernels.formats import INT8, Weight, WeightFormat
from chairlift.kernels.interface import SILU, DeltaRule, Experts
from tests.gpu_check.card import BEYOND_CACHE
from tests.support.engines import ON_GPU
from tests.support.steps import buffers_for, rows_of


def scaled_products(card, rows):
    kernels, (outputs, inputs) = card.kernels(), (14_336, 4096) if ON_GPU else (32, 128)
    weight = card.random(outputs, inputs)
    x, out = rows_of(kernels, card.random(rows, inputs)), rows_of(kernels, card.random(rows, outputs))
    for case, matrix in (
        ("int8", Weight.dense(weight).convert(INT8)),
        ("fp8", Weight(WeightFormat.of(torch.float8_e4m3fn, 128), weight.to(torch.float8_e4m3fn), weight[:, ::128])),
    ):
        linears = [kernels.pack([matrix], []) for _ in range(-(-BEYOND_CACHE // weight.numel()))]
        seconds = card.seconds(*(functools.partial(kernels.project, x, linear, out) for linear in linears))
        yield card.figure(case, seconds, weight.numel() + linears[0].scales.nbytes, 2 * rows * weight.numel())


def experts(card, rows):
    kernels, (count, chosen, hidden, inner) = card.kernels(), (128, 8, 2048, 768) if ON_GPU else (4, 2, 32, 32)
    gate_up = kernels.pack([Weight.dense(card.random(count * inner, hidden) / hidden) for _ in range(2)], [], SILU)
    mixture = Experts(
        gate_up, kernels.pack([Weight.dense(card.random(count * hidden, inner))], []), count, chosen, 0, True
    )
    x, out = (rows_of(kernels, card.random(rows, hidden)) for _ in range(2))
    routes = [rows_of(kernels, card.random(rows, count), dtype=torch.float32) for _ in range(10 if ON_GPU else 1)]
    seconds = card.seconds(*(functools.partial(kernels.mix_experts, x, scores, mixture, out) for scores in routes))
    touched = sum(len(scores.data.topk(chosen).indices.unique()) for scores in routes) / len(routes)
    yield card.figure("", seconds, touched * 3 * hidden * inner * 2, 2 * rows * chosen * 3 * hidden * inner)


def delta_rule(card, runs, tokens):
    kernels, (key_heads, heads, size) = card.kernels(), (16, 32, 128) if ON_GPU else (1, 2, 16)
    channels, zeros = (2 * key_heads + heads) * size, card.device.zeros((heads,), torch.float32)
    rule = DeltaRule(key_heads, heads, size, size, card.random(4, channels).float(), zeros - 0.1, zeros)
    buffers = buffers_for(kernels, runs, runs * tokens, tokens + 2, groups=[CacheGroup("state")])
    admissions = [NewRequest(row, [0] * (tokens + 1), 1, Options()) for row in range(runs)]
    slots = [(row, 0, index, row) for row in range(runs) for index in {0, tokens // 32}]
    buffers.load(Step(0, admissions, slots, [], [(row, tokens) for row in range(runs)]))
    qkv, rates, out = (
        rows_of(kernels, card.random(runs * tokens, width)) for width in (channels, 2 * heads, heads * size)
    )
    cache, batch = kernels.caches(runs, [rule])[0], buffers.batch(runs * tokens, has_prompts=True)
    seconds = card.seconds(lambda: kernels.gated_delta_rule(qkv, rates, rule, batch, cache, out))
    yield card.figure("", seconds, 2 * cache.nbytes + qkv.data.nbytes + out.data.nbytes)
