"""Describes a model family, such as Llama: how to read its config.json, and what its tensors are named."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from chairlift.engine.model.config import Layer
from chairlift.engine.model.families.fields import Fields, read_activation

# The prefix that a multimodal checkpoint adds to its text model's tensor names. Some exports repeat the prefix.
NESTING = re.compile(r"^(model\.)?(language_model\.|text_model\.)+(model\.)?")
# Modules that are no part of the decoder: multi-token prediction heads, and the encoders of images and sound.
NOT_TEXT_MODEL = re.compile(
    r"(model\.)?(mtp|visual|vision_tower|vision_model|vision_embedder|embed_vision|multi_modal_projector|connector"
    r"|audio_tower|embed_audio)\."
)
INDEX_IN_NAME = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True, kw_only=True)
class TensorNaming:
    """How a Hugging Face checkpoint stores a decoder's or a vision tower's tensors."""

    # Maps the tensor names that `layers/` asks for to the names in a Hugging Face checkpoint. A `*` stands for the
    # index of a layer or an expert. An entry covers the tensor of that name, or its `.weight` and its `.bias`.
    tensor_names: dict[str, str]
    prefix: str = "model."  # The start of every stored name but the LM head's.
    transposed_experts: bool = False  # Unquantized experts may be stored as [experts, inputs, outputs].

    def stored_name(self, name: str) -> str:
        """Translate a tensor's name to the Hugging Face checkpoint's. A name that has no entry is unchanged."""
        pattern = INDEX_IN_NAME.sub("*", name)
        if pattern in self.tensor_names:
            stored = self.tensor_names[pattern]
        else:
            module, _, parameter = pattern.rpartition(".")
            stored = f"{self.tensor_names.get(module, module)}.{parameter}"
        for index in INDEX_IN_NAME.findall(name):
            stored = stored.replace("*", index, 1)
        return stored


@dataclass(frozen=True, kw_only=True)
class PartNaming(TensorNaming):
    """The naming of a part beside the decoder: a vision tower or a draft head. Its names omit a leading `model.`."""

    modules: tuple[str, ...]  # Every stored name of the part starts with one of these.
    prefix: str = ""

    def own_name(self, key: str) -> str | None:
        """A stored tensor's name in the form that `tensor_names` has. None if the tensor belongs to another part."""
        name = NESTING.sub("", key).removeprefix("model.")
        return name if name.startswith(self.modules) else None


@dataclass(frozen=True, kw_only=True)
class Family(TensorNaming):
    defaults: Fields  # The defaults that the transformers library uses for fields that config.json leaves out.
    describe_model: Callable[[Fields], Fields] = read_activation  # From config.json to extra `ModelConfig` fields.
    describe_layer: Callable[[Fields, int], Layer]
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")  # The types that config.json may list.
