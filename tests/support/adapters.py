"""LoRA adapters that peft has saved, and what peft computes with them."""

import peft
import torch

from tests.support.checkpoints import load_reference

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]


def save_adapter(base, folder, seed=0, **config):
    add_adapter(load_reference(base), seed, **config).save_pretrained(folder)
    return folder


def add_adapter(reference, seed=0, **config):
    """A new adapter's B is zero. These are about as large as the weights that they are added to."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 12, "target_modules": DENSE, "task_type": "CAUSAL_LM"} | config)
    model = peft.get_peft_model(reference, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.5 / parameter.shape[-1] ** 0.5)
    return model


def with_adapter(reference, folder):
    """It changes `reference`."""
    return peft.PeftModel.from_pretrained(reference, folder).eval()
