"""Each kernel's speed, as a share of the card's limit and beside its peers."""

import contextlib
import functools
import importlib.util
import itertools
import random

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from triton.runtime.errors import OutOfResources

from chairlift.engine.messages import NewRequest, Step
from chairlift.engine.protocol import Options
from chairlift.kernels import fields
from chairlift.kernels.formats import Weight
from chairlift.kernels.gpu import rowwise
from chairlift.kernels.gpu.attention import decode as decoding
from chairlift.kernels.gpu.attention import prefill as prefilling
from chairlift.kernels.interface import BLOCK_SIZE, SILU, Heads
from tests.gpu_check import layer_kernels
from tests.gpu_check.card import BEYOND_CACHE, Figure
from tests.support.engines import ON_GPU
from tests.support.shapes import SHAPES
from tests.support.steps import AttentionLayer, buffers_for, random_norm, rows_of


def cases(card, options):
    yield "copy", lambda: [Figure("", card.bytes_per_s / 1e12, "TB/s")]
    yield "matrix product", lambda: [Figure("", card.flops / 1e12, "TFLOP/s")]
    shapes = ["qwen3-0.6b", "llama-3.2-1b", *["llama-3.1-8b"] * options.full] if ON_GPU else ["toy"]
    decodes = [(1, 8192), (64, 1024), (256, 1024), *[(8, 4096), (64, 8192)] * options.full] if ON_GPU else [(2, 70)]
    prompts = [512, 8192, *[2048] * options.full] if ON_GPU else [40]
    for name in shapes:
        shape = SHAPES[name]
        heads = Heads(shape["num_attention_heads"], shape["num_key_value_heads"], shape["head_dim"])
        for count, context in decodes:
            yield (
                f"{name} decode {count}x{context}",
                functools.partial(decode, card, heads, count, context, options.sweep),
            )
        for length in prompts:
            yield f"{name} prefill {length}", functools.partial(prefill, card, heads, length, options.sweep)
        yield f"{name} one row", functools.partial(one_row, card, shape)
        yield f"{name} rowwise", functools.partial(rowwise_kernels, card, shape, heads)
        yield f"{name} sample", functools.partial(sample, card, shape["vocab_size"])
    for rows in [1, 16, 256] if ON_GPU else [1, 2]:
        yield f"8-bit products of {rows} rows", functools.partial(layer_kernels.scaled_products, card, rows)
        yield f"experts for {rows} rows", functools.partial(layer_kernels.experts, card, rows)
    for runs, tokens in [(256, 1), (1, 2048)] if ON_GPU else [(2, 2)]:
        yield f"delta rule {runs}x{tokens}", functools.partial(layer_kernels.delta_rule, card, runs, tokens)
    yield (
        "fp8 cache decode",
        functools.partial(decode, card, heads, *decodes[len(decodes) // 2], False, float8_cache=True),
    )


def filled_layer(card, heads, lengths, decoding, kernels=None):
    """A layer whose next step decodes each sequence's last token, or computes all of the only one."""
    layer = AttentionLayer(kernels or card.kernels(), heads, lengths, bucket=len(lengths) if decoding else lengths[0])
    layer.cache.normal_() if layer.cache.is_floating_point() else layer.cache.random_(64)
    layer.qkv.data.normal_()
    if decoding:
        admissions = [NewRequest(row, [0] * length, length - 1, Options()) for row, length in enumerate(lengths)]
        layer.buffers.load(Step(0, admissions, [], list(range(len(lengths))), []))
    else:
        layer.buffers.load(Step(0, [], [], [], [(0, lengths[0])]))
    return layer


def swept(measure, shipped, sweep, **choices):
    """The shipped tiles' time, then that of the best three others."""
    yield "", measure(shipped)
    times = {}
    for values in itertools.islice(itertools.product(*choices.values()), (None if ON_GPU else 1) if sweep else 0):
        tiles = shipped._replace(**dict(zip(choices, values, strict=True)))
        with contextlib.suppress(OutOfResources):
            times[str(tiles)] = measure(tiles)
    yield from sorted(times.items(), key=lambda pair: pair[1])[:3]


def torch_attention_seconds(card, heads, batch, queries, context):
    """Its fastest backend, on unpaged data."""
    q, (k, v) = (
        card.random(batch, heads.queries, queries, heads.size),
        card.random(2, batch, heads.kv, context, heads.size),
    )
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # Not every backend takes every shape.
            times.append(
                card.seconds(lambda: scaled_dot_product_attention(q, k, v, is_causal=queries > 1, enable_gqa=True))
            )
    return min(times)


def decode(card, heads, count, context, sweep, float8_cache=False):
    lengths = (
        [context] if count == 1 else [context + offset * sign for offset in spread(count, context) for sign in (1, -1)]
    )
    size, kernels = sum(lengths) * 2 * heads.kv * heads.size * (1 if float8_cache else 2), card.kernels(float8_cache)
    layer = filled_layer(card, heads, lengths, decoding=True, kernels=kernels)
    caches = [layer.cache.clone() for _ in range(-(-BEYOND_CACHE // size))]

    def measure(tiles):
        plan = decoding.plan_decodes(heads, layer.batch, tiles)
        attend = functools.partial(decoding.attend_decodes, layer.qkv, heads, layer.batch, plan)
        return card.seconds(*(functools.partial(attend, cache, layer.out, tiles, kernels.chip) for cache in caches))

    peer, choices = (
        torch_attention_seconds(card, heads, count, 1, context),
        {"keys": [32, 64, 128], "programs": [1, 2, 4]},
    )
    times = dict(swept(measure, kernels.decode_tiles(heads), sweep, **choices, stages=[3, 5, 7]))
    for case, seconds in times.items():
        yield Figure(case, seconds * 1e6, "µs", size / seconds / card.bytes_per_s, peer / seconds, "torch")
    if ON_GPU and importlib.util.find_spec("flashinfer") and not float8_cache:
        peer = flashinfer_decode_seconds(card, heads, lengths, layer.batch.block_table, caches)
        yield Figure("", times[""] * 1e6, "µs", None, peer / times[""], "FlashInfer")


def spread(count, context):
    """Offsets for pairs of sequences, so that the batch is ragged and its mean is `context`."""
    return random.Random(0).choices(range(context * 3 // 4), k=count // 2)


def flashinfer_decode_seconds(card, heads, lengths, block_table, caches):
    import flashinfer

    counts, integers = [-(-n // BLOCK_SIZE) for n in lengths], functools.partial(torch.tensor, dtype=torch.int32)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    wrapper.plan(
        integers([0, *itertools.accumulate(counts)]).cuda(),
        torch.cat([row[:count] for row, count in zip(block_table, counts, strict=True)]),
        integers([(length - 1) % BLOCK_SIZE + 1 for length in lengths]).cuda(),
        heads.queries, heads.kv, heads.size, BLOCK_SIZE, q_data_type=card.dtype, kv_data_type=card.dtype,
    )  # fmt: skip
    queries = card.random(len(lengths), heads.queries, heads.size)
    return card.seconds(*(functools.partial(wrapper.run, queries, c.transpose(1, 2).contiguous()) for c in caches))


def prefill(card, heads, length, sweep):
    def measure(tiles):
        kernels = card.kernels()
        kernels.prefill_tiles = lambda _: tiles
        layer = filled_layer(card, heads, [length], decoding=False, kernels=kernels)
        return card.seconds(
            lambda: prefilling.attend_prefill(layer.qkv, heads, layer.batch, layer.cache, layer.out, tiles)
        )

    flops, peer = 2 * length**2 * heads.queries * heads.size, torch_attention_seconds(card, heads, 1, length, length)
    choices = {"queries": [64, 128], "keys": [64, 128], "warps": [4, 8], "stages": [3, 5]}
    times = dict(swept(measure, card.kernels().prefill_tiles(heads), sweep, **choices))
    for case, seconds in times.items():
        yield Figure(case, seconds * 1e6, "µs", flops / seconds / card.flops, peer / seconds, "torch")
    if ON_GPU and importlib.util.find_spec("flashinfer"):
        import flashinfer

        q, (k, v) = card.random(length, heads.queries, heads.size), card.random(2, length, heads.kv, heads.size)
        peer = card.seconds(lambda: flashinfer.single_prefill_with_kv_cache(q, k, v, causal=True))
        yield Figure("", times[""] * 1e6, "µs", None, peer / times[""], "FlashInfer")


def one_row(card, shape):
    kernels, hidden, inner = card.kernels(), shape["hidden_size"], shape["intermediate_size"]
    qkv = (shape["num_attention_heads"] + 2 * shape["num_key_value_heads"]) * shape["head_dim"]
    sizes = {"qkv": (hidden, [qkv]), "gate and up": (hidden, [inner] * 2), "down": (inner, [hidden])}
    for case, (inputs, outputs) in (sizes | {"head": (hidden, [shape["vocab_size"]])}).items():
        size = inputs * sum(outputs) * card.dtype.itemsize
        linears = [
            kernels.pack([Weight.dense(card.random(count, inputs)) for count in outputs], [], gated=len(outputs) == 2)
            for _ in range(-(-BEYOND_CACHE // size))
        ]
        x, out = rows_of(kernels, card.random(1, inputs)), rows_of(kernels, card.random(1, outputs[0]))
        residual, total = (rows_of(kernels, x.data, dtype=torch.float32) for _ in range(2))
        project = functools.partial(kernels.add_norm_project, residual, x, total, random_norm(kernels, inputs))
        project = functools.partial(kernels.project, x) if case == "down" else project
        seconds = card.seconds(*(functools.partial(project, linear, out) for linear in linears))
        peer = card.seconds(*(functools.partial(torch.mm, x.data, linear.weight.T) for linear in linears))
        yield Figure(case, seconds * 1e6, "µs", size / seconds / card.bytes_per_s, peer / seconds, "torch, unfused")


def rowwise_kernels(card, shape, heads):
    kernels, tokens, hidden = card.kernels(), 8192 if ON_GPU else 4, shape["hidden_size"]
    update, norm = rows_of(kernels, card.random(tokens, hidden)), random_norm(kernels, hidden)
    residual, total = (rows_of(kernels, update.data, dtype=torch.float32) for _ in range(2))
    gate_up = card.random(tokens, 2 * shape["intermediate_size"])
    inner, layer = rows_of(kernels, gate_up.chunk(2, 1)[0]), filled_layer(card, heads, [tokens], decoding=False)
    for case, moved, call in [
        ("add and norm", 2 * (update.data.nbytes + total.data.nbytes),
         lambda: rowwise.add_norm(residual, update, total, norm)),
        ("cap", 2 * total.data.nbytes, lambda: kernels.cap(total, 30.0)),
        ("gate", 3 * inner.data.nbytes, lambda: rowwise.modulate(*gate_up.chunk(2, 1), SILU, inner)),
        ("rotate and store", 2 * layer.qkv.data.nbytes,
         lambda: kernels.rotate_and_store(layer.qkv, heads, layer.rotation, layer.batch, layer.cache)),
    ]:  # fmt: skip
        seconds = card.seconds(call)
        yield Figure(case, seconds * 1e6, "µs", moved / seconds / card.bytes_per_s)


def sample(card, vocabulary):
    kernels, filters = card.kernels(), {"plain": {}, "top-k and top-p": {"top_k": 20, "top_p": 0.95}}
    filters["penalty and logprobs"] = {"repetition_penalty": 1.1, "logprobs": True, "top_logprobs": 5}
    for rows, (case, options) in itertools.product([1, 256] if ON_GPU else [1], filters.items()):
        buffers = buffers_for(kernels, rows, rows, positions=2, vocabulary=vocabulary)
        admissions = [NewRequest(row, [0], 0, Options(seed=row, **options)) for row in range(rows)]
        buffers.load(Step(0, admissions, [], list(range(rows)), []))
        logits = rows_of(kernels, 3 * card.random(rows, vocabulary).float().normal_(), dtype=torch.float32)
        outputs = card.device.zeros((rows, fields.OUTPUTS), torch.float32)
        seconds = card.seconds(functools.partial(kernels.sample, logits, buffers.batch(rows, False), outputs))
        yield Figure(f"{rows} rows, {case}", seconds * 1e6, "µs", logits.data.nbytes / seconds / card.bytes_per_s)
