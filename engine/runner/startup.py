"""From settings to a runner: choose the kernels, load the weights, and size the KV cache from what memory is left."""

import os
from collections.abc import Callable

import torch

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity
from chairlift.engine.model.model import Model
from chairlift.engine.runner.cache_sizing import size_caches
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.sharded_runner import ShardedRunner
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.loader import check_memory, load_model
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels.devices import Cuda, Host
from chairlift.kernels.interface import BLOCK_SIZE, Kernels


def choose_device(settings: Settings) -> str:
    return settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def ignore(stage: str) -> None:
    pass


def start_runner(
    checkpoint: Checkpoint, settings: Settings, ranks: Ranks | None = None, report: Callable[[str], None] = ignore
) -> tuple[ModelRunner, Capacity]:
    """`report` is told each stage of the work, in words for people."""
    device, dtype = choose_device(settings), None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if device != "cpu":  # These kernels compute in one format, so every weight is converted to it.
        dtype = dtype or getattr(torch, checkpoint.config.dtype or "float32")
    elif dtype == torch.float32:  # These widen each weight exactly as they read it, so it can stay as it is stored.
        dtype = None
    kernels = make_kernels(device, dtype, settings)
    rows, tokens = settings.batch_limits(on_cpu=device != "cuda")
    # On a GPU, timing decides whether to draft, so ranks would differ.
    can_draft = settings.speculate and not (ranks and device == "cuda")
    capacity = Capacity(device, 0, BLOCK_SIZE, checkpoint.max_model_len, rows, tokens, can_draft)
    try:
        model = load_model(checkpoint, kernels, dtype=dtype, quantize=settings.quantize, ranks=ranks, report=report)
        report("Preparing kernels, which a first start must compile")
        capacity.kernels = kernels.describe()
        capacity.groups = model.groups[1:]
        arguments = model, capacity, checkpoint.config.vocab_size, Grammars(checkpoint)
        runner = ShardedRunner(ranks, *arguments) if ranks else ModelRunner(*arguments)
        capacity = fit_caches(model, runner, capacity, settings.kv_cache_tokens, ranks)
        runner.record(model.allocate_caches(capacity.blocks_by_group))
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        advice = "Lower --max-num-seqs, --max-num-batched-tokens or --max-model-len."
        raise StartError(f"Too little memory for this model's buffers. {advice} ({error})") from None
    return runner, capacity


def make_kernels(device: str, dtype: torch.dtype | None, settings: Settings) -> Kernels:
    """Each kernel set is imported only if it is used, since its compiler takes time to load."""
    if device == "cpu":
        if settings.kv_cache_dtype == "fp8":
            raise StartError("--kv-cache-dtype fp8 is for GPUs. On a CPU the cache is float16.")
        from chairlift.kernels.cpu.kernel_set import CpuKernels
        from chairlift.kernels.cpu.program import usable_cores

        threads = settings.threads or max(1, usable_cores() // settings.tensor_parallel_size)
        return CpuKernels(threads, exact=settings.dtype == "float32")
    if device == "interpreter":
        if dtype == torch.bfloat16:
            raise StartError("Triton's interpreter cannot compute in bfloat16. Choose another --dtype.")
        os.environ["TRITON_INTERPRET"] = "1"
    elif not torch.cuda.is_available():
        raise StartError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch finds no GPU.")
    elif torch.cuda.get_device_capability() < (8, 0):
        raise StartError(f"The {torch.cuda.get_device_name()} is older than Ampere. Use --device cpu.")
    from chairlift.kernels.gpu.kernel_set import GpuKernels

    where = Cuda(settings.gpu_memory_utilization) if device == "cuda" else Host()
    return GpuKernels(where, dtype or torch.float32, float8_cache=settings.kv_cache_dtype == "fp8")


def fit_caches(
    model: Model, runner: ModelRunner, capacity: Capacity, wanted_tokens: int | None, ranks: Ranks | None
) -> Capacity:
    """Memory is measured after the largest step has been recorded, so that no step can run out of it."""
    one_block = model.allocate_caches([1] * len(model.groups))
    block_bytes = model.bytes_by_group(one_block)
    runner.rehearse(one_block)
    spare_bytes = model.kernels.device.spare_bytes()
    if ranks:
        spare_bytes = ranks.minimum(spare_bytes if capacity.device == "cuda" else spare_bytes // ranks.size)
    capacity = size_caches(capacity, model.groups, block_bytes, spare_bytes, wanted_tokens)
    if wanted_tokens:
        size = sum(map(int.__mul__, capacity.blocks_by_group, block_bytes))
        check_memory(f"--kv-cache-tokens {wanted_tokens} needs", size, model.kernels)
    return capacity
