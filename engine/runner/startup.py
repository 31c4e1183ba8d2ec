"""From settings to a runner: choose the kernels, load the weights, and size the KV cache from what memory is left."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity
from chairlift.engine.model.model import Model
from chairlift.engine.runner.cache_sizing import size_caches, total_bytes
from chairlift.engine.runner.drafters.draft_model import allocate_draft_caches
from chairlift.engine.runner.drafters.loading import load_draft_model, read_draft_checkpoint
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.pooling.decoder import PoolingDecoder
from chairlift.engine.runner.row_adapters import make_lora_slots
from chairlift.engine.runner.sharded_runner import ShardedRunner
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.loader import load_model
from chairlift.engine.weights.memory_check import check_memory
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels.devices import Cuda, Host, usable_cores
from chairlift.kernels.gpu.toolchain import missing_build_tools
from chairlift.kernels.interface import Kernels
from chairlift.kernels.paging import BLOCK_SIZE

AMPERE = (8, 0)  # The oldest compute capability that the GPU kernels run on.


def start_runner(
    checkpoint: Checkpoint,
    settings: Settings,
    ranks: Ranks | None = None,
    report: Callable[[str], None] = lambda stage: None,
) -> tuple[ModelRunner, Capacity]:
    """`report` is told each stage of the work, in words for people. A draft model must be given by its path."""
    device = choose_device(settings)
    dtype = choose_dtype(device, settings, checkpoint.config.dtype)
    draft_checkpoint = check_draft_model(settings, device, checkpoint)
    with explain_failures():
        kernels = make_cpu_kernels(settings) if device == "cpu" else make_gpu_kernels(device, dtype, settings)
        max_num_seqs, max_num_batched_tokens = settings.batch_limits(on_cpu=device != "cuda")
        lora = make_lora_slots(checkpoint, settings, kernels, ranks, max_num_batched_tokens)
        model = load_model(
            checkpoint, kernels, dtype=dtype, quantize=settings.quantize, ranks=ranks, report=report, lora=lora
        )
        capacity = Capacity(
            device=device,
            blocks=0,  # Until `fit_caches`.
            block_size=BLOCK_SIZE,
            max_model_len=checkpoint.max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            can_draft=can_draft(settings, device),
            groups=model.groups[1:],
            kernels=kernels.describe(),
        )
        vocabulary = checkpoint.config.vocab_size
        grammars = Grammars(checkpoint)
        draft_model = None
        if draft_checkpoint:
            draft_model = load_draft_model(draft_checkpoint, kernels, dtype, vocabulary, report)
            is_recurrent = any(group.is_recurrent for group in draft_model.groups)
            capacity.draft_cache = "recurrent" if is_recurrent else "paged"
        report("Preparing kernels, which a first start must compile")
        if ranks:
            runner: ModelRunner = ShardedRunner(model, capacity, vocabulary, grammars, draft_model, ranks)
        else:
            runner = ModelRunner(model, capacity, vocabulary, grammars, draft_model)
        capacity = fit_caches(model, draft_model, runner, capacity, settings.kv_cache_tokens, ranks)
        draft_caches = allocate_draft_caches(draft_model, capacity.blocks, max_num_seqs) if draft_model else []
        runner.record(model.allocate_caches(capacity.blocks_by_group), draft_caches)
    return runner, capacity


def check_draft_model(settings: Settings, device: str, target: Checkpoint) -> Checkpoint | None:
    """Before any weights are loaded, so that a wrong one is refused at once."""
    if not settings.draft_model:
        return None
    if not settings.speculate:
        raise StartError("--draft-model is for speculative decoding, which --no-speculate turns off.")
    if not can_draft(settings, device):
        raise StartError("--draft-model cannot be used with tensor parallelism on GPUs.")
    return read_draft_checkpoint(Path(settings.draft_model), target)


def can_draft(settings: Settings, device: str) -> bool:
    """On a GPU, timing decides whether to draft, so ranks would differ."""
    return settings.speculate and not (settings.tensor_parallel_size > 1 and device == "cuda")


def choose_device(settings: Settings) -> str:
    if settings.device != "auto":
        return settings.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_dtype(device: str, settings: Settings, stored: str | None) -> torch.dtype | None:
    """The format that the weights are converted to, or None to leave them as they are stored."""
    name: str = settings.dtype
    if device == "cpu" and name in ("auto", "float32"):  # These kernels widen each weight exactly as they read it.
        return None
    if name == "auto":
        name = stored or "float32"
        if device == "cuda" and name == "float32":  # It would run without the tensor cores.
            name = "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def make_cpu_kernels(settings: Settings) -> Kernels:
    """Each kernel set is imported only if it is used, since its compiler takes time to load."""
    if settings.kv_cache_dtype == "fp8":
        raise StartError("--kv-cache-dtype fp8 is for GPUs. On a CPU the cache is float16.")
    from chairlift.kernels.cpu.kernel_set import CpuKernels

    threads = settings.threads or max(1, usable_cores() // settings.tensor_parallel_size)
    return CpuKernels(threads, exact=settings.dtype == "float32", device=Host(settings.cpu_kv_cache_share))


def make_gpu_kernels(device: str, dtype: torch.dtype | None, settings: Settings) -> Kernels:
    """For a GPU, or for Triton's interpreter."""
    assert dtype  # These kernels compute in one format.
    if device == "interpreter":
        if dtype == torch.bfloat16:
            raise StartError("Triton's interpreter cannot compute in bfloat16. Choose another --dtype.")
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        check_gpu()
    from chairlift.kernels.gpu.kernel_set import GpuKernels
    from chairlift.kernels.gpu.tile_table import DamagedTileTable

    where = Cuda(settings.gpu_memory_utilization) if device == "cuda" else Host()
    try:
        return GpuKernels(where, dtype, float8_cache=settings.kv_cache_dtype == "fp8")
    except DamagedTileTable as error:
        raise StartError(str(error)) from None


