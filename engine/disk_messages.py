"""The messages between the scheduler and the executors about the prefix cache on disk.

The scheduler decides which KV blocks are written and read. Each executor (a tensor-parallel rank) copies its shard.
A cache group is the layers that keep one kind of cache: full attention, a sliding window or a recurrent state.
"""

from msgspec import Struct


class DiskStruct(Struct, tag=True, array_like=True, gc=False):
    """Encoded like the structs in `messages.py`."""


class WeightFile(Struct, frozen=True, array_like=True):
    """One version of a file of weights. Every write changes `ctime_ns`, and no program can set that time back."""

    path: str
    inode: int
    size: int
    mtime_ns: int
    ctime_ns: int


class BlockRecipe(DiskStruct):
    """All that decides a KV block's bits, apart from the request. Engines share blocks only if their recipes match."""

    digest: bytes  # A hash of the code, the processor, the model's config and the settings.
    weight_files: list[WeightFile]  # As they were before the executor loaded them.
    block_bytes: list[int]  # The size of a block in each cache group, summed over the executors.


class SetEngineKey(DiskStruct):
    """Each block's file name and encryption key derive from this key. It is sent once the weights are hashed."""

    key: bytes


class DiskBlock(DiskStruct):
    """A block of the KV cache, and the hash that names its content."""

    group: int
    block: int
    prefix_hash: bytes
    used_ns: int = 0  # For a write: the block's time of last use, in Unix nanoseconds. The oldest files are evicted.


class WriteBlocks(DiskStruct):
    """Store these blocks, which the steps sent so far have computed. One that is stored already gets `used_ns`."""

    blocks: list[DiskBlock]


class CancelWrites(DiskStruct):
    """These blocks are about to get other content, so a write that has not copied them yet must be dropped."""

    blocks: list[tuple[int, int]]  # (cache group, block)


class BlocksWritten(DiskStruct):
    size: int  # In bytes.


class ReadBlocks(DiskStruct):
    """Fill these blocks from the disk, in order. No step uses them until every executor has answered."""

    number: int  # Identifies the read. `BlocksRead` repeats it.
    blocks: list[DiskBlock]
    compute_seconds: float  # The time to compute the blocks instead. The read stops if it falls behind that pace.


class BlocksRead(DiskStruct):
    number: int
    count: int  # How many of the leading blocks were filled. A read stops at a missing or damaged file.
    was_too_slow: bool = False


DiskCommand = SetEngineKey | WriteBlocks | CancelWrites | ReadBlocks  # From the scheduler to every executor.
DiskReport = BlocksWritten | BlocksRead  # From an executor to the scheduler.
DiskMessage = BlockRecipe | DiskCommand | DiskReport
