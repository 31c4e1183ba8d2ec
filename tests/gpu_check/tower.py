"""Trials of the kernels, and of the variants of kernels, that only a vision tower launches."""

from dataclasses import replace
from functools import partial

import torch
from torch.nn import functional

from chairlift.kernels.interface import Heads, LayerNorm
from tests.gpu_check.card import random_tensor, sized
from tests.gpu_check.layers import random_rows
from tests.gpu_check.trials import Trial
from tests.support import oracle
from tests.support.steps import AttentionLayer

HEADS = sized(Heads(16, 16, 72, sees_whole_images=True), toy=Heads(2, 2, 24, sees_whole_images=True))  # Qwen3.5's.
WIDTH = HEADS.queries * HEADS.size


def tower_trials(patches):
    builders = {
        "attention within an image": attention,
        "LayerNorm that keeps its sum": add_layer_norm,
        "approximate GELU": gelu,
        "clamp": clamp,
        "scatter": scatter,
    }
    return {f"{name}, {patches} patches": partial(builder, patches) for name, builder in builders.items()}


def attention(patches, kernels):
    layer = AttentionLayer(kernels, HEADS, [patches], bucket=patches)
    (tile,) = layer.random_inputs(kernels.device.where)
    layer.load_equal_runs(patches, tile)
    batch = replace(layer.batch, image_ends=torch.full_like(layer.batch.positions, patches - 1))
    plan = kernels.plan_attention(HEADS, batch)
    kernels.rotate_and_store(layer.inputs, HEADS, layer.rotation, batch, layer.cache)
    return Trial(
        call=partial(kernels.attend, layer.inputs, HEADS, batch, plan, layer.cache, layer.out),
        output=layer.out.data,
        expected=lambda: oracle.attention(tile, HEADS, layer.rotation, images=[slice(0, patches)]),
        moved_bytes=4 * layer.out.data.nbytes,
        flops=4 * patches**2 * WIDTH,
    )


def add_layer_norm(patches, kernels):
    residual = random_rows(kernels, patches, WIDTH, torch.float32)
    update = random_rows(kernels, patches, WIDTH)
    norm = LayerNorm(*random_tensor(kernels.device, 2, WIDTH).float(), 1e-6)
    return Trial(
        call=partial(kernels.add_layer_norm, residual, update, norm, keeps_sum=True),
        output=update.data,
        state=[residual.data],
        expected=lambda: functional.layer_norm(residual.data + update.data, [WIDTH], norm.weight, norm.bias, 1e-6),
        moved_bytes=2 * (residual.data.nbytes + update.data.nbytes),
    )


def gelu(patches, kernels):
    x = random_rows(kernels, patches, WIDTH)
    call = partial(kernels.gelu, x, approximate=True)
    return Trial(call, x.data, lambda: functional.gelu(x.data.float(), approximate="tanh"), 2 * x.data.nbytes)


def clamp(patches, kernels):
    x, out = (random_rows(kernels, patches, WIDTH) for _ in range(2))
    return Trial(partial(kernels.clamp, x, -0.5, 1.0, out), out.data, lambda: x.data.clamp(-0.5, 1), 2 * x.data.nbytes)


def scatter(patches, kernels):
    x, out = (random_rows(kernels, patches, WIDTH) for _ in range(2))
    backwards = torch.arange(patches - 1, -1, -1, dtype=torch.int32, device=kernels.device.where)
    return Trial(partial(kernels.scatter, x, backwards, out.data), out.data, lambda: x.data.flip(0), 2 * x.data.nbytes)
