"""The description of a vision tower: a transformer over an image's patches, and a connector to the decoder.

A tile is a rectangle of an image whose patches all attend to each other. The connector turns each square of
`merge_size` x `merge_size` patches into one image token, whose embedding takes the place of a token's in the decoder.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from chairlift.engine.model.specs.sublayer import Positive, Size

COLOURS = 3
MAX_TOWER_LAYERS = 256

# "norm" and "linear" have weights. "merge" lays the rows of one image token's patches end to end, as one row.
ConnectorStep = Literal["norm", "merge", "linear"]


class TowerSpec(Struct, frozen=True, kw_only=True):
    family: str  # A key of `towers.TOWERS`.
    patch_size: Size  # The side of a patch, in pixels.
    merge_size: Size  # The side of an image token, in patches.
    hidden_size: Annotated[int, Meta(ge=16, multiple_of=16)]
    layers: Annotated[int, Meta(ge=1, le=MAX_TOWER_LAYERS)]
    heads: Size
    head_size: Annotated[int, Meta(ge=2, le=256, multiple_of=2)]
    intermediate_size: Size
    norm_eps: Positive
    position_rows: Size  # The number of learned position embeddings.
    connector: tuple[ConnectorStep, ...]
    whole_images: bool = False  # A tile's tokens attend to each other in the decoder, so no chunk may end among them.

    @property
    def patch_values(self) -> int:
        """The numbers in one patch."""
        return COLOURS * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2
