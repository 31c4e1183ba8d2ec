"""Tiny checkpoints of every family that has a vision tower, and transformers' inputs for them."""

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
from tests.support.engines import random_prompt
from tests.support.pictures import saved

IMAGE_START, IMAGE, IMAGE_END = range(END + 1, END + 4)  # Mistral's token between rows takes the id of IMAGE_START.
# By the kind of tower: the texts of the three tokens above, and what a chat template writes for an image.
TOKENS = {
    "qwen": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    "gemma4": ["<|image>", "<|image|>", "<image|>"],
    "mistral3": ["[IMG_BREAK]", "[IMG]", "[IMG_END]"],
    "idefics3": ["<global-img>", "<image>", "<fake_token_around_image>"],
}
MARKERS = {"qwen": "".join(TOKENS["qwen"]), "gemma4": "<|image|>", "mistral3": "[IMG]", "idefics3": "<image>"}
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
    "idefics3": ("Idefics3ImageProcessor", COLOURS | {
        "size": {"longest_edge": 68}, "max_image_size": {"longest_edge": 34},
    }),
}  # fmt: skip

TOWER = {"hidden_size": 64, "intermediate_size": 96, "patch_size": 4}
QWEN_TOWER = TOWER | {"depth": 3, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 49}
QWEN3_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
GEMMA_TOWER = TOWER | {
    "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16,
    "position_embedding_size": 640,
}  # fmt: skip
PIXTRAL_TOWER = TOWER | {"model_type": "pixtral", "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 80}
# As in SmolVLM's 2.2B models, a tile's side is not a whole number of patches, so its last pixels are not seen.
SIGLIP_TOWER = TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 34}
SIGLIP_TILE_SIDE = 4  # In image tokens.
# As in the large towers of Qwen and Gemma, a head has 72 elements, and the MLP's width is an odd multiple of 16.
LARGE_TOWER = {"hidden_size": 288, "intermediate_size": 112}
# A low base makes every pair turn, so that a pair that follows the wrong axis changes the result.
MROPE = {"head_dim": 32, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [7, 5, 4]}}
QWEN3_5 = DELTA_NET | MROPE | {"head_dim": 128}
# Several sliding layers and the published, mild cap on logits let a mask that is wrong by one token show.
GEMMA_WHOLE_IMAGES = {"use_bidirectional_attention": "vision", "num_hidden_layers": 4, "final_logit_softcapping": 30.0}
# A model type of transformers, the text model's fields that differ from SHAPE, and the tower's fields.
VISION_MODELS = {
    "qwen3-vl": ("qwen3_vl", MROPE | {"num_hidden_layers": 3}, QWEN3_VL_TOWER),
    "qwen3-vl-moe": ("qwen3_vl_moe", EXPERTS | MROPE | {"num_hidden_layers": 3}, QWEN3_VL_TOWER),
    "qwen3.5": ("qwen3_5", QWEN3_5, QWEN_TOWER | LARGE_TOWER | {"num_heads": 4}),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 96}, QWEN_TOWER),
    "gemma4-large": (
        "gemma4", TINY_MODELS["gemma4-large"][1] | GEMMA_WHOLE_IMAGES,
        GEMMA_TOWER | LARGE_TOWER | {"head_dim": 72, "standardize": True},
    ),
    "gemma4-small": ("gemma4", TINY_MODELS["gemma4-small"][1], GEMMA_TOWER | {"use_clipped_linears": True}),
    "ministral3": (
        "mistral3", TINY_MODELS["ministral3"][1] | {"model_type": "ministral3"}, PIXTRAL_TOWER | {"hidden_act": "silu"}
    ),
    "mistral3": ("mistral3", {"model_type": "mistral", "head_dim": 16}, PIXTRAL_TOWER | {"hidden_act": "gelu"}),
    "idefics3": ("idefics3", {"model_type": "llama", "pad_token_id": END}, SIGLIP_TOWER),
    "smolvlm2": ("smolvlm", {"model_type": "llama", "pad_token_id": END}, SIGLIP_TOWER),
}  # fmt: skip


def kind_of(model_type):
    return "qwen" if model_type.startswith("qwen") else model_type.replace("smolvlm", "idefics3")


