"""Trials of the row-wise kernels, the sampler, LoRA and the gated delta rule."""

from functools import partial

import torch

from chairlift.engine.messages import NewRequest
from chairlift.engine.protocol import Options
from chairlift.kernels import fields
from chairlift.kernels.gpu import rowwise
from chairlift.kernels.interface import SILU
from tests.gpu_check.attention import heads_of
from tests.gpu_check.card import DTYPE, random_tensor, sized
from tests.gpu_check.trials import Trial
from tests.support import oracle
from tests.support.lora_layer import LoraLayer
from tests.support.steps import AttentionLayer, DeltaRuleLayer, buffers_for, random_norm, rows_of, step_of

SAMPLING = {
    "plain": {},
    "top-k and top-p": {"top_k": 20, "top_p": 0.95},
    "top-p": {"top_p": 0.9},
    "penalty and logprobs": {"repetition_penalty": 1.1, "logprobs": True, "top_logprobs": 5},
}
CHECKED_SAMPLES = 16  # The oracle sorts the vocabulary for each.
MAX_ADAPTERS = 8


def random_rows(kernels, rows, width, dtype=DTYPE):
    return rows_of(kernels, random_tensor(kernels.device, rows, width), dtype=dtype)


def rowwise_trials(shape, tokens):
    return {
        "add and norm": partial(add_norm, tokens, shape["hidden_size"]),
        "cap": partial(cap, tokens, shape["hidden_size"]),
        "gate": partial(gate, tokens, shape["intermediate_size"]),
        "rotate and store": partial(rotate_and_store, tokens, heads_of(shape)),
    }


def add_norm(tokens, width, kernels):
    update = random_rows(kernels, tokens, width)
    residual, total = (random_rows(kernels, tokens, width, torch.float32) for _ in range(2))
    norm = random_norm(kernels, width)
    return Trial(
        call=partial(kernels.add_norm, residual, update, total, norm),
        output=update.data,
        state=[total.data],
        expected=lambda: oracle.norm(residual.data + update.data, norm.weight, norm.epsilon),
        moved_bytes=2 * (update.data.nbytes + total.data.nbytes),
    )


def cap(tokens, width, kernels):
    x = random_rows(kernels, tokens, width, torch.float32)
    return Trial(partial(kernels.cap, x, 3.0), x.data, lambda: 3 * torch.tanh(x.data / 3), 2 * x.data.nbytes)


def gate(tokens, width, kernels):
    gates, ups = random_tensor(kernels.device, tokens, 2 * width).chunk(2, 1)
    out = random_rows(kernels, tokens, width)
    return Trial(
        call=partial(rowwise.modulate, ups, gates, SILU, out),
        output=out.data,
        expected=lambda: torch.nn.functional.silu(gates.float()) * ups,
        moved_bytes=3 * ups.nbytes,
    )


def rotate_and_store(tokens, heads, kernels):
    layer = AttentionLayer(kernels, heads, [tokens], bucket=tokens, head_norms=True)
    (qkv,) = layer.random_inputs(kernels.device.where)
    layer.load_equal_runs(tokens, qkv)
    width = heads.queries * heads.size
    queries = qkv[:, :width].unflatten(1, (heads.queries, -1))
    return Trial(
        call=partial(kernels.rotate_and_store, layer.inputs, heads, layer.rotation, layer.batch, layer.cache),
        output=layer.inputs.data[:, :width],
        state=[layer.inputs.data, layer.cache],
        expected=lambda: oracle.rotate(queries, layer.rotation.table, layer.rotation.query_norm).flatten(1),
        moved_bytes=2 * qkv.nbytes,
    )


def sampling_trials(vocabulary, row_counts):
    return {
        f"{rows} rows, {name}": partial(sample, rows, vocabulary, settings)
        for rows in row_counts
        for name, settings in SAMPLING.items()
    }


def sample(rows, vocabulary, settings, kernels):
    buffers = buffers_for(kernels, rows, rows, positions=2, vocabulary=vocabulary)
    options = [Options(seed=row, temperature=1, **settings) for row in range(rows)]
    buffers.load(step_of([NewRequest(row, [0], 0, each) for row, each in enumerate(options)], decodes=range(rows)))
    logits = rows_of(kernels, 3 * torch.randn(rows, vocabulary, device=kernels.device.where), dtype=torch.float32)
    out = kernels.device.zeros((rows, fields.OUTPUTS), torch.float32)

    def distributions():
        for row, each in zip(logits.data[:CHECKED_SAMPLES].cpu(), options, strict=False):
            adjusted = oracle.adjust(row, tokens=[0], prompt_length=1, repetition_penalty=each.repetition_penalty)
            yield oracle.sampling_distribution(adjusted, 1, each.top_k, each.top_p, each.min_p)

    def assert_drawn(output, expected):
        for distribution, token, each in zip(expected, output[:, fields.TOKEN].int().tolist(), options, strict=False):
            oracle.assert_drawn_from(distribution, token, oracle.noise_seed(each.seed, position=0), tolerance=1e-4)

    return Trial(
        call=partial(kernels.sample, logits, buffers.batch(rows, has_prompts=False), out),
        output=out,
        expected=lambda: list(distributions()),
        compare=assert_drawn,
        moved_bytes=logits.data.nbytes,
    )


def lora_trials(row_counts):
    ranks = sized([16, 64], toy=[16])
    return {f"{rows} rows, rank {rank}": partial(lora, rows, rank) for rows in row_counts for rank in ranks}


def lora(rows, rank, kernels):
    """Adapters of the queries, keys and values."""
    inputs, widths = sized((4096, [4096, 1024, 1024]), toy=(32, [32, 16, 16]))
    slots = min(rows, MAX_ADAPTERS)
    layer = LoraLayer(kernels, [row % slots for row in range(rows)], inputs, widths, [rank] * slots)
    x = random_rows(kernels, rows, inputs)
    out = rows_of(kernels, x.data.new_zeros(rows, sum(widths)))
    weights = rank * (len(widths) * inputs + sum(widths))
    return Trial(
        call=partial(kernels.add_lora, x, layer.lora, layer.tiles, out),
        output=out.data,
        expected=partial(layer.expected, x.data),
        moved_bytes=(slots * weights + rows * (inputs + 2 * sum(widths))) * DTYPE.itemsize,
        flops=2 * rows * weights,
    )


def delta_rule_trials(sizes):
    return {f"{runs}x{tokens}": partial(delta_rule, runs, tokens) for runs, tokens in sizes}


def delta_rule(runs, tokens, kernels):
    """Each run continues a state that two steps of one token have left."""
    key_heads, value_heads, size = sized((16, 32, 128), toy=(1, 2, 16))
    layer = DeltaRuleLayer(
        kernels,
        key_heads,
        value_heads,
        key_size=size,
        value_size=size,
        lengths=[2 + tokens] * runs,
        bucket=runs * tokens,
        has_prompts=tokens > 1,
    )
    sequences = torch.stack(layer.random_inputs(kernels.device.where))
    for position in range(2):
        layer.load_equal_runs(1, sequences[:, position])
        layer.operations()
    layer.load_equal_runs(tokens, sequences[:, 2:].flatten(0, 1))
    return Trial(
        call=layer.operations,
        output=layer.out.data,
        state=[layer.inputs.data, layer.cache],
        expected=lambda: torch.cat([oracle.gated_delta_rule(*layer.split(run), layer.rule)[2:] for run in sequences]),
        moved_bytes=2 * runs * layer.cache[0].nbytes + layer.inputs.data.nbytes + layer.out.data.nbytes,
    )
