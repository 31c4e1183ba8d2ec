"""What the description of every kind of sublayer must tell."""

import sys
from typing import Annotated, ClassVar, Self

from msgspec import Meta, Struct
from msgspec.structs import replace

Size = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]  # The bound keeps out infinity.


class Cost(Struct, frozen=True, kw_only=True):
    """The work that one token makes in a sublayer. `benchmark/limits.py` turns it into a lower bound on time."""

    weights: int = 0  # That every token is multiplied by.
    expert_weights: int = 0  # Of all routed experts together.
    expert_share: float = 0.0  # The share of those experts that one token is routed to.
    flops_per_key: int = 0  # For each position that the token attends to.
    bytes_per_key: int = 0  # Read from the KV cache for each such position.
    window: int | None = None  # The most positions that it attends to, if there is a limit.
    state_flops: int = 0  # To update a recurrent state.
    state_bytes: int = 0  # To read that state and write it back.


class SublayerSpec(Struct, frozen=True, tag_field="kind"):
    """A subclass's tag is the name of the module in `layers/` that builds it."""

    split_fields: ClassVar[tuple[str, ...]] = ()  # The sizes that tensor parallelism divides among the ranks.
    needs_all_reduce: ClassVar[bool] = True  # Under tensor parallelism, each rank leaves one term of the output.

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)

    def can_split(self, ranks: int) -> bool:
        return all(getattr(self, name) % ranks == 0 for name in self.split_fields)

    def split(self, ranks: int) -> Self:
        """The spec of one rank's shard, under tensor parallelism."""
        return replace(self, **{name: getattr(self, name) // ranks for name in self.split_fields})

    def adaptable(self, hidden_size: int) -> dict[str, tuple[int, int]]:
        """The projections that a LoRA adapter may add to, by our names within the layer: outputs and inputs."""
        return {}

    def cost(self, hidden_size: int) -> Cost:
        raise NotImplementedError