def check_gpu() -> None:
    if not torch.cuda.is_available():
        raise StartError("--device cuda needs an NVIDIA GPU and a CUDA build of torch, and torch finds no GPU.")
    if torch.cuda.get_device_capability() < AMPERE:
        raise StartError(f"The {torch.cuda.get_device_name()} is older than Ampere. Use --device cpu.")
    if advice := missing_build_tools():
        raise StartError(advice)


def fit_caches(
    model: Model,
    draft_model: Model | None,
    runner: ModelRunner | PoolingDecoder,
    capacity: Capacity,
    wanted_tokens: int | None,
    ranks: Ranks | None,
) -> Capacity:
    """Memory is measured after the largest step has been recorded, so that no step can run out of it."""
    one_block = model.allocate_caches([1] * len(model.groups))
    block_bytes = model.block_bytes
    draft_caches = []
    if draft_model:
        draft_caches = allocate_draft_caches(draft_model, blocks=1, rows=capacity.max_num_seqs)
        sizes = zip(draft_model.groups, draft_model.block_bytes, strict=True)
        block_bytes[0] += sum(size for group, size in sizes if not group.is_recurrent)
    runner.rehearse(one_block, draft_caches)
    spare_bytes = model.kernels.device.spare_bytes()
    if ranks:
        if capacity.device != "cuda":  # The ranks share the host's memory.
            spare_bytes //= ranks.size
        spare_bytes = ranks.minimum(spare_bytes)
    capacity = size_caches(capacity, model.groups, block_bytes, spare_bytes, wanted_tokens)
    if wanted_tokens:
        size = total_bytes(capacity.blocks_by_group, block_bytes)
        check_memory(f"--kv-cache-tokens {wanted_tokens} needs", size, model.kernels)
    return capacity


@contextlib.contextmanager
def explain_failures() -> Iterator[None]:
    """Turns a lack of memory, a full disk or another error of the system into a message that names it."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise too_little_memory(error) from None
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise too_little_memory(error) from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            places = "Compiled kernels are written to ~/.cache/chairlift, ~/.triton and the temporary folder."
            raise StartError(f"A disk is full. {places} ({error})") from None
        raise StartError(f"The system refused something that the start needs: {error}") from None


def too_little_memory(error: Exception) -> StartError:
    advice = "Lower --kv-cache-tokens, --max-num-seqs, --max-num-batched-tokens or --max-model-len."
    return StartError(f"Too little memory for this model's buffers and KV cache. {advice} ({error})")
