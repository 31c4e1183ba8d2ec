"""The models of the engine cases: random weights at published shapes, saved when a case first needs them."""

import tempfile
from pathlib import Path

from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.gpu_check.card import sized
from tests.measure.lora import save_random_adapter
from tests.support.shapes import SHAPES, save_random

QWEN3_30B_LAYER = {
    "hidden_size": 2048,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
TOY_EXPERTS = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHORTENED = {  # The widths of published models, with fewer layers. Each is a shape, and the fields that differ from it.
    "qwen3-30b-a3b-4-layers": sized(
        ("qwen3-moe-small", QWEN3_30B_LAYER | {"num_hidden_layers": 4}), toy=("toy", TOY_EXPERTS)
    ),
    "llama-3.2-1b-2-layers": sized(("llama-3.2-1b", {"num_hidden_layers": 2}), toy=("toy", {"num_hidden_layers": 1})),
}


def shape_of(name):
    return SHAPES[sized(name, toy="toy")]


def saved_model(context, name):
    shape, fields = SHORTENED.get(name, (sized(name, toy="toy"), {}))

    def save(folder):
        folder.mkdir()
        save_random(folder, shape, context.card.device.where, **fields)

    return saved_once(context.scratch / name, save)


def saved_adapter(model, index):
    config = read_checkpoint(model).config
    return saved_once(model.with_name(f"{model.name}-adapter-{index}"), lambda new: save_random_adapter(config, new))


def saved_once(folder, save):
    """The folder gets its name only when it is complete, since its writer may be killed."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
            unfinished = Path(parent, folder.name)
            save(unfinished)
            unfinished.rename(folder)
    return folder
