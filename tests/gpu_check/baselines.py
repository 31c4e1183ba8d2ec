"""The seconds that torch's and FlashInfer's own kernels take for a trial's work, on random inputs of the same sizes.

Where the work differs, the difference is in their favour.
"""

import itertools
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from chairlift.kernels.paging import BLOCK_SIZE
from tests.gpu_check.card import DTYPE, copies_of

INT4_INNER_TILES = 8  # Of 16 inputs each. It gives the widest loads.


def dense_product(rows, outputs, inputs, card):
    x = card.random(rows, inputs)
    return card.seconds([partial(torch.mm, x, weight.T) for weight in copies_of(card.random(outputs, inputs))])


def int4_product(rows, outputs, inputs, group, card):
    """tinygemm. Only CUDA has it, for bfloat16 activations and groups of 32 to 256."""
    x = card.random(rows, inputs)
    code_pairs = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device=x.device)
    weights = copies_of(torch._convert_weight_to_int4pack(code_pairs, INT4_INNER_TILES))
    scales_and_zeros = card.random(len(weights), inputs // group, outputs, 2)
    pairs = zip(weights, scales_and_zeros, strict=True)
    return card.seconds([partial(torch._weight_int4pack_mm, x, weight, group, scales) for weight, scales in pairs])


def float8_product(rows, outputs, inputs, card):
    """Its activations are already in FP8, and each operand has a single scale."""
    x, weight = (card.random(count, inputs).to(torch.float8_e4m3fn) for count in (rows, outputs))
    scale = torch.ones((), device=x.device)
    multiply = partial(torch._scaled_mm, scale_a=scale, scale_b=scale, out_dtype=DTYPE)
    return card.seconds([partial(multiply, x, copy.T) for copy in copies_of(weight)])


def grouped_products(routes, chosen, hidden, inner, card):
    """Only the experts' two products, in 16 bits, on rows that are already sorted. `routes` holds router scores."""
    rows, experts = routes[0].shape
    gate_up = card.random(experts, 2 * inner, hidden).mT
    down = card.random(experts, hidden, inner).mT
    x = card.random(rows * chosen, hidden)
    activated = card.random(rows * chosen, inner)

    def multiply(ends):
        torch._grouped_mm(x, gate_up, offs=ends)
        torch._grouped_mm(activated, down, offs=ends)

    def ends_of_groups(scores):
        is_chosen = torch.zeros_like(scores).scatter(1, scores.topk(chosen).indices, 1)
        return is_chosen.sum(0).cumsum(0).int()

    return card.seconds([partial(multiply, ends_of_groups(scores)) for scores in routes])


def torch_attention(heads, step, card):
    """The faster of two backends, on unpaged data. After a context it leaves out the mask, which hides few scores."""
    queries = card.random(step.sequences, heads.queries, step.tokens, heads.size)
    caches = copies_of(card.random(2, step.sequences, heads.kv, step.context + step.tokens, heads.size))
    attend = partial(scaled_dot_product_attention, queries, is_causal=step.context == 0, enable_gqa=True)
    calls = [partial(attend, keys, values) for keys, values in caches]
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        with sdpa_kernel(backend):
            try:
                calls[0]()
            except RuntimeError:
                continue
            times.append(card.seconds(calls))
    if not times:
        raise RuntimeError("neither FlashAttention nor cuDNN takes this shape")
    return min(times)


def flashinfer_prefill(heads, step, card):
    import flashinfer

    queries = card.random(step.tokens, heads.queries, heads.size)
    keys, values = card.random(2, step.tokens, heads.kv, heads.size)
    return card.seconds([partial(flashinfer.single_prefill_with_kv_cache, queries, keys, values, causal=True)])


def flashinfer_decode(heads, step, card):
    import flashinfer

    lengths = [context + 1 for context in step.contexts()]
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    integers = partial(torch.tensor, dtype=torch.int32, device="cuda")
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "HND", use_tensor_cores=True)
    wrapper.plan(
        integers([0, *itertools.accumulate(counts)]),
        torch.randperm(sum(counts), dtype=torch.int32, device="cuda"),
        integers([(length - 1) % BLOCK_SIZE + 1 for length in lengths]),
        heads.queries,
        heads.kv,
        heads.size,
        BLOCK_SIZE,
        q_data_type=DTYPE,
        kv_data_type=DTYPE,
    )
    queries = card.random(step.sequences, heads.queries, heads.size)
    caches = copies_of(card.random(sum(counts), 2, heads.kv, BLOCK_SIZE, heads.size))
    return card.seconds([partial(wrapper.run, queries, cache) for cache in caches])
