"""Tiny checkpoints, saved by transformers, and what transformers computes from them."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

START, END = 256, 257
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
NEWER = {
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3-moe-normalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True, "dtype": torch.bfloat16}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"head_dim": 256}),
    "qwen3.5-moe": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 96}),
    "gemma4-large": ("gemma4_text", GEMMA | {
        "hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1,
    }),
    "gemma4-small": ("gemma4_text", GEMMA | {
        "hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 300, "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"], "num_kv_shared_layers": 1,
        "use_double_wide_mlp": True,
    }),
}  # fmt: skip

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def save_checkpoint(folder, family, dtype=torch.float32, shard=None, **fields):
    """Default random weights are so small that a wrong RoPE hardly shows. These make every part matter."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **SHAPE | fields))
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.normal_(float("norm" in name) * float(parameter.data.mean()), 0.3)
            if "A_log" in name:  # A memory of some tens of tokens.
                parameter.data -= 3
        else:
            parameter.data.normal_(0, 1.5 / parameter.shape[-1] ** 0.5)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard or "1GB")
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, vocab_size=0):
    """Token b is the byte b, and two special tokens follow. Then come as many words as `vocab_size` asks for."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    vocab |= {"<s>": START, "</s>": END} | {f"w{token}": token for token in range(END + 1, vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", START)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def edit_json(path, remove=(), **fields):
    old = json.loads(path.read_text())
    path.write_text(json.dumps({name: value for name, value in old.items() if name not in remove} | fields))


def load_reference(model, dtype=torch.float32, device="cpu"):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, attn_implementation="eager").to(device)


@torch.no_grad()
def reference_logprobs(reference, prompt, output):
    """[len(output), vocabulary]: the distribution from which each output token was drawn."""
    logits = reference(torch.tensor([prompt + output[:-1]], device=reference.device)).logits[0, len(prompt) - 1 :]
    return logits.float().log_softmax(-1).cpu()


def errors(reference, prompt, output, logprobs):
    """How far the log-probabilities are off at most, and how far any output token is from being the likeliest."""
    expected = reference_logprobs(reference, prompt, output)
    chosen = expected[range(len(output)), output]
    return float((chosen - torch.tensor(logprobs)).abs().max()), float((expected.max(-1).values - chosen).max())
