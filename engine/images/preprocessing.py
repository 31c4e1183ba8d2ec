"""How each family of models resizes an image, and which placeholder tokens stand for the image in a prompt.

The rules give the same sizes and tokens as the model's own processor in transformers, and read the same config files.
This file only computes sizes. `tiles.py` applies them to pixels.

A tile is a rectangle of pixels that the vision tower encodes on its own. A patch is a small square of pixels,
and one position of the tower's input. An image token is a square of `merge_size` by `merge_size` patches, and takes one
position of the prompt.
"""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from chairlift.engine.model.specs.tower import TowerSpec

Json = dict[str, Any]
PerChannel = tuple[float, float, float]
Positive = Annotated[int, Meta(ge=1)]

LANCZOS = 1  # Pillow's numbers for its resampling filters, as config files give them.
BICUBIC = 3
HALVES = (0.5, 0.5, 0.5)
ZEROS = (0.0, 0.0, 0.0)
ONES = (1.0, 1.0, 1.0)
# Qwen's configs allow 65,536 patches in an image. The tower's attention is quadratic in the patches, and buffers are
# sized for the largest image, so larger images are scaled down to this many patches unless the operator allows more.
DEFAULT_MAX_PATCHES = 16_384
MAX_QWEN_ASPECT_RATIO = 200
MAX_IDEFICS3_SIDE_PIXELS = 4096


class ImageSize(NamedTuple):
    width: int
    height: int


class SizeLimits(Struct):
    shortest_edge: Positive | None = None
    longest_edge: Positive | None = None


class ProcessorConfig(Struct):
    """The keys of a processor's config that we read. `--mm-processor-kwargs` takes the same keys."""

    do_resize: Literal[True] | None = None
    do_rescale: Literal[True] | None = None
    do_normalize: bool | None = None
    image_mean: PerChannel | None = None
    image_std: PerChannel | None = None
    resample: Literal[0, 1, 2, 3, 4, 5] | None = None
    size: SizeLimits | None = None
    do_image_splitting: bool | None = None  # Idefics3
    min_pixels: Positive | None = None  # Qwen
    max_pixels: Positive | None = None  # Qwen
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] | None = None  # Gemma 4

    @property
    def size_limits(self) -> SizeLimits:
        return self.size or SizeLimits()


