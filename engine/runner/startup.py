"""From settings to a runner: choose the kernels, load the weights, and size the KV cache from what memory is left."""

import contextlib
import errno
import functools
import os
from collections.abc import Callable, Iterator

import torch
from msgspec import structs

from chairlift.engine.errors import StartError
from chairlift.engine.messages import Capacity
from chairlift.engine.model.draft_head import DraftHead
from chairlift.engine.model.lora import LoraSlots
from chairlift.engine.model.model import Model
from chairlift.engine.runner.backbones.decoder import DecoderBackbone
from chairlift.engine.runner.backbones.encoder import EncoderBackbone
from chairlift.engine.runner.cache_sizing import blocks_for, size_caches, total_bytes
from chairlift.engine.runner.grammars import Grammars
from chairlift.engine.runner.heads.pooling import PoolingHead, last_token_readout
from chairlift.engine.runner.heads.sampling import SamplingHead
from chairlift.engine.runner.input_batch import InputBatch
from chairlift.engine.runner.model_runner import ModelRunner
from chairlift.engine.runner.recordings import RecordedSampler
from chairlift.engine.runner.speculation.draft_model import allocate_draft_caches
from chairlift.engine.runner.speculation.drafter import Drafter, NoDrafter
from chairlift.engine.runner.speculation.speculator import Speculator
from chairlift.engine.runner.speculation.startup import (
    can_draft,
    draft_cache_kind,
    find_draft_checkpoint,
    load_drafting,
    make_guessing_model,
)
from chairlift.engine.runner.tower_runner import TowerRunner
from chairlift.engine.settings import Settings
from chairlift.engine.weights.adapter_weights import AdapterWeights
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.loader import load_encoder, load_model, load_tower
from chairlift.engine.weights.memory_check import check_memory
from chairlift.engine.weights.pooling_config import Pooling
from chairlift.engine.weights.tensor_parallel import Ranks
from chairlift.kernels.devices import Cuda, Host, usable_cores
from chairlift.kernels.gpu.toolchain import missing_build_tools
from chairlift.kernels.interface import Kernels
from chairlift.kernels.lora import PANEL
from chairlift.kernels.paging import BLOCK_SIZE

AMPERE = (8, 0)  # The oldest compute capability that the GPU kernels run on.
DEFAULT_LORA_RANK = PANEL  # The LoRA kernels store this many ranks in one panel.
PREPARING_KERNELS = "Preparing kernels, which a first start must compile"


