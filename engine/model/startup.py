"""From settings to a runner: choose the kernels, load the weights, and size the KV cache from what memory is left."""

import os

import torch
from msgspec import structs
from torch import Tensor

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity
from chairlift.engine.model.checkpoint import Checkpoint
from chairlift.engine.model.constraints import Grammars
from chairlift.engine.model.decoder import Decoder
from chairlift.engine.model.loading import load_decoder
from chairlift.engine.model.quantize import to_int8
from chairlift.engine.model.runner import Runner
from chairlift.engine.model.weights import Weights
from chairlift.engine.settings import Settings
from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.interface import BLOCK_SIZE, Kernels, Matrix


def start_runner(checkpoint: Checkpoint, settings: Settings) -> tuple[Runner, Capacity]:
    device = settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device != "cpu":  # These kernels compute in one format, so every weight is converted to it.
        dtype = dtype or getattr(torch, checkpoint.config.dtype or "float32")
    kernels, weights = make_kernels(device, dtype, settings), Weights(checkpoint)
    check_memory("The weights need", weights.size(torch.int8 if settings.quantize else dtype), kernels)
    rows, tokens = settings.batch_limits(on_cpu=device != "cuda")
    positions = checkpoint.max_model_len
    capacity = Capacity(device, 0, BLOCK_SIZE, positions, rows, tokens, settings.speculate)

    def convert(matrix: Tensor) -> Matrix:
        return to_int8(matrix.to(kernels.device.where)) if settings.quantize else matrix.to(dtype or matrix.dtype)

    try:
        decoder = load_decoder(checkpoint.config, positions, weights, kernels, convert)
        del weights  # Unmaps the files.
        runner = Runner(decoder, capacity, Grammars(checkpoint))
        blocks = count_blocks(decoder, runner, settings.kv_cache_tokens, rows * -(-positions // BLOCK_SIZE))
        runner.record([kernels.cache(blocks, heads) for heads in decoder.heads])
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        advice = "Lower --max-num-seqs, --max-num-batched-tokens or --max-model-len."
        raise StartError(f"Too little memory for this model's buffers. {advice} ({error})") from None
    return runner, structs.replace(capacity, blocks=blocks)


def make_kernels(device: str, dtype: torch.dtype | None, settings: Settings) -> Kernels:
    """Each kernel set is imported only if it is used, since its compiler takes time to load."""
    if device == "cpu":
        from chairlift.kernels.cpu.kernel_set import CpuKernels

        return CpuKernels(settings.threads)
    if device == "interpreter":
        if dtype == torch.bfloat16:
            raise StartError("Triton's interpreter cannot compute in bfloat16. Choose another --dtype.")
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        raise StartError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch finds no GPU.")
    elif torch.cuda.get_device_capability() < (8, 0):
        raise StartError(f"The {torch.cuda.get_device_name()} is older than Ampere. Use --device cpu.")
    from chairlift.kernels.gpu.kernel_set import GpuKernels

    return GpuKernels(Cuda(settings.gpu_memory_utilization) if device == "cuda" else Host(), dtype or torch.float32)


def count_blocks(decoder: Decoder, runner: Runner, wanted_tokens: int | None, most_useful: int) -> int:
    kernels = decoder.kernels
    one_block = [kernels.cache(1, heads) for heads in decoder.heads]
    block_bytes = sum(cache.nbytes for cache in one_block)
    runner.rehearse(one_block)
    if wanted_tokens:
        blocks = -(-wanted_tokens // BLOCK_SIZE)
        check_memory(f"--kv-cache-tokens {wanted_tokens} needs", blocks * block_bytes, kernels)
        return blocks
    if (blocks := kernels.device.spare_bytes() // block_bytes) < 1:
        raise StartError("Too little memory: the model fits, but leaves none for the KV cache.")
    return min(blocks, most_useful)


def check_memory(subject: str, size: int, kernels: Kernels) -> None:
    if size > (free := kernels.device.free_bytes()):
        raise StartError(f"Too little memory. {subject} {size / 1e9:,.2f} GB, and {free / 1e9:,.2f} GB is free.")