class CommonPreprocessing(Struct, frozen=True, kw_only=True, tag=True):
    """By default an image is resized once, and is one tile."""

    image_token: ClassVar[str]  # The placeholder for one image token. A chat template writes it once for each image.
    template_form: ClassVar[str] = "{}"  # What the family's chat template writes around that placeholder.
    framing_tokens: ClassVar[tuple[str, ...]] = ()  # The other special tokens that `placeholders` always needs.
    tokens_between_rows: ClassVar[int] = 0  # How many text tokens separate a tile's rows of image tokens.

    patch_size: int  # In pixels.
    merge_size: int
    mean: PerChannel = HALVES  # The tower's input is (byte / 255 - mean) / std.
    std: PerChannel = HALVES
    resample: int = BICUBIC

    @property
    def token_side(self) -> int:
        """The side of one image token's square, in pixels."""
        return self.patch_size * self.merge_size

    @property
    def max_tile_patches(self) -> int:
        raise NotImplementedError

    def resizes(self, original: ImageSize) -> list[ImageSize]:
        """The sizes that the image is resampled to, one after another."""
        raise NotImplementedError

    def placeholders(self, original: ImageSize) -> str:
        """The text that takes the place of the chat template's one `image_token`."""
        raise NotImplementedError

    def crops(self, original: ImageSize) -> list[tuple[int, int, int, int]]:
        """The (left, top, right, bottom) of the tiles that are cut from the resized image, in the prompt's order."""
        return [(0, 0, *self.resizes(original)[-1])]

    def overview_size(self, original: ImageSize) -> ImageSize | None:
        """The size of one more tile that follows the crops and shows the whole image, if there is such a tile."""
        return None

    def token_grids(self, original: ImageSize) -> list[ImageSize]:
        """Each tile's width and height in image tokens."""
        tiles = [ImageSize(right - left, bottom - top) for left, top, right, bottom in self.crops(original)]
        if overview := self.overview_size(original):
            tiles.append(overview)
        return [ImageSize(width // self.token_side, height // self.token_side) for width, height in tiles]

    def configured(self, processor_json: Json) -> Self:
        """A copy with the values that `processor_json` gives. Raises msgspec.ValidationError for a bad value."""
        config = msgspec.convert(processor_json, ProcessorConfig)
        given = {"mean": config.image_mean, "std": config.image_std, "resample": config.resample}
        if config.do_normalize is False:
            given |= {"mean": ZEROS, "std": ONES}
        fields = given | self._family_fields(config)
        return replace(self, **{name: value for name, value in fields.items() if value is not None})

    def _family_fields(self, config: ProcessorConfig) -> Json:
        """The values that `config` gives to the subclass's fields. None keeps a field's present value."""
        raise NotImplementedError


class Idefics3Preprocessing(CommonPreprocessing, frozen=True, kw_only=True):
    """SmolVLM and Idefics3 scale an image to a grid of square tiles, and add one tile that shows the whole image."""

    image_token: ClassVar[str] = "<image>"
    framing_tokens: ClassVar[tuple[str, ...]] = ("<fake_token_around_image>",)

    resample: int = LANCZOS
    tile_side: int
    longest_edge: int  # An image's longer side is scaled up or down to this many pixels.
    splits: bool = True  # False squeezes every image into one tile.

    @property
    def max_tile_patches(self) -> int:
        return (self.tile_side // self.patch_size) ** 2

    def resizes(self, original: ImageSize) -> list[ImageSize]:
        width, height = with_longer_side(original, self.longest_edge)
        if original.width >= original.height:
            scaled = ImageSize(width, max(1, height + height % 2))
        else:
            scaled = ImageSize(max(1, width + width % 2), height)
        sizes = [scaled]
        if max(scaled) > MAX_IDEFICS3_SIDE_PIXELS:
            sizes = [ImageSize(*(max(1, side) for side in with_longer_side(scaled, MAX_IDEFICS3_SIDE_PIXELS)))]
        if not self.splits:
            return [*sizes, ImageSize(self.tile_side, self.tile_side)]
        stretched = with_longer_side(sizes[-1], round_up(max(sizes[-1]), self.tile_side))
        return [*sizes, ImageSize(*(round_up(side, self.tile_side) for side in stretched))]

    def crops(self, original: ImageSize) -> list[tuple[int, int, int, int]]:
        width, height = self.resizes(original)[-1]
        side = self.tile_side
        return [(x, y, x + side, y + side) for y in range(0, height, side) for x in range(0, width, side)]

    def overview_size(self, original: ImageSize) -> ImageSize | None:
        return ImageSize(self.tile_side, self.tile_side) if len(self.crops(original)) > 1 else None

    def placeholders(self, original: ImageSize) -> str:
        separator = "<fake_token_around_image>"
        tile_tokens = self.image_token * (self.tile_side // self.token_side) ** 2
        whole_image = f"{separator}<global-img>{tile_tokens}{separator}"
        if not self.overview_size(original):
            return whole_image
        columns, rows = (side // self.tile_side for side in self.resizes(original)[-1])
        lines = [
            "".join(f"{separator}<row_{row}_col_{column}>{tile_tokens}" for column in range(1, columns + 1))
            for row in range(1, rows + 1)
        ]
        return "\n".join([*lines, "", whole_image])

    def _family_fields(self, config: ProcessorConfig) -> Json:
        return {"longest_edge": config.size_limits.longest_edge, "splits": config.do_image_splitting}


class QwenPreprocessing(CommonPreprocessing, frozen=True, kw_only=True):
    """Qwen3.5 and Qwen3-VL keep an image's own size, unless its area is outside two limits."""

    image_token: ClassVar[str] = "<|image_pad|>"
    template_form: ClassVar[str] = "<|vision_start|>{}<|vision_end|>"

    min_pixels: int = 1 << 16
    max_pixels: int = 1 << 24

    @property
    def max_tile_patches(self) -> int:
        min_tokens, max_tokens = (pixels / self.token_side**2 for pixels in (self.min_pixels, self.max_pixels))
        # Scaling up rounds both sides up, which adds at most one row and one column of tokens.
        scaled_up_tokens = min_tokens + math.sqrt(min_tokens * MAX_QWEN_ASPECT_RATIO) + math.sqrt(min_tokens) + 1
        # Scaling a very long image down leaves it one token wide, even if its share of `max_pixels` is narrower.
        thin_image_tokens = math.sqrt(max_tokens * MAX_QWEN_ASPECT_RATIO)
        return math.ceil(max(max_tokens, scaled_up_tokens, thin_image_tokens)) * self.merge_size**2

    def resizes(self, original: ImageSize) -> list[ImageSize]:
        # Qwen's processor refuses an image over MAX_QWEN_ASPECT_RATIO. We squeeze the image to that ratio instead.
        sides = [min(side, MAX_QWEN_ASPECT_RATIO * min(original)) for side in original]
        area = math.prod(sides)
        tokens_by_side = [round(side / self.token_side) for side in sides]
        rounded_area = math.prod(tokens_by_side) * self.token_side**2
        if rounded_area > self.max_pixels:
            shrink = math.sqrt(area / self.max_pixels)
            tokens_by_side = [max(1, math.floor(side / shrink / self.token_side)) for side in sides]
        elif rounded_area < self.min_pixels:
            grow = math.sqrt(self.min_pixels / area)
            tokens_by_side = [math.ceil(side * grow / self.token_side) for side in sides]
        return [ImageSize(*(count * self.token_side for count in tokens_by_side))]

    def placeholders(self, original: ImageSize) -> str:
        (grid,) = self.token_grids(original)
        return self.image_token * math.prod(grid)

    def _family_fields(self, config: ProcessorConfig) -> Json:
        return {
            "min_pixels": config.min_pixels or config.size_limits.shortest_edge,
            "max_pixels": config.max_pixels or config.size_limits.longest_edge,
        }


class Gemma4Preprocessing(CommonPreprocessing, frozen=True, kw_only=True):
    """Gemma 4 scales every image, up or down, to the largest size that has at most `max_tokens` image tokens."""

    image_token: ClassVar[str] = "<|image|>"
    framing_tokens: ClassVar[tuple[str, ...]] = ("<|image>", "<image|>")

    max_tokens: int = 280

    @property
    def max_tile_patches(self) -> int:
        return self.max_tokens * self.merge_size**2

    def resizes(self, original: ImageSize) -> list[ImageSize]:
        scale = math.sqrt(self.max_tokens * self.token_side**2 / math.prod(original))
        columns, rows = (math.floor(scale * side / self.token_side) for side in original)
        if not (columns and rows):  # The image is so long that it becomes a single row or column of tokens.
            length = min(max(original) // min(original), self.max_tokens)
            columns, rows = (length, 1) if columns else (1, length)
        return [ImageSize(columns * self.token_side, rows * self.token_side)]

    def placeholders(self, original: ImageSize) -> str:
        (grid,) = self.token_grids(original)
        return f"<|image>{self.image_token * math.prod(grid)}<image|>"

    def _family_fields(self, config: ProcessorConfig) -> Json:
        # Gemma's processor does not normalise. Its tower maps 0..1 to -1..1, and we do that here instead.
        return {"max_tokens": config.max_soft_tokens, "mean": HALVES, "std": HALVES}


class PixtralPreprocessing(CommonPreprocessing, frozen=True, kw_only=True):
    """Mistral 3 keeps an image's own size, unless a side is over `longest_edge`. A text token ends each row."""

    image_token: ClassVar[str] = "[IMG]"
    framing_tokens: ClassVar[tuple[str, ...]] = ("[IMG_BREAK]", "[IMG_END]")
    tokens_between_rows: ClassVar[int] = 1

    mean: PerChannel = (0.48145466, 0.4578275, 0.40821073)
    std: PerChannel = (0.26862954, 0.26130258, 0.27577711)
    longest_edge: int

    @property
    def max_tile_patches(self) -> int:
        return (round_up(self.longest_edge, self.token_side) // self.patch_size) ** 2

    def resizes(self, original: ImageSize) -> list[ImageSize]:
        shrink = max(1.0, max(original) / self.longest_edge)
        return [ImageSize(*(round_up(math.floor(side / shrink), self.token_side) for side in original))]

    def placeholders(self, original: ImageSize) -> str:
        ((columns, rows),) = self.token_grids(original)
        return "[IMG_BREAK]".join([self.image_token * columns] * rows) + "[IMG_END]"

    def _family_fields(self, config: ProcessorConfig) -> Json:
        return {"longest_edge": config.size_limits.longest_edge}


Preprocessing = Idefics3Preprocessing | QwenPreprocessing | Gemma4Preprocessing | PixtralPreprocessing


def read_preprocessing(tower: TowerSpec, config_json: Json, processor_json: Json) -> Preprocessing:
    """Keys that `processor_json` lacks get the values of the family's published models. Fine-tunes often lack all."""
    sizes: Json = {"patch_size": tower.patch_size, "merge_size": tower.merge_size}
    image_side: Any = (config_json.get("vision_config") or {}).get("image_size")
    match tower.family:
        case "idefics3":
            tile_side = processor_json.get("max_image_size", {}).get("longest_edge") or image_side
            default = Idefics3Preprocessing(**sizes, tile_side=int(tile_side), longest_edge=4 * int(tile_side))
            return default.configured(processor_json)
        case "qwen3_vl":
            qwen = QwenPreprocessing(**sizes).configured(processor_json)
            return replace(qwen, max_pixels=min(qwen.max_pixels, DEFAULT_MAX_PATCHES * tower.patch_size**2))
        case "gemma4":
            return Gemma4Preprocessing(**sizes).configured(processor_json)
        case "pixtral":
            return PixtralPreprocessing(**sizes, longest_edge=image_side or 1540).configured(processor_json)
    raise ValueError(f"there are no rules to resize images for {tower.family}")


def with_longer_side(size: ImageSize, length: int) -> ImageSize:
    """Scales a size so that its longer side has this length. The shorter side is rounded down, possibly to 0."""
    aspect_ratio = size.width / size.height
    if size.width >= size.height:
        return ImageSize(length, int(length / aspect_ratio))
    return ImageSize(int(length * aspect_ratio), length)


def round_up(length: int, unit: int) -> int:
    """The next multiple of `unit`, and at least `unit`."""
    return max(1, math.ceil(length / unit)) * unit
