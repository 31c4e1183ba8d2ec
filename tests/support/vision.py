"""A tiny Idefics3 checkpoint, prompts with images for it, and what transformers computes from them."""

import hashlib
import io
import json
from typing import NamedTuple

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from chairlift.engine.encoded import PromptImage, Tile
from tests.support.checkpoints import END, SHAPE, edit_json, randomise, save_tokenizer

IMAGE = END + 1
TILE_NAMES = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *TILE_NAMES]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)
TOWER = {
    "hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 3, "num_attention_heads": 2, "patch_size": 3,
    "image_size": 48,
}  # fmt: skip
TOKEN_PIXELS = 6  # The side of an image token, which is 2 x 2 patches.
COLOURS = {"image_mean": [0.48, 0.45, 0.4], "image_std": [0.27, 0.26, 0.28]}


def processor_fields(tower):
    """An image's longer side becomes two tiles."""
    tile_pixels = tower["image_size"]
    return COLOURS | {"size": {"longest_edge": 2 * tile_pixels}, "max_image_size": {"longest_edge": tile_pixels}}


def save_idefics3(folder, model_type="idefics3", tower=TOWER, **text_fields):
    torch.manual_seed(0)
    text_config = SHAPE | {"model_type": "llama", "pad_token_id": END} | text_fields
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=dict(tower), image_token_id=IMAGE, scale_factor=2
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model)
    embeddings = model.model.vision_model.embeddings
    embeddings.patch_embedding.weight.data.normal_(0, 0.2)
    embeddings.position_embedding.weight.data.normal_(0, 1)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor_fields(tower)))
    return folder


class ImagePrompt(NamedTuple):
    tokens: list
    images: list
    pixel_values: torch.Tensor  # [1, tiles, colours, height, width], from transformers' processor


def image_prompt(*parts, tower=TOWER):
    """Each part is a list of token ids, or an image's file. One text token follows each of an image's tiles."""
    processor = transformers.Idefics3ImageProcessorPil(**processor_fields(tower))
    side = tower["image_size"] // TOKEN_PIXELS
    tokens, images, pixels = [], [], []
    for part in parts:
        if isinstance(part, list):
            tokens += part
            continue
        pixels.append(processor([Image.open(io.BytesIO(part))], return_tensors="pt").pixel_values[0])
        tiles = []
        for _ in pixels[-1]:
            tiles.append(Tile(start=len(tokens), rows=side, columns=side, row_stride=side))
            tokens += [*[IMAGE] * side**2, IMAGE + 1]
        images.append(PromptImage(hashlib.sha256(part).digest(), part, tiles))
    return ImagePrompt(tokens, images, torch.cat(pixels)[None])


def load_image_reference(model):
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)


@torch.no_grad()
def image_error(reference, prompt, pixel_values, output, logprobs):
    """The largest difference between these log-probabilities of the output and transformers'."""
    logits = reference(torch.tensor([prompt + output[:-1]]), pixel_values=pixel_values).logits[0, len(prompt) - 1 :]
    return float((logits.log_softmax(-1)[range(len(output)), output] - torch.tensor(logprobs)).abs().max())
