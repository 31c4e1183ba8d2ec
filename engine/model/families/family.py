"""What the file of each family provides."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families.fields import Fields, read_activation

# Multimodal checkpoints nest the text model, and some exports nest it more than once.
NESTING = re.compile(r"^(model\.)?(language_model\.)+(model\.)?")
# The modules beside the text model: draft heads, and the encoders of images and sound. No text token passes them.
NOT_TEXT_MODEL = re.compile(
    r"(model\.)?(mtp|visual|vision_tower|vision_embedder|audio_tower|embed_vision|embed_audio|multi_modal_projector)\."
)
INDEX = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True, kw_only=True)
class Family:
    defaults: Fields  # transformers' values for the fields that config.json may leave out.
    describe_model: Callable[[Fields], Fields] = read_activation  # Gives the family's own fields of `ModelConfig`.
    describe_layer: Callable[[Fields, int], Layer]
    # From our names, which the code in `layers/` asks for, to those in a Hugging Face checkpoint. A `*` stands for the
    # index of a layer or an expert. An entry covers the tensor of that name, or its `.weight` and its `.bias`.
    tensor_names: dict[str, str]
    prefix: str = "model."  # Of the stored names, apart from the head's.
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # Those that config.json may list.
    transposed_experts: bool = False  # Unless quantized, their matrices are stored as [experts, inputs, outputs].

    def stored_name(self, name: str) -> str:
        """The name in a Hugging Face checkpoint of the tensor that we call `name`. Without an entry, it is ours."""
        pattern = INDEX.sub("*", name)
        if pattern in self.tensor_names:
            stored = self.tensor_names[pattern]
        else:
            module, _, parameter = pattern.rpartition(".")
            stored = f"{self.tensor_names.get(module, module)}.{parameter}"
        for index in INDEX.findall(name):
            stored = stored.replace("*", index, 1)
        return stored
