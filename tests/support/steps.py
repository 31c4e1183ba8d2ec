"""Drives kernels through their interface, with batches that the executor's own buffers lay out."""

import torch

from chairlift.engine.messages import CacheGroup, Capacity, NewRequest, Step
from chairlift.engine.model.rope import rope_table
from chairlift.engine.model.specs.attention import Rope
from chairlift.engine.protocol import Options
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.kernels.interface import SILU, DeltaRule, Experts, Norm, Rotation, Rows
from chairlift.kernels.paging import BLOCK_SIZE
from chairlift.kernels.weight import Weight
from tests.support.weights import random_weight

UNUSED_BLOCKS = 2


def buffers_for(kernels, rows, tokens, positions, vocabulary=32, span_tokens=1, groups=()):
    capacity = Capacity(
        device="",
        blocks=0,
        block_size=BLOCK_SIZE,
        max_model_len=positions,
        max_num_seqs=rows,
        max_num_batched_tokens=tokens,
        groups=groups,
    )
    return InputBatch(kernels.device, capacity, vocabulary, span_tokens)


def step_of(new_requests=(), blocks=(), decodes=(), chunks=()):
    return Step(0, new_requests=[*new_requests], blocks=[*blocks], decodes=[*decodes], chunks=[*chunks])


def count(kernels, value):
    return torch.tensor([value], dtype=torch.int32, device=kernels.device.where)


def rows_of(kernels, values, live=None, dtype=None):
    data = kernels.matrix(*values.shape, dtype or kernels.dtype)
    return Rows(data.copy_(values), count(kernels, len(values) if live is None else live))


def run(kernels, operation, *arguments):
    kernels.record(lambda: operation(*arguments))()


def random_norm(kernels, width):
    return Norm((1 + 0.3 * torch.randn(width)).to(kernels.device.where), 1e-5)


