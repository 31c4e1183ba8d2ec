"""Drafters for speculative decoding. A new one is a file in this folder, and a line in `choose_drafter`."""

from chairlift.engine.messages import Capacity
from chairlift.engine.runner.drafters.interface import Drafter
from chairlift.engine.runner.drafters.ngram import NgramDrafter
from chairlift.engine.settings import Settings
from chairlift.kernels.interface import Kernels


def choose_drafter(settings: Settings, kernels: Kernels, capacity: Capacity) -> Drafter | None:
    """Called before the KV cache is sized, so the memory that a drafter takes for a model or a cache is allowed for."""
    if not capacity.can_draft:
        return None
    return NgramDrafter()
