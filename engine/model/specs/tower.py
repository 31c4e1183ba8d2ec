"""The description of a vision tower: a transformer over an image's patches, and a connector to the decoder.

A tile is a rectangle of an image whose patches all attend to each other. The connector turns each square of
`merge_size` x `merge_size` patches into one image token, whose embedding the decoder takes as an input.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from chairlift.engine.model.specs.sublayer import Positive, Size

COLOURS = 3
MAX_TOWER_LAYERS = 256
TowerActivation = Literal["gelu", "exact_gelu", "silu"]


class Normalise(Struct, frozen=True, tag=True):
    """An RMSNorm or a LayerNorm, as `TowerSpec.rms_norms` says. Its weights are named `norm`."""

    epsilon: Positive | None  # None stands for the decoder's epsilon.


class Merge(Struct, frozen=True, tag=True):
    """Lays the rows of each image token's patches end to end, as one row."""


class Average(Struct, frozen=True, tag=True):
    """Gemma's pooling: the mean of each image token's patches, times sqrt(hidden size), through a plain RMS norm."""

    standardise: bool  # Before the norm, a stored mean is subtracted, and the result is multiplied by a stored scale.


class Project(Struct, frozen=True, tag=True):
    name: str  # The name of the weights.
    outputs: Size | None = None  # None stands for the decoder's hidden size.
    bias: bool = False
    inputs_by_channel: bool = False  # The stored inputs are ordered (channel, patch). `Merge` gives (patch, channel).


class Gelu(Struct, frozen=True, tag=True):
    """GELU in its exact form."""


ConnectorStep = Normalise | Merge | Average | Project | Gelu


class TowerSpec(Struct, frozen=True, kw_only=True):
    """The defaults describe SigLIP, a plain pre-norm transformer."""

    family: str  # A key of `towers.TOWERS`.
    patch_size: Size  # The side of a patch, in pixels.
    merge_size: Size  # The side of an image token, in patches.
    hidden_size: Annotated[int, Meta(ge=16, multiple_of=16)]
    layers: Annotated[int, Meta(ge=1, le=MAX_TOWER_LAYERS)]
    heads: Size
    head_size: Annotated[int, Meta(ge=2, le=256, multiple_of=2)]
    intermediate_size: Size
    norm_eps: Positive

    # The patch embedding is usually stored as a convolution over (colour, y, x).
    patch_frames: Size | None = None  # If set, the convolution is over (colour, frame, y, x), with this many frames.
    colours_last: bool = False  # The patch embedding is stored as a matrix over (y, x, colour).
    patch_norm: bool = False  # The embedded patches go through an RMS norm.

    # How a patch gets its learned position embedding:
    # - "by_patch": the table has a row for each patch of a tile;
    # - "interpolated": the table is a square grid, which is stretched over the tile bilinearly;
    # - "by_axis": the embedding is the sum of a row for x and a row for y, from two tables.
    positions: Literal["by_patch", "interpolated", "by_axis", "none"] = "by_patch"
    position_rows: Annotated[int, Meta(ge=0)] = 0  # The number of rows in a table.
    rope_theta: Positive | None = None  # Set for 2D RoPE, in which half of a head's pairs follow y, and half follow x.
    # With "plain", both axes have the same frequencies. With "staggered", those of x lie between those of y.
    # "halves" is "plain", but each axis rotates pairs within its own half of the head.
    rope_layout: Literal["plain", "staggered", "halves"] = "plain"

    rms_norms: bool = False  # The norms are RMSNorm, not LayerNorm.
    output_norms: bool = False  # The outputs of attention and of the MLP go through an RMS norm too.
    head_norms: bool = False  # Each query, key and value goes through an RMS norm, and scores are not scaled down.
    bias: bool = True  # Whether the patch embedding and the layers' projections have biases.
    clipped: bool = False  # The inputs and outputs of each layer's projections are clamped to stored limits.
    gated: bool = False  # The MLP has a gate.
    activation: TowerActivation = "gelu"  # For the MLP's gate. An MLP without a gate uses GELU's tanh form.

    connector: tuple[ConnectorStep, ...]
    # DeepStack: the output of the i-th of these layers goes through a connector of its own, into the decoder's layer i.
    deep_stack_layers: tuple[int, ...] = ()
    deep_stack_connector: tuple[ConnectorStep, ...] = ()
    whole_images: bool = False  # In the decoder a tile's tokens all see each other, so prefill must not cut a tile.

    def __post_init__(self) -> None:
        if self.rope_theta and self.head_size % 4:
            raise ValueError("with 2D RoPE, the size of the vision tower's heads must be a multiple of 4")

    @property
    def rotated_pairs(self) -> int:
        return self.head_size // 2 if self.rope_theta else 0

    @property
    def patch_values(self) -> int:
        """The number of colour values in one patch."""
        return COLOURS * self.patch_size**2

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2
