"""The kernels' operations in plain torch, in float64."""

import torch
import transformers


def norm(x, weight, epsilon):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * weight.double()


def linear(x, weights, biases, gated):
    parts = [x.double() @ weight.double().T + (biases[i].double() if biases else 0) for i, weight in enumerate(weights)]
    return torch.nn.functional.silu(parts[0]) * parts[1] if gated else torch.cat(parts, -1)


def rotate(x, table, head_norm):
    """x is [tokens, heads, size], from position 0."""
    x = norm(x, head_norm.weight.cpu(), head_norm.epsilon) if head_norm else x.double()
    (first, second), (cos, sin) = x.chunk(2, -1), table.cpu()[: len(x), None].double().chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attention(qkv, heads, rotation):
    """One whole sequence."""
    queries, keys, values = qkv.unflatten(1, (-1, heads.size)).split([heads.queries, heads.kv, heads.kv], 1)
    queries, keys = (
        rotate(queries, rotation.table, rotation.query_norm),
        rotate(keys, rotation.table, rotation.key_norm),
    )
    distance = torch.arange(len(qkv))[:, None] - torch.arange(len(qkv))
    seen = (distance >= 0) & (distance < (heads.window or len(qkv)))
    operands = (each.double().transpose(0, 1) for each in (queries, keys, values))
    attended = torch.nn.functional.scaled_dot_product_attention(*operands, attn_mask=seen, enable_gqa=True)
    return attended.transpose(0, 1).flatten(1)


def sampling_distribution(logits, temperature, top_k, top_p, min_p):
    """By transformers' own filters."""
    scores = logits.double()[None]
    if not temperature:
        return torch.nn.functional.one_hot(scores[0].argmax(), len(logits)).double()
    scores = scores / temperature
    if top_k > 0:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    if top_p < 1:
        scores = transformers.TopPLogitsWarper(top_p)(None, scores)
    if min_p:
        scores = transformers.MinPLogitsWarper(min_p)(None, scores)
    return scores[0].softmax(-1)


def adjust(logits, tokens, prompt_length, repetition_penalty=1, presence_penalty=0, frequency_penalty=0, logit_bias=()):
    """The repetition penalty as transformers defines it, and the others as OpenAI does."""
    penalise = transformers.RepetitionPenaltyLogitsProcessor(float(repetition_penalty))
    scores = penalise(torch.tensor([tokens]), logits.double()[None])[0]
    counts = torch.bincount(torch.tensor(tokens[prompt_length:], dtype=torch.long), minlength=len(logits))
    scores = scores - frequency_penalty * counts - presence_penalty * (counts > 0)
    for token in logit_bias:
        scores[token] += logit_bias[token]
    return scores
