"""Tiny checkpoints of Qwen3-VL, Qwen3.5, Gemma 4 and Mistral 3 with their towers, and transformers' inputs for them."""

import hashlib
import io
import json
from typing import NamedTuple

import numpy
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from chairlift.engine.encoded import PromptImage, Tile
from tests.support.checkpoints import (
    DELTA_NET,
    END,
    EXPERTS,
    SHAPE,
    TINY_MODELS,
    edit_json,
    edit_tensors,
    randomise,
    save_tokenizer,
)
from tests.support.pictures import saved

IMAGE_START, IMAGE, IMAGE_END = range(END + 1, END + 4)  # Mistral's token between rows takes the id of IMAGE_START.
# By the kind of tower: the texts of the three tokens above, and what a chat template writes for an image.
TOKENS = {
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>"],
    "mistral3": ["[IMG_BREAK]", "[IMG]", "[IMG_END]"],
}
MARKERS = {"qwen": "".join(TOKENS["qwen"]), "gemma4": "<|image|>", "mistral3": "[IMG]"}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}
# By the kind of tower: transformers' class of image processor, and its fields.
PROCESSORS = {
    "qwen": ("Qwen2VLImageProcessor", COLOURS | {
        "patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 64, "longest_edge": 6400},
    }),
    "gemma4": ("Gemma4ImageProcessor", {"patch_size": 4, "max_soft_tokens": 70}),
    "mistral3": ("PixtralImageProcessor", COLOURS | {"patch_size": 4, "size": {"longest_edge": 80}}),
}  # fmt: skip

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 49}
QWEN3_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
GEMMA_TOWER = TOWER | {
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16,
    "position_embedding_size": 640,
}  # fmt: skip
PIXTRAL_TOWER = TOWER | {"model_type": "pixtral", "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 80}
# A low base makes every pair turn, so that a pair that follows the wrong axis changes the result.
MROPE = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [7, 5, 4]}}
QWEN3_5 = DELTA_NET | MROPE | {"head_dim": 128}
# A model type of transformers, the text model's fields that differ from SHAPE, and the tower's fields.
VISION_MODELS = {
    "qwen3-vl": ("qwen3_vl", MROPE | {"num_hidden_layers": 3}, QWEN3_VL_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", EXPERTS | MROPE | {"num_hidden_layers": 3}, QWEN3_VL_TOWER),
    "qwen3.5": ("qwen3_5", QWEN3_5, QWEN_TOWER | {"hidden_size": 144, "num_heads": 2}),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 96}, QWEN_TOWER),
    "gemma4-large": (
        "gemma4", TINY_MODELS["gemma4-large"][1] | {"use_bidirectional_attention": "vision"},
        GEMMA_TOWER | {"standardize": True},
    ),
    "gemma4-small": ("gemma4", TINY_MODELS["gemma4-small"][1], GEMMA_TOWER | {"use_clipped_linears": True}),
    "ministral3": (
        "mistral3", TINY_MODELS["ministral3"][1] | {"model_type": "ministral3"}, PIXTRAL_TOWER | {"hidden_act": "silu"}
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 16}, PIXTRAL_TOWER | {"hidden_act": "gelu"}),
}  # fmt: skip


def kind_of(model_type):
    return "qwen" if model_type.startswith("qwen") else model_type


