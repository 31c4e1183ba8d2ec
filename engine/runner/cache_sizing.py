"""Shares the memory for caches among their kinds."""

from msgspec import structs

from chairlift.engine.errors import StartError
from chairlift.engine.messages import CacheGroup, Capacity

TYPICAL_TOKENS = 8192  # When memory is short, it is shared as if sequences were this long.
KEPT_FOR_PREFIXES = 2  # A bounded group gets this many times what a full batch holds, if there is room.


def size_caches(
    capacity: Capacity, groups: list[CacheGroup], block_bytes: list[int], spare_bytes: int, wanted_tokens: int | None
) -> Capacity:
    """`groups[0]` is full attention. It always exists, and in a model that has none it costs nothing."""
    rows, size, longest = capacity.max_num_seqs, capacity.block_size, capacity.max_model_len
    most_useful, wanted = rows * -(-longest // size), wanted_tokens and -(-wanted_tokens // size)
    quotas = [group.quota(longest, size) for group in groups[1:]]
    ideal = [rows * -(-min(longest, TYPICAL_TOKENS) // size), *(KEPT_FOR_PREFIXES * rows * quota for quota in quotas)]
    share = 1.0 if wanted else min(1.0, spare_bytes / sum(map(int.__mul__, ideal, block_bytes)))
    bounded = []
    for group, quota, blocks in zip(groups[1:], quotas, ideal[1:], strict=True):
        blocks = min(int(share * blocks), wanted if wanted and group.kind == "window" else blocks)
        bounded.append(structs.replace(group, blocks=max(quota, blocks) + group.headroom(capacity)))
    left = spare_bytes - sum(group.blocks * each for group, each in zip(bounded, block_bytes[1:], strict=True))
    if not wanted and left < block_bytes[0]:
        raise StartError("Too little memory: the model fits, but leaves none for the KV cache.")
    blocks = (wanted or min(most_useful, left // block_bytes[0])) if block_bytes[0] else most_useful
    can_draft = capacity.can_draft and all(group.kind != "state" for group in groups)  # A state cannot be rewound.
    return structs.replace(capacity, blocks=blocks, groups=bounded, can_draft=can_draft)
