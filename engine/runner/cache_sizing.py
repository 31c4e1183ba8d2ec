"""Divides the spare memory among the kinds of cache: full attention, sliding windows and recurrent states."""

from msgspec import structs

from chairlift.engine.errors import StartError
from chairlift.engine.messages import CacheGroup, Capacity

TYPICAL_TOKENS = 8192  # When memory is short, it is divided among the caches as if sequences were this long.
CACHED_BATCHES = 2  # A window or state cache ideally fits this many full batches, so it can keep prefixes too.


def size_caches(
    capacity: Capacity, groups: list[CacheGroup], block_bytes: list[int], spare_bytes: int, wanted_tokens: int | None
) -> Capacity:
    """Return the capacity with every group's number of blocks set. `wanted_tokens` is --kv-cache-tokens.

    A group is the layers with one kind of cache. `groups[0]` is always full attention, and its blocks take no bytes if
    the model has no such layers. The other groups are bounded: however long a sequence is, it holds only a `quota` of
    their blocks. A group's `headroom` is the extra blocks that one step's prefill chunks may take.
    """
    wanted_blocks = blocks_for(wanted_tokens, capacity) if wanted_tokens else None
    ideal_full = capacity.max_num_seqs * blocks_for(min(capacity.max_model_len, TYPICAL_TOKENS), capacity)
    quotas = [group.quota(capacity.max_model_len, capacity.block_size) for group in groups[1:]]
    ideal_bounded = [CACHED_BATCHES * capacity.max_num_seqs * quota for quota in quotas]
    fraction = 1.0 if wanted_blocks else min(1.0, spare_bytes / total_bytes([ideal_full, *ideal_bounded], block_bytes))

    bounded_groups = []
    for group, ideal_blocks, quota in zip(groups[1:], ideal_bounded, quotas, strict=True):
        blocks = int(fraction * ideal_blocks)
        if wanted_blocks and not group.is_recurrent:
            blocks = min(blocks, wanted_blocks)
        blocks = max(blocks, quota)
        bounded_groups.append(structs.replace(group, blocks=blocks + group.headroom(capacity)))

    remaining_bytes = spare_bytes - total_bytes([group.blocks for group in bounded_groups], block_bytes[1:])
    if not wanted_blocks and remaining_bytes < block_bytes[0]:
        advice = " Raise --gpu-memory-utilization, or free memory on the GPU." if capacity.device == "cuda" else ""
        raise StartError(f"Too little memory: the model fits, but leaves no room for the KV cache.{advice}")
    full_blocks = capacity.max_num_seqs * blocks_for(capacity.max_model_len, capacity)  # No batch could use more.
    if block_bytes[0]:
        full_blocks = wanted_blocks or min(full_blocks, remaining_bytes // block_bytes[0])
    return structs.replace(capacity, blocks=full_blocks, groups=bounded_groups)


def blocks_for(tokens: int, capacity: Capacity) -> int:
    return -(-tokens // capacity.block_size)


def total_bytes(blocks_by_group: list[int], block_bytes: list[int]) -> int:
    return sum(blocks * size for blocks, size in zip(blocks_by_group, block_bytes, strict=True))
