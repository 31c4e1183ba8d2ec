"""Trials of an encoder's kernels, on several texts of one length."""

from functools import partial

import torch
from torch.nn import functional

from chairlift.kernels.interface import Heads, LayerNorm
from tests.gpu_check.card import random_tensor, sized
from tests.gpu_check.layers import random_rows
from tests.gpu_check.trials import Trial
from tests.support.steps import rows_of

HEADS = sized(Heads(16, 16, 64), toy=Heads(2, 2, 16))
WIDTH = HEADS.queries * HEADS.size


def encoder_trials(sizes):
    builders = {"attention": attention, "add and LayerNorm": add_layer_norm, "mean": mean, "GELU": gelu}
    return {
        f"{name} {texts}x{length}": partial(builder, texts, length)
        for texts, length in sizes
        for name, builder in builders.items()
    }


def runs_of(kernels, texts, length):
    return rows_of(kernels, torch.tensor([(text * length, length) for text in range(texts)]), dtype=torch.int32)


def attention(texts, length, kernels):
    tokens = texts * length
    qkv, out = (random_rows(kernels, tokens, width) for width in (3 * WIDTH, WIDTH))

    def expected():
        by_head = qkv.data.float().view(texts, length, 3, HEADS.queries, HEADS.size).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).reshape(tokens, WIDTH)

    attend = partial(kernels.attend_bidirectional, qkv, HEADS, runs_of(kernels, texts, length), out)
    return Trial(attend, out.data, expected, 4 * out.data.nbytes, flops=4 * tokens * length * WIDTH)


def add_layer_norm(texts, length, kernels):
    x, update = (random_rows(kernels, texts * length, WIDTH) for _ in range(2))
    norm = LayerNorm(*random_tensor(kernels.device, 2, WIDTH).float(), 1e-5)

    def expected():
        return functional.layer_norm(x.data.float() + update.data, [WIDTH], norm.weight, norm.bias, norm.epsilon)

    return Trial(partial(kernels.add_layer_norm, x, update, norm), x.data, expected, 3 * x.data.nbytes)


def mean(texts, length, kernels):
    x, out = (random_rows(kernels, rows, WIDTH) for rows in (texts * length, texts))
    average = partial(kernels.average, x, runs_of(kernels, texts, length).data, out)
    return Trial(average, out.data, lambda: x.data.float().view(texts, length, WIDTH).mean(1), x.data.nbytes)


def gelu(texts, length, kernels):
    x = random_rows(kernels, texts * length, WIDTH)
    return Trial(partial(kernels.gelu, x), x.data, lambda: functional.gelu(x.data.float()), 2 * x.data.nbytes)