def save_vision_model(name, folder, tower_fields=None, **outer_fields):
    model_type, text_fields, default_tower = VISION_MODELS[name]
    kind = kind_of(model_type)
    token_ids = {
        "qwen": {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END},
        "gemma4": {"image_token_id": IMAGE, "boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END},
        "mistral3": {"image_token_index": IMAGE, "multimodal_projector_bias": name == "mistral3"},
    }
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=json.loads(json.dumps(SHAPE | text_fields)),  # transformers changes the nested dicts.
        vision_config=default_tower | (tower_fields or {}),
        **token_ids[kind] | outer_fields,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    randomise_tower(model)
    model.save_pretrained(folder)
    if model_type == "qwen3_vl_moe":  # The published experts are transposed, and llama.cpp's converter expects that.
        edit_tensors(folder, lambda old: old | {name: old[name].mT.contiguous() for name in old if ".experts." in name})
    save_processor(folder, kind)
    return folder


def randomise_tower(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 3:  # The convolution that embeds a patch.
            tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5)
        elif "pos_embed" in name or "position_embedding_table" in name or name.endswith("std_bias"):
            tensor.normal_(0, 1)
        elif name.endswith(("_min", "_max")):  # Each limit cuts off some tenth of the values.
            tensor.uniform_(1.0, 2.0).mul_(1 if name.endswith("_max") else -1)
        elif name.endswith("std_scale"):
            tensor.uniform_(0.5, 1.5)
        elif "vision_tower" in name and name.endswith("q_norm.weight"):  # Gemma does not scale its scores down.
            tensor.mul_(0.4)


def save_processor(folder, kind):
    save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS[kind])
    tokenizer.save(str(folder / "tokenizer.json"))
    named_tokens = zip(["boi_token", "image_token", "eoi_token"], TOKENS[kind], strict=True) if kind == "gemma4" else ()
    edit_json(
        folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("MARKER", MARKERS[kind]), **dict(named_tokens)
    )
    image_processor(kind).save_pretrained(folder)
    if kind == "mistral3":
        (folder / "processor_config.json").write_text(json.dumps({"patch_size": 4, "spatial_merge_size": 2}))


def image_processor(kind, **changed_fields):
    name, fields = PROCESSORS[kind]
    return getattr(transformers, f"{name}Pil")(**fields | changed_fields)


class ImagePrompt(NamedTuple):
    tokens: list
    images: list  # For our engine.
    inputs: dict  # For transformers' model.


def picture_file(width, height):
    """Blotches of colour, so that neighbouring patches differ after any resizing."""
    blotches = numpy.random.default_rng([width, height]).integers(256, size=(height // 3 + 1, width // 3 + 1, 3))
    return saved(Image.fromarray(blotches.astype(numpy.uint8)).resize((width, height)))


def image_prompt(name, *parts, **processor_fields):
    """Each part is a list of token ids, or an image's file. transformers' image processor decides each image's size.

    transformers' whole processors need torchvision for videos, so this function writes the placeholders as they would.
    """
    kind = kind_of(VISION_MODELS[name][0])
    pictures = [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]
    options = {"patch_size": 8} if kind == "mistral3" else {}  # Mistral's processor passes the side of a token.
    inputs = dict(image_processor(kind, **processor_fields)(pictures, return_tensors="pt", **options))
    inputs.pop("num_soft_tokens_per_image", None)
    grids = iter(token_grids(kind, inputs).tolist())
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        rows, columns = next(grids)
        if kind == "mistral3":
            tile = Tile(len(tokens), rows, columns, row_stride=columns + 1)
            tokens += [*(([IMAGE] * columns + [IMAGE_START]) * rows)[:-1], IMAGE_END]
        else:
            tile = Tile(len(tokens) + 1, rows, columns, row_stride=columns)
            tokens += [IMAGE_START, *[IMAGE] * (rows * columns), IMAGE_END]
        images.append(PromptImage(hashlib.sha256(part).digest(), part, [tile]))
    return ImagePrompt(tokens, images, inputs)


def token_grids(kind, inputs):
    """[images, 2]: each image's rows and columns of tokens."""
    if kind == "qwen":
        return inputs["image_grid_thw"][:, 1:] // 2
    if kind == "gemma4":
        return (inputs["image_position_ids"].amax(1).flip(1) + 1) // 3
    return torch.as_tensor(inputs["image_sizes"]) // 8


def load_vision_reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


@torch.no_grad()
def vision_error(reference, prompt, output, logprobs):
    """The largest difference between these log-probabilities of the output and transformers'."""
    tokens = torch.tensor([prompt.tokens + output[:-1]])
    token_types = {} if reference.config.model_type == "mistral3" else {"mm_token_type_ids": (tokens == IMAGE).int()}
    logits = reference(tokens, **prompt.inputs, **token_types).logits[0, len(prompt.tokens) - 1 :]
    return float((logits.log_softmax(-1)[range(len(output)), output] - torch.tensor(logprobs)).abs().max())
