"""Who gives up their blocks when the KV cache is full. A preempted sequence keeps its tokens, and is recomputed."""

from chairlift.engine.scheduling.sequence import Sequence


def choose_victim(prefilling: list[Sequence], decoding: list[Sequence]) -> Sequence:
    """The last prompt in line, since nobody is reading its answer yet. Otherwise the newest stream."""
    return prefilling[-1] if prefilling else decoding[-1]
