"""The least time that a workload can take, from the arithmetic and the bytes that it needs and nothing else."""

import itertools

import numpy as np
from msgspec import Struct

from chairlift.engine.benchmark.workloads import Job
from chairlift.engine.model.config import AttentionSpec, ExpertsSpec, ModelConfig

CACHE_BYTES, STATE_BYTES = 2, 4


class Rates(Struct, frozen=True):
    """A device's limits, for one format of weights."""

    arithmetic: str  # That of the products with weights,
    product_flops: float  # and its rate.
    attention_flops: float  # Also that of recurrent layers. On a CPU both are float32.
    bytes_per_s: float
    weight_bytes: float  # Of one weight, with its share of a scale.


def least_seconds(jobs: list[Job], config: ModelConfig, rates: Rates) -> float:
    """The prompts' arithmetic, then the longer of decoding's arithmetic and its bytes. A common prefix counts once."""
    prompts, outputs = np.array([(len(job.prompt), job.max_tokens - 1) for job in jobs]).T
    columns = zip(*(job.prompt for job in jobs), strict=False)
    common = sum(1 for _ in itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns))
    prefill = np.concatenate([np.arange(common), *(np.arange(common, length) for length in prompts)])  # Positions.
    decode = np.concatenate([np.arange(start, start + count) for start, count in zip(prompts, outputs, strict=True)])
    rows = (outputs[:, None] > np.arange(outputs.max())).sum(axis=0)  # In each step.

    hidden, head = config.hidden_size, config.hidden_size * config.vocab_size
    used, read, prefill_flops, decode_flops, state_bytes = 0.0, float(head * len(rows)), 0.0, 0.0, 0.0
    for layer in config.layers:
        mixer, feed_forward = layer.mixer, layer.feed_forward
        if isinstance(mixer, AttentionSpec):
            queries, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            weights = hidden * ((2 + mixer.output_gate) * queries + 2 * keys * (mixer.cache_of is None))
            seen = [float(np.minimum(each + 1, mixer.window or np.inf).sum()) for each in (prefill, decode)]
            shared = 0 if mixer.window else common * (len(decode) - len(rows))
            prefill_flops, decode_flops = prefill_flops + 4 * queries * seen[0], decode_flops + 4 * queries * seen[1]
            state_bytes += 2 * keys * CACHE_BYTES * (seen[1] - shared)
        else:
            values = mixer.value_heads * mixer.value_size
            weights, state = hidden * (2 * mixer.key_heads * mixer.key_size + 3 * values), values * mixer.key_size
            prefill_flops, decode_flops = (
                prefill_flops + 6 * state * len(prefill),
                decode_flops + 6 * state * len(decode),
            )
            state_bytes += 2 * state * STATE_BYTES * len(decode)
        if isinstance(feed_forward, ExpertsSpec):
            weights += hidden * (3 * feed_forward.shared_inner + feed_forward.count)
            expert, chance = 3 * hidden * feed_forward.inner, feed_forward.chosen / feed_forward.count
            used += expert * feed_forward.chosen
            read += expert * feed_forward.count * float((1 - (1 - chance) ** rows).sum())  # If routing is even.
        else:
            weights += 3 * hidden * feed_forward.inner
        used, read = used + weights, read + weights * len(rows)
    prefill_products = 2 * (used * len(prefill) + head * len(jobs))
    decode_products = 2 * (used + head) * len(decode)
    prefill_seconds = prefill_products / rates.product_flops + prefill_flops / rates.attention_flops
    decode_seconds = decode_products / rates.product_flops + decode_flops / rates.attention_flops
    return prefill_seconds + max(decode_seconds, (read * rates.weight_bytes + state_bytes) / rates.bytes_per_s)
