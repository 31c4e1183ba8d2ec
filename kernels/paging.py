"""The size of a KV-cache block. This module imports nothing, so that processes without torch can use it."""

BLOCK_SIZE = 32  # The positions in one block of the KV cache.
