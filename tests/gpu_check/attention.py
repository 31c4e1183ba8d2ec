"""Attention's output and speed, beside torch's and FlashInfer's."""

import contextlib
import functools
import importlib.util
import itertools
import random
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.errors import OutOfResources

from chairlift.kernels.paging import BLOCK_SIZE
from tests.gpu_check.card import copies_beyond_cache, sized
from tests.support import oracle
from tests.support.engines import ON_GPU
from tests.support.steps import AttentionLayer

DECODE_CHOICES = {"keys": [32, 64, 128], "programs": [1, 2, 4], "stages": [3, 5, 7]}
PREFILL_CHOICES = {"queries": [64, 128], "keys": [64, 128], "warps": [4, 8], "stages": [3, 5]}


class AttentionStep(NamedTuple):
    sequences: int
    context: int  # The mean number of tokens that they have cached.
    tokens: int  # That each computes.

    def contexts(self):
        """A ragged batch: each pair of sequences lies equally far above and below the mean."""
        if self.sequences == 1:
            return [self.context]
        offsets = random.Random(0).choices(range(self.context * 3 // 4), k=self.sequences // 2)
        return [self.context + sign * offset for offset in offsets for sign in (1, -1)]

    def work(self, heads, element_bytes):
        """The bytes of keys and values that it must read, and its floating-point operations."""
        window = heads.window or self.context + self.tokens
        keys = sum(min(window + self.tokens - 1, context + self.tokens) for context in self.contexts())
        pairs = sum(min(window, context + i + 1) for context in self.contexts() for i in range(self.tokens))
        return 2 * keys * heads.kv * heads.size * element_bytes, 4 * pairs * heads.queries * heads.size


def attention(card, heads, step, sweep=False, float8_cache=False):
    moved_bytes, flops = step.work(heads, element_bytes=1 if float8_cache else card.dtype.itemsize)
    figure = functools.partial(card.figure, moved_bytes=moved_bytes, flops=flops)
    layer, seconds = measure(card, card.kernels(float8_cache), heads, step)
    torch_seconds = fastest_in_torch(card, heads, step)
    yield figure("", seconds, peer="torch", peer_seconds=torch_seconds)
    if ON_GPU and importlib.util.find_spec("flashinfer") and not float8_cache and not heads.window:
        yield figure("", seconds, peer="FlashInfer", peer_seconds=in_flashinfer(card, layer, step))
    if sweep:
        for other_seconds, tiles in sorted(other_tiles(card, heads, step))[:3]:
            yield figure(str(tiles), other_seconds, peer="torch", peer_seconds=torch_seconds)


def measure(card, kernels, heads, step):
    """The layer, and the time of its attention. The last of the timed calls gives the output that is compared."""
    contexts = step.contexts()
    lengths = [context + step.tokens for context in contexts]
    bucket = max(step.sequences * step.tokens, sized(512, toy=1))
    layer = AttentionLayer(kernels, heads, lengths, bucket, has_prompts=step.tokens > 1)
    sequences = layer.random_inputs(card.device.where)
    layer.fill_cache(sequences, contexts)
    inputs = torch.cat([sequence[-step.tokens :] for sequence in sequences])
    layer.load_equal_runs(step.tokens, inputs)
    if step.tokens > 1:
        kernels.rotate_and_store(layer.inputs, heads, layer.rotation, layer.batch, layer.cache)

    plan = kernels.plan_attention(heads, layer.batch)
    caches = [layer.cache.clone() for _ in range(copies_beyond_cache(layer.cache.nbytes))]
    if step.tokens == 1:  # As the engine runs it, with RoPE and the cache write inside.
        attend = functools.partial(kernels.rotate_and_attend, layer.inputs, heads, layer.rotation, layer.batch, plan)
    else:
        attend = functools.partial(kernels.attend, layer.inputs, heads, layer.batch, plan)
    seconds = card.seconds(*(functools.partial(attend, cache, layer.out) for cache in caches))
    float8_cache = layer.cache.itemsize == 1
    expected = [oracle.attention(each, heads, layer.rotation, step.tokens, float8_cache) for each in sequences]
    card.compare(layer.out.data[: len(inputs)], torch.cat(expected))
    return layer, seconds


def other_tiles(card, heads, step):
    """The time with each other choice of tiles that fits the chip."""
    is_prefill = step.tokens > 8
    method, choices = ("prefill_tiles", PREFILL_CHOICES) if is_prefill else ("decode_tiles", DECODE_CHOICES)
    for values in itertools.islice(itertools.product(*choices.values()), sized(None, toy=1)):
        kernels = card.kernels()
        shipped = kernels.prefill_tiles(heads) if is_prefill else kernels.decode_tiles(heads, step.tokens > 1)
        tiles = shipped._replace(**dict(zip(choices, values, strict=True)))
        setattr(kernels, method, lambda *_, tiles=tiles: tiles)
        with contextlib.suppress(OutOfResources):
            yield measure(card, kernels, heads, step)[1], tiles


def fastest_in_torch(card, heads, step):
    """On unpaged data. None if no backend takes the shape. After a context it leaves out the few masked scores."""
    if heads.window:
        return None
    queries = card.random(step.sequences, heads.queries, step.tokens, heads.size)
    keys, values = card.random(2, step.sequences, heads.kv, step.context + step.tokens, heads.size)

    def attend():
        scaled_dot_product_attention(queries, keys, values, is_causal=step.context == 0, enable_gqa=True)

    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            try:
                attend()
            except RuntimeError:
                continue
            times.append(card.seconds(attend))
    return min(times, default=None)


def in_flashinfer(card, layer, step):
    """None for the steps and head sizes that are not compared with it."""
    import flashinfer

    heads = layer.heads
    if heads.size > 256 or (step.tokens > 1 and step.context):
        return None
    if step.tokens > 1:
        queries = card.random(step.tokens, heads.queries, heads.size)
        keys, values = card.random(2, step.tokens, heads.kv, heads.size)
        return card.seconds(lambda: flashinfer.single_prefill_with_kv_cache(queries, keys, values, causal=True))

    lengths = [context + 1 for context in step.contexts()]
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    integers = functools.partial(torch.tensor, dtype=torch.int32, device="cuda")
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    wrapper.plan(
        integers([0, *itertools.accumulate(counts)]),
        torch.cat([row[:count] for row, count in zip(layer.batch.block_table, counts, strict=True)]),
        integers([(length - 1) % BLOCK_SIZE + 1 for length in lengths]),
        heads.queries,
        heads.kv,
        heads.size,
        BLOCK_SIZE,
        q_data_type=card.dtype,
        kv_data_type=card.dtype,
    )
    queries = card.random(step.sequences, heads.queries, heads.size)
    pages = layer.cache.unflatten(-1, (BLOCK_SIZE, heads.size)).transpose(1, 2)
    caches = [pages.contiguous() for _ in range(copies_beyond_cache(pages.nbytes))]
    return card.seconds(*(functools.partial(wrapper.run, queries, cache) for cache in caches))
