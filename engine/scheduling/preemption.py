"""Who gives up their blocks when the KV cache is full. A preempted sequence keeps its tokens, and is recomputed."""

from collections import Counter

from chairlift.engine.scheduling.sequence import Sequence


def choose_victim(prefilling: list[Sequence], decoding: list[Sequence]) -> Sequence:
    """One of the tenant that holds the most blocks, so that a tenant which fills the cache pauses only itself.

    That is its last prompt in line, since nobody is reading that answer yet, or else its newest stream.
    """
    candidates = [*reversed(prefilling), *reversed(decoding)]
    held: Counter[int] = Counter()
    for sequence in candidates:
        held[sequence.source.tenant] += len(sequence.blocks)
    return max(candidates, key=lambda sequence: held[sequence.source.tenant])
