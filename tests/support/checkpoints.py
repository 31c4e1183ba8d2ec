"""Tiny checkpoints, saved by transformers, and what transformers computes from them."""

import json
import math

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

START = 256
END = 257
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPE = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 1024, "bos_token_id": START, "eos_token_id": END,
}  # fmt: skip

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "head_dim": 32}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"], "head_dim": 32, "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 24,
}  # fmt: skip
GEMMA = {"head_dim": 16, "global_head_dim": 32, "sliding_window": 20, "final_logit_softcapping": 3.0}
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 64}
MINISTRAL3_ROPE = YARN | {
    "original_max_position_embeddings": 32, "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}  # fmt: skip
GEMMA_LARGE = GEMMA | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
# Every family and kind of layer, as a model type of transformers and the fields that differ from SHAPE.
TINY_MODELS = {
    "llama-tied-bf16": ("llama", {"tie_word_embeddings": True, "dtype": torch.bfloat16}),
    "llama-3-sharded": ("llama", {"rope_parameters": LLAMA3_ROPE, "shard": "100KB"}),
    "llama-linear-rope-biases": ("llama", {
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}, "attention_bias": True,
        "mlp_bias": True,
    }),
    "llama-groups-of-3-fp16": ("llama", {"hidden_size": 72, "num_attention_heads": 6, "dtype": torch.float16}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "mistral-window-in-one-layer": ("mistral", {
        "sliding_window": 20, "head_dim": 16, "layer_types": ["full_attention", "sliding_attention"],
    }),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "ministral": ("ministral", {
        "sliding_window": 20, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"],
    }),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": MINISTRAL3_ROPE}),
    "qwen2-groups-of-7": ("qwen2", {"hidden_size": 112, "num_attention_heads": 7, "num_key_value_heads": 1}),
    "qwen2-window-in-one-layer": ("qwen2", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3-wide-heads": ("qwen3", {"head_dim": 48}),
    "qwen3-yarn": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-moe-normalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "dtype": torch.bfloat16}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"head_dim": 256}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma4-large": ("gemma4_text", GEMMA_LARGE),
    "gemma4-small": ("gemma4_text", GEMMA | {
        "hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 300, "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"], "num_kv_shared_layers": 1,
        "use_double_wide_mlp": True,
    }),
    "gemma4-moe": ("gemma4_text", GEMMA_LARGE | {
        "enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 40,
    }),
    "gemma4-unified": ("gemma4_unified_text", GEMMA_LARGE),
    "gpt-oss": ("gpt_oss", {
        "head_dim": 32, "sliding_window": 20, "num_local_experts": 6, "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    }),
}  # fmt: skip

FP8_TILE = (16, 8)
FP8_CONFIGS = {
    "block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": FP8_TILE},
    "tensor": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}},
    },
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def save_tiny_model(name, folder):
    model_type, fields = TINY_MODELS[name]
    return save_checkpoint(folder, model_type, **fields)


def save_checkpoint(folder, family, dtype=torch.float32, shard=None, seed=0, **fields):
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | fields))
    randomise(model)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    save_tokenizer(folder)
    return folder


def randomise(model):
    """Default random weights are so small that a wrong RoPE hardly shows. These make every part matter."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            mean = float(parameter.data.mean()) if "norm" in name or name.endswith("scale") else 0.0
            parameter.data.normal_(mean, 0.3)
            if "A_log" in name:  # A memory of some tens of tokens.
                parameter.data -= 3
            if "sinks" in name:  # As much weight as some tens of tokens.
                parameter.data.normal_(4, 1.5)
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
            if name.endswith("gate_up_proj_bias"):  # Some pass the limit of gpt-oss's activation.
                parameter.data[:, ::13].normal_(0, 7)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def save_tokenizer(folder, vocab_size=0):
    """Token b is the byte b, and two special tokens follow. Then come as many words as `vocab_size` asks for."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    vocab |= {"<s>": START, "</s>": END} | {f"w{token}": token for token in range(END + 1, vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_json(path, remove=(), **fields):
    old = json.loads(path.read_text())
    path.write_text(json.dumps({name: value for name, value in old.items() if name not in remove} | fields))


def edit_tensors(folder, edit):
    """`edit` is given the tensors by name, and returns those to store."""
    replace_tensors(folder, edit(load_file(folder / "model.safetensors")))


def replace_tensors(folder, tensors):
    """By a rename, since the tensors, or a model that is in use, may be mapped from the old file."""
    save_file(tensors, folder / "next", {"format": "pt"})
    (folder / "next").replace(folder / "model.safetensors")


def round_to_fp8(folder, strategy, kept=()):
    """Rewrite the checkpoint as a publisher would. Returns transformers' model of exactly those rounded weights.

    `strategy` is a key of FP8_CONFIGS. A matrix stays as it is if its name contains one of `kept`.
    """
    kept = ["in_proj_a.", "in_proj_b.", *kept]
    scale_suffix = "_scale" if strategy == "channel" else "_scale_inv"
    stored = load_file(folder / "model.safetensors")
    dequantized = dict(stored)
    for name, weight in list(stored.items()):
        if weight.dim() < 2 or "proj" not in name or any(part in name for part in kept):
            continue
        *experts, rows, inputs = weight.shape
        tile_rows, tile_inputs = {"block": FP8_TILE, "channel": (1, inputs), "tensor": (rows, inputs)}[strategy]
        tiles = (*experts, math.ceil(rows / tile_rows), math.ceil(inputs / tile_inputs))
        scales = weight.abs().max().float() / 448 * (1 + 3 * torch.rand(tiles))
        spread = scales.repeat_interleave(tile_rows, -2).repeat_interleave(tile_inputs, -1)[..., :rows, :inputs]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + scale_suffix] = scales
        if strategy == "tensor":  # As Mistral stores them: numbers without a shape.
            stored[name + scale_suffix] = scales.squeeze()
            stored[name.replace(".weight", ".activation_scale")] = torch.tensor(1.0)
        dequantized[name] = stored[name].float() * spread
    replace_tensors(folder, dequantized)
    reference = load_reference(folder)
    replace_tensors(folder, stored)
    edit_json(folder / "config.json", quantization_config=FP8_CONFIGS[strategy])
    return reference


def load_reference(model, dtype=torch.float32, device="cpu"):
    has_text_class = transformers.AutoConfig.from_pretrained(model).model_type != "mistral3"
    loader = transformers.AutoModelForCausalLM if has_text_class else transformers.AutoModelForImageTextToText
    return loader.from_pretrained(model, dtype=dtype, attn_implementation="eager").to(device)


@torch.no_grad()
def reference_logprobs(reference, prompt, output):
    """[len(output), vocabulary]: the distribution from which each output token was drawn."""
    logits = reference(torch.tensor([prompt + output[:-1]], device=reference.device)).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1).cpu()


def errors(reference, prompt, output, logprobs):
    """How far the log-probabilities are off at most, and how far any output token is from being the likeliest."""
    expected = reference_logprobs(reference, prompt, output)
    chosen = expected[range(len(output)), output]
    logprob_error = (chosen - torch.tensor(logprobs)).abs().max()
    distance_from_best = (expected.max(-1).values - chosen).max()
    return float(logprob_error), float(distance_from_best)
