"""Drives kernels through their interface, with batches that the executor's own buffers lay out."""

import torch

from chairlift.engine.messages import Capacity, NewRequest, Step
from chairlift.engine.model.config import Rope
from chairlift.engine.model.rope import rope_table
from chairlift.engine.protocol import Options
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.kernels.interface import BLOCK_SIZE, Norm, Rotation, Rows


def buffers_for(kernels, rows, tokens, positions, vocabulary=32, span_tokens=1, groups=()):
    return InputBatch(
        kernels.device, Capacity("", 0, BLOCK_SIZE, positions, rows, tokens, groups=groups), vocabulary, span_tokens
    )


def count(kernels, value):
    return torch.tensor([value], dtype=torch.int32, device=kernels.device.where)


def rows_of(kernels, values, live=None, dtype=None):
    data = kernels.matrix(*values.shape, dtype or kernels.dtype)
    return Rows(data.copy_(values), count(kernels, len(values) if live is None else live))


def run(kernels, operation, *arguments):
    kernels.record(lambda: operation(*arguments))()


def random_norm(kernels, width):
    return Norm((1 + 0.3 * torch.randn(width)).to(kernels.device.where), 1e-5)


class AttentionLayer:
    """One layer's attention, over sequences whose blocks are scattered in a pool that is otherwise NaN."""

    def __init__(self, kernels, heads, lengths, bucket, head_norms=False, first_block=0):
        self.kernels, self.heads = kernels, heads
        needs = [-(-length // BLOCK_SIZE) for length in lengths]
        order = (first_block + torch.randperm(sum(needs) + 2)).split([*needs, 2])
        self.cache = kernels.caches(first_block + sum(needs) + 2, [heads])[0]
        self.cache[first_block:] = torch.nan if self.cache.is_floating_point() else 0x7F
        table = rope_table(Rope("default", 1e4), heads.size, max(lengths) + 1).to(kernels.device.where)
        self.rotation = Rotation(table, *(random_norm(kernels, heads.size) for _ in range(2 * head_norms)))
        self.buffers = buffers_for(
            kernels, len(lengths), bucket, max(lengths) + 1, span_tokens=kernels.span_tokens(heads)
        )
        self.batch = self.buffers.batch(bucket, has_prompts=True)
        widths = (heads.queries + 2 * heads.kv) * heads.size, heads.queries * heads.size
        self.qkv, self.out = (Rows(kernels.matrix(bucket, w, kernels.dtype), self.batch.token_count) for w in widths)
        self._replay = kernels.record(self._operations)
        blocks = [
            (row, 0, index, block) for row, part in enumerate(order[:-1]) for index, block in enumerate(part.tolist())
        ]
        admissions = [NewRequest(row, [0] * length, 0, Options()) for row, length in enumerate(lengths)]
        self.buffers.load(Step(0, admissions, blocks, [], []))

    def step(self, decodes, chunks, qkv):
        self.qkv.data.fill_(torch.nan)
        self.qkv.data[: len(qkv)] = qkv
        self.buffers.load(Step(0, [], [], decodes, chunks))
        self._replay()
        return self.out.data[: len(qkv)].to("cpu", copy=True)

    def _operations(self):
        self.kernels.rotate_and_store(self.qkv, self.heads, self.rotation, self.batch, self.cache)
        plan = self.kernels.plan_attention(self.heads, self.batch)
        self.kernels.attend(self.qkv, self.heads, self.batch, plan, self.cache, self.out)