def start_runner(
    checkpoint: Checkpoint,
    settings: Settings,
    ranks: Ranks | None = None,
    report: Callable[[str], None] = lambda stage: None,
) -> tuple[ModelRunner, Capacity]:
    """`report` gets a progress message at each stage. `settings.draft_model`, if set, must be a local path."""
    device = choose_device(settings)
    dtype = choose_dtype(device, settings, checkpoint.config.dtype)
    if checkpoint.config.encoder and settings.dtype == "auto":
        dtype = torch.float16  # Most encoders are stored in float32, which is far slower. bfloat16 is less exact.
    draft_checkpoint = find_draft_checkpoint(settings, device, checkpoint)
    pooling = checkpoint.pooling
    vocab_size = checkpoint.config.vocab_size
    grammars = Grammars(checkpoint)
    with explain_failures():
        kernels = make_cpu_kernels(settings) if device == "cpu" else make_gpu_kernels(device, dtype, settings)
        max_num_seqs, max_num_batched_tokens = settings.batch_limits(on_cpu=device != "cuda")
        capacity = Capacity(
            device=device,
            blocks=0,  # The caches are sized once the weights are loaded.
            block_size=BLOCK_SIZE,
            max_model_len=checkpoint.max_model_len,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            can_draft=not pooling and can_draft(settings, device),
        )
        if pooling and checkpoint.config.encoder:
            capacity = encoder_capacity(capacity, settings)
            encoder = load_encoder(checkpoint, kernels, dtype=dtype, quantize=settings.quantize, report=report)
            report(PREPARING_KERNELS)
            backbone = EncoderBackbone(encoder, pooling.mode, capacity)
            runner = ModelRunner(backbone, PoolingHead(pooling), NoDrafter(), grammars)
            runner.record(caches=[])
        else:
            capacity.max_num_batched_tokens = max(max_num_batched_tokens, min_step_tokens(checkpoint, max_num_seqs))
            lora = make_lora_slots(checkpoint, settings, kernels, ranks, capacity.max_num_batched_tokens)
            model = load_model(
                checkpoint, kernels, dtype=dtype, quantize=settings.quantize, ranks=ranks, report=report, lora=lora
            )
            capacity.groups = model.groups[1:]  # Cache group 0 is full attention, which `capacity.blocks` describes.
            model, draft_model, head = load_drafting(draft_checkpoint, checkpoint, model, settings, dtype, report)
            capacity.draft_cache = draft_cache_kind(draft_model, head)
            tower = None
            if checkpoint.preprocessing:
                weights = load_tower(checkpoint, kernels, dtype=dtype, quantize=settings.quantize, report=report)
                report(PREPARING_KERNELS)
                tower = TowerRunner(weights, checkpoint.preprocessing, kernels, capacity.max_num_batched_tokens)
                capacity.tower = tower.capacity
            report(PREPARING_KERNELS)
            runner = decoder_runner(model, capacity, vocab_size, grammars, head or draft_model, ranks, pooling, tower)
            capacity = fit_caches(model, draft_model, runner, capacity, settings.kv_cache_tokens, ranks)
            draft_caches = allocate_draft_caches(draft_model, capacity.blocks, max_num_seqs) if draft_model else []
            caches = model.allocate_caches(capacity.blocks_by_group)
            runner.record(caches, draft_caches)
            layers = list(zip(caches, model.caches, strict=True))
            runner.caches_by_group = [[cache for cache, spec in layers if spec.group == each] for each in model.groups]
            if tower:
                runner.caches_by_group.append(tower.embedding_pages)
    if pooling:  # Generation never computes a sequence's last token. Pooling does, so every token needs a slot.
        capacity.max_model_len = min(capacity.max_model_len, capacity.blocks * BLOCK_SIZE)
    return runner, structs.replace(capacity, kernels=kernels.describe())


def decoder_runner(
    model: Model,
    capacity: Capacity,
    vocab_size: int,
    grammars: Grammars,
    draft: Model | DraftHead | None = None,
    ranks: Ranks | None = None,
    pooling: Pooling | None = None,
    tower: TowerRunner | None = None,
) -> ModelRunner:
    """Give a decoder its head and its drafter. The caller must then call the runner's `record`."""
    batch = InputBatch(model.kernels.device, capacity, vocab_size, model.span_tokens)
    drafter: Drafter = NoDrafter()
    if pooling:
        backbone = DecoderBackbone(model, batch, last_token_readout(model, capacity), capacity, generates=False)
        return ModelRunner(backbone, PoolingHead(pooling), drafter, grammars)
    if capacity.can_draft:
        guessing_model = make_guessing_model(draft, model, batch, capacity, vocab_size) if draft else None
        drafter = Speculator(batch, capacity, guessing_model, is_sharded=ranks is not None)
    sampler = RecordedSampler(model, batch.batch(capacity.max_num_batched_tokens, True), capacity, vocab_size)
    model = drafter.instrument(model)
    backbone = DecoderBackbone(model, batch, sampler.compute_logits, capacity, generates=True, tower=tower)
    return ModelRunner(backbone, SamplingHead(sampler, batch, ranks), drafter, grammars, tower)


def min_step_tokens(checkpoint: Checkpoint, max_num_seqs: int) -> int:
    """If an image's tokens attend to each other, a step must have room for a whole image beside the decodes."""
    if not (checkpoint.tower and checkpoint.preprocessing and checkpoint.tower.whole_images):
        return 1
    return max_num_seqs + checkpoint.preprocessing.max_tile_patches // checkpoint.tower.patches_per_token


def encoder_capacity(capacity: Capacity, settings: Settings) -> Capacity:
    """An encoder has no KV cache, so the scheduler is told of enough blocks for any batch."""
    longest = capacity.max_model_len
    if (settings.max_num_batched_tokens or longest) < longest:
        raise StartError(f"An encoder takes a text whole, so --max-num-batched-tokens must be at least {longest}.")
    return structs.replace(
        capacity,
        blocks=capacity.max_num_seqs * (blocks_for(longest, capacity) + 1),
        max_num_batched_tokens=max(capacity.max_num_batched_tokens, longest),
        bidirectional=True,
    )


