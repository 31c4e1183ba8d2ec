"""Describes everything that decides the bits of a KV block, so that an engine never reads another kind of engine's.

Whatever is not known to be irrelevant is included. A new setting or a new config field is therefore safe by default.
The request's own part (its tokens, images, adapter, API key and salt) is in each block's chained hash.
"""

import hashlib
import platform
from pathlib import Path

import msgspec
import torch
from msgspec import structs
from torch import Tensor

from chairlift.engine.disk_messages import BlockRecipe, WeightFile
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.draft_heads.checkpoints import find_separate_head

# A block has the same bits whatever these settings are. A draft model only guesses, and its own cache is not stored.
# A draft head's cache is stored, and `make_recipe` tells heads apart by their checkpoints and their caches' shapes.
IRRELEVANT_SETTINGS = {
    *("model", "revision", "served_model_name", "lora_modules", "max_loras"),
    *("chat_template", "default_chat_template_kwargs", "tool_call_parser", "reasoning_parser"),
    *("generation_config", "override_generation_config", "speculate", "draft_model", "share_outputs"),
    *("device", "threads", "gpu_memory_utilization", "cpu_kv_cache_share", "kv_cache_tokens"),
    *("max_num_seqs", "max_num_batched_tokens", "policy", "key_priorities", "target_gap_ms", "hang_seconds"),
    *("limit_mm_per_prompt", "allowed_media_domains"),
    *("prefix_cache_dir", "prefix_cache_gb", "prefix_cache_secret_file"),
}
# These fields of a checkpoint say where its files are, or how text becomes tokens and how tokens are sampled.
IRRELEVANT_CHECKPOINT_FIELDS = {
    *("folder", "weight_files", "tokenizer_file", "special_tokens", "gguf_templates", "chat_template"),
    *("eos_token_ids", "default_options", "unapplied_defaults", "unused_tower_reason"),
}


def cached_checkpoints(model: Checkpoint, settings: Settings) -> list[Checkpoint]:
    """The model, and a draft head from other files if the model's blocks also hold that head's keys and values."""
    head = find_separate_head(settings, model)
    has_cache = head and head.config.draft_head and head.config.draft_head.kind != "assistant"
    return [model, head] if head and has_cache else [model]


def make_recipe(
    checkpoints: list[Checkpoint],
    settings: Settings,
    device: str,
    weight_files: list[WeightFile],
    caches: list[list[Tensor]],
) -> BlockRecipe:
    """`caches` has the tensors of each cache group, each of shape [blocks, ...].

    Take `weight_files` before the weights are loaded, so that a change during the load is noticed.
    """
    parts = [
        [fields_except(checkpoint, IRRELEVANT_CHECKPOINT_FIELDS) for checkpoint in checkpoints],
        fields_except(settings, IRRELEVANT_SETTINGS),
        [[list(cache.shape[1:]) for cache in group] for group in caches],
        device,
        describe_processor(device),
        hash_source(),
    ]
    description = msgspec.json.encode(parts, order="deterministic")
    # A GGUF checkpoint has each tensor's path, and a server reads a model from a new temporary folder at each start.
    for checkpoint in checkpoints:
        description = description.replace(msgspec.json.encode(f"{checkpoint.folder}/").removesuffix(b'"'), b'"')
    digest = hashlib.sha256(description).digest()
    block_bytes = [settings.tensor_parallel_size * sum(cache[0].nbytes for cache in group) for group in caches]
    return BlockRecipe(digest, weight_files, block_bytes)


def fields_except(struct: msgspec.Struct, left_out: set[str]) -> dict[str, object]:
    return {name: value for name, value in structs.asdict(struct).items() if name not in left_out}


def describe_processor(device: str) -> list[object]:
    """The processor and its compilers. torch's CPU code always counts, because it computes the RoPE tables."""
    host: list[object] = [platform.machine(), str(torch.__version__), torch.backends.cpu.get_cpu_capability()]
    if device == "cpu":  # Each kernel set's compiler is imported only if it is used.
        import llvmlite.binding
        import numba

        cpu_name = numba.config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
        features = numba.config.CPU_FEATURES or llvmlite.binding.get_host_cpu_features().flatten()
        return [*host, cpu_name, features, numba.__version__, llvmlite.__version__]
    import triton

    return [*host, triton.__version__, torch.cuda.get_device_name() if device == "cuda" else None]


def hash_source() -> str:
    """A hash of the code of the kernels and the engine. A version number would miss edits and development builds."""
    root = Path(__file__).resolve().parents[3]
    digest = hashlib.sha256()
    for path in sorted([*root.glob("engine/**/*.py"), *root.glob("kernels/**/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()
