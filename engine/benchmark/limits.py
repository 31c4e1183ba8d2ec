"""A roofline: the least time that a workload can take, from the arithmetic and the bytes that it needs."""

import itertools
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from chairlift.engine.benchmark.workloads import Job
from chairlift.engine.model.config import ModelConfig
from chairlift.engine.model.specs.sublayer import Cost

FLOPS_PER_WEIGHT = 2  # A multiplication and an addition.


class Rates(Struct, frozen=True):
    """A device's peak speeds, for one format of weights."""

    arithmetic: str  # The data type in which weights are multiplied, such as "int8".
    product_flops: float  # The peak FLOP/s of matrix multiplications with weights.
    attention_flops: float  # The peak FLOP/s of attention's instruction. Recurrent layers are held to it too.
    bytes_per_s: float  # The memory bandwidth.
    weight_bytes: float  # The size of one weight, including its share of any quantization scale.


class WorkloadTokens(NamedTuple):
    """The tokens that a workload computes, if all its requests run in one batch."""

    common_prefix: int  # The length of the prefix that all prompts share. It is computed at most once.
    prefill: NDArray[np.int64]  # For each computed prompt token, its position in its own sequence.
    decode: NDArray[np.int64]  # The position of each decoded token.
    batch_sizes: NDArray[np.int64]  # The number of requests in each decode step.


def roofline_seconds(jobs: list[Job], config: ModelConfig, rates: Rates) -> float:
    """Prefill is bound by arithmetic. Decoding is bound by arithmetic or by memory, whichever takes longer."""
    tokens = count_tokens(jobs)
    costs = [sublayer.cost(config.hidden_size) for layer in config.layers for sublayer in layer.sublayers]
    lm_head = Cost(weights=config.hidden_size * config.vocab_size)

    prefill = sum(arithmetic_seconds(cost, tokens.prefill, rates) for cost in costs)
    prefill += FLOPS_PER_WEIGHT * lm_head.weights * len(jobs) / rates.product_flops  # Only on each prompt's last token.
    decode_arithmetic = sum(arithmetic_seconds(cost, tokens.decode, rates) for cost in (*costs, lm_head))
    decode_bytes = sum(bytes_to_decode(cost, tokens, rates.weight_bytes) for cost in (*costs, lm_head))
    return prefill + max(decode_arithmetic, decode_bytes / rates.bytes_per_s)


def count_tokens(jobs: list[Job]) -> WorkloadTokens:
    ids_by_position = zip(*(job.prompt for job in jobs), strict=False)
    common_prefix = len(list(itertools.takewhile(lambda ids: len(set(ids)) == 1, ids_by_position)))
    prefill = [np.arange(min(job.cached_tokens for job in jobs), common_prefix)]
    prefill += [np.arange(max(common_prefix, job.cached_tokens), len(job.prompt)) for job in jobs]
    decode_steps = [job.max_tokens - 1 for job in jobs]  # The first token comes from the prefill.
    decode = [len(job.prompt) + np.arange(steps) for job, steps in zip(jobs, decode_steps, strict=True)]
    batch_sizes = np.zeros(max(decode_steps), np.int64)
    for steps in decode_steps:
        batch_sizes[:steps] += 1
    return WorkloadTokens(common_prefix, np.concatenate(prefill), np.concatenate(decode), batch_sizes)


def arithmetic_seconds(cost: Cost, positions: NDArray[np.int64], rates: Rates) -> float:
    """The time for tokens at these positions to pass one sublayer (attention or MLP), whose `cost` is per token."""
    active_weights = cost.weights + cost.expert_weights * cost.expert_share
    product_flops = FLOPS_PER_WEIGHT * active_weights * len(positions)
    attention_flops = cost.flops_per_key * keys_attended(positions, cost.window) + cost.state_flops * len(positions)
    return product_flops / rates.product_flops + attention_flops / rates.attention_flops


def bytes_to_decode(cost: Cost, tokens: WorkloadTokens, weight_bytes: float) -> float:
    """A step reads a weight once for its whole batch, and likewise the keys and values of the common prefix."""
    steps = len(tokens.batch_sizes)
    share_of_experts_read = 1 - (1 - cost.expert_share) ** tokens.batch_sizes  # Per step, with uniform routing.
    weights = cost.weights * steps + cost.expert_weights * float(share_of_experts_read.sum())
    keys = keys_attended(tokens.decode, cost.window)
    if cost.window is None:
        keys -= tokens.common_prefix * (len(tokens.decode) - steps)
    return weights * weight_bytes + keys * cost.bytes_per_key + cost.state_bytes * len(tokens.decode)


def keys_attended(positions: NDArray[np.int64], window: int | None) -> int:
    keys = positions + 1
    if window is not None:
        keys = np.minimum(keys, window)
    return int(keys.sum())