def save_vision_model(name, folder, tower_fields=None, **outer_fields):
    model_type, text_fields, default_tower = VISION_MODELS[name]
    kind = kind_of(model_type)
    token_ids = {
        "qwen": {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END},
        "gemma4": {"image_token_id": IMAGE, "boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END},
        "mistral3": {"image_token_index": IMAGE, "multimodal_projector_bias": name == "mistral3"},
        "idefics3": {"image_token_id": IMAGE, "scale_factor": 2},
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
    spell_config_as_published(folder / "config.json", model_type)
    save_processor(folder, kind)
    return folder


def spell_config_as_published(path, model_type):
    """The published configs were written by older versions of transformers, which spelled some fields differently."""
    config = json.loads(path.read_text())
    text, tower = config["text_config"], config["vision_config"]
    if model_type.startswith("qwen"):
        tower.pop("rope_parameters", None)
        tower |= {"model_type": model_type, "deepstack_visual_indexes": tower.get("deepstack_visual_indexes", [])}
        text["rope_parameters"]["mrope_interleaved"] = True
    if model_type.startswith("qwen3_vl"):
        text["rope_scaling"] = text.pop("rope_parameters")
        text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    if model_type == "gemma4":
        tower["rope_parameters"]["rope_type"] = "default"
        tower |= {"default_output_length": 280, "global_head_dim": tower["head_dim"]}
    if model_type == "mistral3":
        tower["rope_theta"] = tower.pop("rope_parameters")["rope_theta"]
    path.write_text(json.dumps(config))


def randomise_tower(model):
    for name, tensor in model.state_dict().items():
        if tensor.dim() > 3:  # The convolution that embeds a patch.
            tensor.normal_(0, 1.5 / tensor[0].numel() ** 0.5)
        elif "pos_embed" in name or "position_embedding" in name or name.endswith("std_bias"):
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
    options |= {"return_row_col_info": True} if kind == "idefics3" else {}
    inputs = dict(image_processor(kind, **processor_fields)(pictures, return_tensors="pt", **options))
    inputs.pop("num_soft_tokens_per_image", None)
    grids = iter(token_grids(kind, inputs).tolist())
    inputs = {name: value for name, value in inputs.items() if name not in ("rows", "cols")}
    tokens, images = [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        rows, columns = next(grids)
        if kind == "mistral3":
            tiles = [Tile(len(tokens), rows, columns, row_stride=columns + 1)]
            tokens += [*(([IMAGE] * columns + [IMAGE_START]) * rows)[:-1], IMAGE_END]
        else:
            # Idefics3 has a grid of square tiles, and one more that shows the whole image.
            shapes = [(SIGLIP_TILE_SIDE,) * 2] * (rows * columns + 1) if kind == "idefics3" else [(rows, columns)]
            tiles = []
            for rows, columns in shapes:
                tiles.append(Tile(len(tokens) + 1, rows, columns, row_stride=columns))
                tokens += [IMAGE_START, *[IMAGE] * (rows * columns), IMAGE_END]
        images.append(PromptImage(hashlib.sha256(part).digest(), part, tiles))
    return ImagePrompt(tokens, images, inputs)


def token_grids(kind, inputs):
    """[images, 2]: each image's rows and columns of tokens, or for Idefics3, of tiles."""
    if kind == "idefics3":
        return torch.stack([torch.as_tensor(inputs[name]).flatten() for name in ("rows", "cols")], dim=1)
    if kind == "qwen":
        return inputs["image_grid_thw"][:, 1:] // 2
    if kind == "gemma4":
        return (inputs["image_position_ids"].amax(1).flip(1) + 1) // 3
    return torch.as_tensor(inputs["image_sizes"]) // 8


def load_vision_reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


@torch.no_grad()
def vision_error(reference, prompt, answer):
    """The largest difference between the answer's log-probabilities and transformers'."""
    output, logprobs = answer.tokens, answer.logprobs
    tokens = torch.tensor([prompt.tokens + output[:-1]])
    needs_token_types = kind_of(reference.config.model_type) in ("qwen", "gemma4")
    token_types = {"mm_token_type_ids": (tokens == IMAGE).int()} if needs_token_types else {}
    logits = reference(tokens, **prompt.inputs, **token_types).logits[0, len(prompt.tokens) - 1 :]
    return float((logits.log_softmax(-1)[range(len(output)), output] - torch.tensor(logprobs)).abs().max())


WIDE = picture_file(100, 41)
TALL = picture_file(30, 77)
THIN = picture_file(70, 8)  # One row of tokens, in the families that keep an image's size.
TOLERANCE = 0.02


def three_images(name):
    return image_prompt(name, random_prompt(5), WIDE, random_prompt(30, 1), TALL, THIN, random_prompt(9, 2))


def ask(engine, *prompts, **options):
    options = {"logit_bias": {IMAGE: -100}} | options  # transformers takes a generated placeholder for an image's.
    return engine.finish(*[engine.add(each.tokens, images=each.images, **options) for each in prompts])
