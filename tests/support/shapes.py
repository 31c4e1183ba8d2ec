"""Published models' shapes, and checkpoints of random weights in them."""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import END, START, save_tokenizer

FIELDS = (
    "model_type", "num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim",
    "intermediate_size", "vocab_size", "tie_word_embeddings",
)  # fmt: skip
SHAPES = {
    name: dict(zip(FIELDS, values, strict=True))
    for name, values in {
        "qwen3-0.6b": ("qwen3", 28, 1024, 16, 8, 128, 3072, 151_936, True),
        "llama-3.2-1b": ("llama", 16, 2048, 32, 8, 64, 8192, 128_256, True),
        "llama-3.1-8b": ("llama", 32, 4096, 32, 8, 128, 14_336, 128_256, False),
        "toy": ("qwen3", 2, 64, 4, 2, 32, 128, 512, True),
    }.items()
}
SHARD_BYTES = 1 << 30


def save_random(folder, shape, device="cpu", **fields):
    """Writes a shard at a time, so that no whole model is ever in memory."""
    defaults = {"max_position_embeddings": 16_384, "dtype": "bfloat16", "bos_token_id": START, "eos_token_id": END}
    config = transformers.AutoConfig.for_model(**defaults | SHAPES[shape] | fields)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_tokenizer(folder, config.vocab_size)

    torch.manual_seed(0)
    parameters, shard, files = list(model.named_parameters()), {}, {}
    for index, (name, meta) in enumerate(parameters, 1):
        values = torch.randn(meta.shape, dtype=torch.bfloat16, device=device)
        shard[name] = (values * meta.shape[-1] ** -0.5 if meta.dim() > 1 else 1 + 0.1 * values).cpu()
        if index == len(parameters) or sum(tensor.nbytes for tensor in shard.values()) > SHARD_BYTES:
            save_file(shard, folder / f"part-{index}.safetensors", {"format": "pt"})
            files, shard = files | dict.fromkeys(shard, f"part-{index}.safetensors"), {}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