class CachedLayer:
    """A layer with a cache, over sequences whose blocks are scattered in a pool that is otherwise NaN.

    A subclass gives `operations`, which read `inputs` and write `out`.
    """

    def __init__(self, kernels, cache_block, lengths, bucket, widths, first_block=0, has_prompts=True, **layout):
        self.kernels = kernels
        self._lengths = lengths
        needs = [-(-length // BLOCK_SIZE) for length in lengths]
        pool = sum(needs) + UNUSED_BLOCKS
        self.cache = kernels.caches(first_block + pool, [cache_block])[0]
        self.cache[first_block:].view(torch.uint8).fill_(0xFF)  # NaN in every format.
        self.buffers = buffers_for(kernels, len(lengths), bucket, max(lengths) + 1, **layout)
        self.batch = self.buffers.batch(bucket, has_prompts)
        self.inputs, self.out = (
            Rows(kernels.matrix(bucket, width, kernels.dtype), self.batch.token_count) for width in widths
        )
        self.replay = kernels.record(self.operations)

        shuffled = (first_block + torch.randperm(pool))[:-UNUSED_BLOCKS].split(needs)
        blocks = [
            (row, 0, index, block) for row, own in enumerate(shuffled) for index, block in enumerate(own.tolist())
        ]
        requests = [NewRequest(row, [0] * length, 0, Options()) for row, length in enumerate(lengths)]
        self.buffers.load(step_of(requests, blocks))

    def load(self, decodes, chunks, inputs):
        self.inputs.data.fill_(torch.nan)
        self.inputs.data[: len(inputs)] = inputs
        self.out.data.fill_(torch.nan)
        self.buffers.load(step_of(decodes=decodes, chunks=chunks))

    def load_equal_runs(self, tokens, inputs):
        """A step in which every sequence computes this many tokens."""
        rows = range(len(self._lengths))
        if tokens == 1:
            self.load(decodes=rows, chunks=[], inputs=inputs)
        else:
            self.load(decodes=[], chunks=[(row, tokens) for row in rows], inputs=inputs)

    def step(self, decodes, chunks, inputs):
        self.load(decodes, chunks, inputs)
        self.replay()
        return self.out.data[: len(inputs)].to("cpu", copy=True)

    def play(self, sequences, steps, computed=None):
        """Each sequence's outputs. A step is the rows that decode, and the chunks as (row, tokens)."""
        computed = list(computed or [0] * len(sequences))
        outputs = [[] for _ in sequences]
        for decodes, chunks in steps:
            entries = [(row, 1) for row in decodes] + chunks
            inputs = torch.cat([sequences[row][computed[row] :][:tokens] for row, tokens in entries])
            parts = self.step(decodes, chunks, inputs).split([tokens for _, tokens in entries])
            for (row, tokens), part in zip(entries, parts, strict=True):
                outputs[row].append(part)
                computed[row] += tokens
        return [torch.cat(parts) for parts in outputs]

    def random_inputs(self, device="cpu"):
        width = self.inputs.data.shape[1]
        return [torch.randn(length, width, device=device).to(self.kernels.dtype) for length in self._lengths]


class AttentionLayer(CachedLayer):
    def __init__(self, kernels, heads, lengths, bucket, head_norms=False, span_tokens=None, **options):
        self.heads = heads
        table = rope_table(Rope("default", 1e4), heads.size, max(lengths) + 1).to(kernels.device.where)
        norms = [random_norm(kernels, heads.size) for _ in ("query", "key") if head_norms]
        self.rotation = Rotation(table, *norms)
        widths = (heads.queries + 2 * heads.kv) * heads.size, heads.queries * heads.size
        block = kernels.kv_block(heads)
        span_tokens = span_tokens or kernels.span_tokens(heads)
        super().__init__(kernels, block, lengths, bucket, widths, span_tokens=span_tokens, **options)

    def fill_cache(self, sequences, computed):
        """Store the keys and values of each sequence's first tokens, without attending."""
        for row, (sequence, tokens) in enumerate(zip(sequences, computed, strict=True)):
            for start in range(0, tokens, len(self.inputs.data)):
                piece = sequence[start:tokens][: len(self.inputs.data)]
                self.load([], [(row, len(piece))], piece)
                self.kernels.rotate_and_store(self.inputs, self.heads, self.rotation, self.batch, self.cache)

    def operations(self):
        plan = self.kernels.plan_attention(self.heads, self.batch)
        self.kernels.rotate_and_attend(self.inputs, self.heads, self.rotation, self.batch, plan, self.cache, self.out)


class DeltaRuleLayer(CachedLayer):
    """A token's inputs are its queries, keys and values, and then its rates."""

    def __init__(self, kernels, key_heads, value_heads, key_size, value_size, lengths, bucket, **options):
        self._channels = 2 * key_heads * key_size + value_heads * value_size
        where = kernels.device.where
        self.rule = DeltaRule(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            taps=kernels.matrix(4, self._channels, torch.float32).copy_(torch.randn(4, self._channels) / 2),
            decay=-torch.logspace(-3, 0, value_heads).to(where),  # From a memory of a thousand tokens to one of two.
            rate_bias=torch.randn(value_heads).to(where),
        )
        self._rates = kernels.matrix(bucket, 2 * value_heads, kernels.dtype)
        widths = self._channels + 2 * value_heads, value_heads * value_size
        block = kernels.delta_rule_block(self.rule)
        super().__init__(kernels, block, lengths, bucket, widths, groups=[CacheGroup("state")], **options)

    def split(self, inputs):
        return inputs[:, : self._channels], inputs[:, self._channels :]

    def load(self, decodes, chunks, inputs):
        super().load(decodes, chunks, inputs)
        self._rates.copy_(self.split(self.inputs.data)[1])

    def operations(self):
        rates = Rows(self._rates, self.batch.token_count)
        self.kernels.gated_delta_rule(self.inputs, rates, self.rule, self.batch, self.cache, self.out)


class RandomExperts:
    """`weights` holds what the packed experts stand for: gates, ups and downs, each [experts, outputs, inputs]."""

    def __init__(self, kernels, routed, chosen, hidden, inner, shared=0, normalised=True, stored=None):
        self.routing = {"top_k": chosen, "shared": shared, "normalised": normalised}
        experts = routed + shared

        def random_stack(outputs, inputs):
            with torch.device(kernels.device.where):
                if stored:
                    return random_weight(stored, experts * outputs, inputs)
                return Weight.dense((torch.randn(experts * outputs, inputs) / inputs**0.5).to(kernels.dtype))

        gate = random_stack(inner, hidden)
        up = random_stack(inner, hidden)
        down = random_stack(hidden, inner)
        self.weights = [each.dequantize().unflatten(0, (experts, -1)) for each in (gate, up, down)]
        self.packed = Experts(
            gate_up=kernels.pack([gate, up], [], SILU), down=kernels.pack([down], []), count=routed, **self.routing
        )
