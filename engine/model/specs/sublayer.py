"""The base class of specs. A spec holds the sizes and options of one sublayer, such as attention or an MLP."""

import sys
from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # The bound rejects infinity.


class Cost(Struct, frozen=True, kw_only=True):
    """The work that one token causes in a sublayer. `benchmark/limits.py` turns it into a lower bound on time."""

    weights: int = 0  # The number of weights that every token is multiplied by.
    expert_weights: int = 0  # The number of weights in all routed experts together.
    expert_share: float = 0.0  # The share of the routed experts that one token is routed to.
    flops_per_key: int = 0  # The operations for each position that the token attends to.
    bytes_per_key: int = 0  # The bytes read from the KV cache for each position that the token attends to.
    window: int | None = None  # The size of the sliding window, if attention has one.
    state_flops: int = 0  # The operations that update a recurrent state.
    state_bytes: int = 0  # The bytes moved to read a recurrent state and write it back.


class SublayerSpec(Struct, frozen=True, tag_field="kind"):
    """A subclass's msgspec `tag` is the name of the module in `layers/` that builds the sublayer."""

    split_fields: ClassVar[tuple[str, ...]] = ()  # The sizes that tensor parallelism divides among the ranks.
    needs_all_reduce: ClassVar[bool] = True  # Under tensor parallelism, the ranks' outputs must be summed.

    def can_split(self, ranks: int) -> bool:
        return all(getattr(self, name) % ranks == 0 for name in self.split_fields)

    def split(self, ranks: int) -> Self:
        """The spec of one rank's shard, under tensor parallelism."""
        return replace(self, **{name: getattr(self, name) // ranks for name in self.split_fields})

    def lora_shapes(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each projection that a LoRA adapter may add to, by its name within the layer."""
        return {}

    def cost(self, hidden_size: int) -> Cost:
        raise NotImplementedError
