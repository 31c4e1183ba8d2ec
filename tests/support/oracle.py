"""The kernels' operations in plain torch, in float64. They run on the device of their inputs."""

import torch
import transformers
from torch.nn import functional

from chairlift.engine.runner.sampling_options import random_key
from chairlift.kernels import noise


def norm(x, weight, epsilon):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.double()


def linear(x, weights, biases, gated):
    parts = [x.double() @ weight.double().T for weight in weights]
    if biases:
        parts = [part + bias.double() for part, bias in zip(parts, biases, strict=True)]
    return functional.silu(parts[0]) * parts[1] if gated else torch.cat(parts, -1)


def rotate(x, table, head_norm):
    """x is [tokens, heads, size], from position 0."""
    x = norm(x, head_norm.weight.to(x.device), head_norm.epsilon) if head_norm else x.double()
    first, second = x.chunk(2, -1)
    cos, sin = table[: len(x), None].to(x).chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def round_to_float8(x):
    """As the FP8 cache holds each head: scaled by a power of two, so that its largest element is at least 128."""
    scale = x.abs().amax(-1, keepdim=True).log2().floor().exp2() / 128
    return (x / scale).float().to(torch.float8_e4m3fn).double() * scale


def attention(qkv, heads, rotation, last=None, float8_cache=False, images=()):
    """One whole sequence. With `last`, only that many tokens' outputs. `images` are slices of the sequence."""
    queries, keys, values = qkv.double().unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], 1)
    queries = rotate(queries, rotation.table, rotation.query_norm)
    keys = rotate(keys, rotation.table, rotation.key_norm)
    if float8_cache:
        keys = round_to_float8(keys)
        values = round_to_float8(values)
    wanted = slice(-(last or len(qkv)), None)
    position = torch.arange(len(qkv), device=qkv.device)
    distance = position[wanted, None] - position
    image_of_token = -1 - position
    for index, image in enumerate(images):
        image_of_token[image] = index
    in_same_image = image_of_token[wanted, None] == image_of_token
    seen = ((distance >= 0) | in_same_image) & (distance < (heads.window or len(qkv)))
    if heads.skips_first_key:
        seen[:, 0] &= position[wanted] == 0
    outputs = []
    for head in range(heads.queries):  # One at a time, since a long prompt's scores are large.
        scores = queries[wanted, head] @ keys[:, head // heads.group].T * heads.score_scale
        sink = -torch.inf if heads.sinks is None else float(heads.sinks[head])
        weights = functional.pad(scores.masked_fill(~seen, -torch.inf), (0, 1), value=sink).softmax(1)
        outputs.append(weights[:, :-1] @ values[:, head // heads.group])
    return torch.cat(outputs, 1)


def mixture_of_experts(x, scores, gates, ups, downs, top_k, shared=0, normalised=True):
    """The weights are [experts, outputs, inputs], with the shared experts last."""
    routed = len(gates) - shared
    probabilities = scores[:, :routed].double().softmax(1)
    best, picked = probabilities.topk(top_k)
    if normalised:
        best = best / best.sum(1, keepdim=True)
    weights = torch.zeros_like(probabilities).scatter(1, picked, best)
    weights = torch.cat([weights, scores[:, -1:].double().sigmoid().expand(-1, shared)], 1)
    total = 0
    for weight, gate, up, down in zip(weights.T, gates, ups, downs, strict=True):
        inner = linear(x, [gate, up], biases=[], gated=True)
        total = total + weight[:, None] * linear(inner, [down], biases=[], gated=False)
    return total


def gated_delta_rule(qkv, rates, rule):
    """One whole sequence, token by token."""
    taps = rule.taps.to(qkv.device, torch.float64)
    padded = functional.pad(qkv.double(), (0, 0, len(taps) - 1, 0))
    convolved = functional.silu(sum(tap * padded[start : start + len(qkv)] for start, tap in enumerate(taps)))
    key_width = rule.key_heads * rule.key_size
    queries, keys, values = convolved.split([key_width, key_width, rule.value_heads * rule.value_size], 1)

    def unit_heads(x):
        x = x.unflatten(1, (rule.key_heads, -1)).repeat_interleave(rule.value_heads // rule.key_heads, 1)
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    queries = unit_heads(queries) / rule.key_size**0.5
    keys = unit_heads(keys)
    values = values.unflatten(1, (rule.value_heads, -1))
    writes, forgets = rates.double().chunk(2, 1)
    decays = (rule.decay.to(forgets) * functional.softplus(forgets + rule.rate_bias.to(forgets))).exp()
    state = values.new_zeros(rule.value_heads, rule.value_size, rule.key_size)
    outputs = []
    for query, key, value, write, decay in zip(queries, keys, values, writes.sigmoid(), decays, strict=True):
        state = state * decay[:, None, None]
        correction = write[:, None] * (value - torch.einsum("hvk,hk->hv", state, key))
        state = state + torch.einsum("hv,hk->hvk", correction, key)
        outputs.append(torch.einsum("hvk,hk->hv", state, query).flatten())
    return torch.stack(outputs)


def sampling_distribution(logits, temperature, top_k, top_p, min_p):
    """By transformers' own filters."""
    scores = logits.double()[None]
    if not temperature:
        return functional.one_hot(scores[0].argmax(), len(logits)).double()
    scores = scores / temperature
    if top_k > 0:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    if min_p:
        scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    return scores[0].softmax(-1)


def mix(state, number):
    bits = (state + number * noise.STEP) % 2**32
    for shift, multiplier in ((16, noise.FIRST_MULTIPLIER), (13, noise.SECOND_MULTIPLIER), (16, 1)):
        bits = (bits ^ bits >> shift) * multiplier % 2**32
    return bits


def noise_seed(request_seed, position):
    low, high = random_key(request_seed, choice=0)
    return mix(mix(low, position), high)


def exponentials(seed, ids):
    return -(((mix(seed, ids) >> 32 - noise.UNIFORM_BITS).double() + 0.5) / 2**noise.UNIFORM_BITS).log()


def assert_drawn_from(distribution, token, seed, tolerance=1e-5):
    """With this seed's noise, the token's chunk must win the race of the chunks, and the token that of its chunk."""
    chunks = functional.pad(distribution, (0, -len(distribution) % noise.CHUNK_TOKENS)).view(-1, noise.CHUNK_TOKENS)
    chunk, offset = divmod(token, noise.CHUNK_TOKENS)
    chunk_speeds = chunks.sum(1) / exponentials(seed, -1 - torch.arange(len(chunks)))
    token_speeds = chunks[chunk] / exponentials(seed, token - offset + torch.arange(noise.CHUNK_TOKENS))
    assert chunk_speeds[chunk] >= chunk_speeds.max() * (1 - tolerance)
    assert token_speeds[offset] >= token_speeds.max() * (1 - tolerance)


def adjust(logits, tokens, prompt_length, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=()):
    """The repetition penalty as transformers defines it, and the others as OpenAI does."""
    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))
    scores = penalise(torch.tensor([tokens]), logits.double()[None])[0]
    counts = torch.bincount(torch.tensor(tokens[prompt_length:], dtype=torch.long), minlength=len(logits))
    scores = scores - frequency_penalty * counts - presence_penalty * (counts > 0)
    for token in logit_bias:
        scores[token] += logit_bias[token]
    return scores