def make_lora_slots(
    checkpoint: Checkpoint, settings: Settings, kernels: Kernels, ranks: Ranks | None, max_tokens: int
) -> LoraSlots | None:
    if not settings.enable_lora:
        return None
    open_adapter = functools.partial(AdapterWeights, checkpoint, ranks)
    return LoraSlots(kernels, settings.max_loras, settings.max_lora_rank or DEFAULT_LORA_RANK, max_tokens, open_adapter)


def choose_device(settings: Settings) -> str:
    if settings.device != "auto":
        return settings.device
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_dtype(device: str, settings: Settings, stored_dtype: str | None) -> torch.dtype | None:
    """The format that the weights are converted to, or None to leave them as they are stored."""
    name: str = settings.dtype
    if device == "cpu" and name in ("auto", "float32"):  # CPU kernels convert weights on the fly, without loss.
        return None
    if name == "auto":
        name = stored_dtype or "float32"
        if device == "cuda" and name == "float32":  # float32 would run without the tensor cores.
            name = "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def make_cpu_kernels(settings: Settings) -> Kernels:
    """Each kernel set is imported only if it is used, since its compiler takes time to load."""
    from chairlift.kernels.cpu.kernel_set import CpuKernels

    threads = settings.threads or max(1, usable_cores() // settings.tensor_parallel_size)
    return CpuKernels(
        threads,
        exact=settings.dtype == "float32",
        device=Host(settings.cpu_kv_cache_share),
        int8_cache=settings.kv_cache_dtype != "auto",  # On a CPU, int8 stands in for fp8 too.
    )


def make_gpu_kernels(device: str, dtype: torch.dtype | None, settings: Settings) -> Kernels:
    """The Triton kernels, which run on a GPU or in Triton's interpreter."""
    assert dtype  # These kernels compute in one format.
    if settings.kv_cache_dtype == "int8":
        raise StartError("--kv-cache-dtype int8 is for CPUs. On a GPU, use fp8.")
    if device == "interpreter":
        if dtype == torch.bfloat16:
            raise StartError("Triton's interpreter cannot compute in bfloat16. Choose another --dtype.")
        os.environ["TRITON_INTERPRET"] = "1"
    else:
        check_gpu()
    from chairlift.kernels.gpu.kernel_set import GpuKernels
    from chairlift.kernels.gpu.tile_table import DamagedTileTable

    backend = Cuda(settings.gpu_memory_utilization) if device == "cuda" else Host()
    try:
        return GpuKernels(backend, dtype, float8_cache=settings.kv_cache_dtype == "fp8")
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
    runner: ModelRunner,
    capacity: Capacity,
    wanted_tokens: int | None,
    ranks: Ranks | None,
) -> Capacity:
    """Size the KV cache from the memory left after a trial of the largest step, so that no step runs out of it."""
    one_block_caches = model.allocate_caches([1] * len(model.groups))
    block_bytes = model.block_bytes
    draft_caches = []
    if draft_model:
        draft_caches = allocate_draft_caches(draft_model, blocks=1, rows=capacity.max_num_seqs)
        sizes = zip(draft_model.groups, draft_model.block_bytes, strict=True)
        block_bytes[0] += sum(size for group, size in sizes if not group.is_recurrent)
    runner.record(one_block_caches, draft_caches, is_memory_trial=True)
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
    except (torch.OutOfMemoryError, MemoryError, OSError) as error:
        if not isinstance(error, OSError) or error.errno == errno.ENOMEM:
            advice = "Lower --kv-cache-tokens, --max-num-seqs, --max-num-batched-tokens or --max-model-len."
            raise StartError(f"Too little memory for this model's buffers and KV cache. {advice} ({error})") from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            places = "Compiled kernels are written to ~/.cache/chairlift, ~/.triton and the temporary folder."
            raise StartError(f"A disk is full. {places} ({error})") from None
        raise StartError(f"The system refused something that the start needs: {error}") from None
