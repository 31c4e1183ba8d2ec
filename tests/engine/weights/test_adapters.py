"""What cannot be run exactly is refused by name."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from chairlift import StartError
from chairlift.engine.weights.adapters import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter
from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, save_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def adapter(tiny, tmp_path_factory):
    return save_adapter(tiny, tmp_path_factory.mktemp("adapter"))


def assert_refused(folder, base, named):
    with pytest.raises(StartError, match=named):
        read_adapter(folder, read_checkpoint(base).config)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [5]}, "added or retrained tokens"),
        ({"bias": "all"}, "trained biases"),
        ({"lora_bias": True}, "trained biases"),
        ({"init_lora_weights": "pissa"}, "initialisation pissa, which alters base weights"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["embed_tokens"]}, "added tokens.*embed_tokens"),
    ],
    ids=str,
)
def test_a_variant_that_peft_saved_is_refused(config, named, tiny, tmp_path):
    assert_refused(save_adapter(tiny, tmp_path, **config), tiny, named)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hidden_size": 32}, "has shape .* another base model"),
        ({"num_key_value_heads": 4}, "k_proj.lora_B.weight has shape"),
        ({"num_hidden_layers": 1}, r"layers\.1\..* this model lacks"),
    ],
)
def test_an_adapter_of_another_model_is_refused(fields, named, adapter, tmp_path):
    assert_refused(adapter, save_checkpoint(tmp_path, "llama", **fields), named)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_next_years_lora": True}, "use_next_years_lora"),
        ({"r": 4}, "has shape"),
        ({"r": "8"}, r"\$\.r"),
        ({"rank_pattern": {"(": 4}}, "not a valid pattern"),
    ],
)
def test_a_config_that_does_not_describe_plain_lora_is_refused(fields, named, adapter, tiny, tmp_path):
    edit_json(shutil.copytree(adapter, tmp_path / "copy") / ADAPTER_CONFIG, **fields)
    assert_refused(tmp_path / "copy", tiny, named)


def test_incomplete_files_are_refused(adapter, tiny, tmp_path):
    assert_refused(tmp_path, tiny, f"has no {ADAPTER_CONFIG}")
    shutil.copy(adapter / ADAPTER_CONFIG, tmp_path)
    assert_refused(tmp_path, tiny, f"Cannot read its {ADAPTER_WEIGHTS}")
    (tmp_path / ADAPTER_WEIGHTS).write_bytes((adapter / ADAPTER_WEIGHTS).read_bytes()[:-9])
    assert_refused(tmp_path, tiny, f"Cannot read its {ADAPTER_WEIGHTS}")
    halves = {name: tensor for name, tensor in load_file(adapter / ADAPTER_WEIGHTS).items() if "lora_A" in name}
    save_file(halves, tmp_path / ADAPTER_WEIGHTS)
    assert_refused(tmp_path, tiny, "lacks the tensor .*lora_B")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_an_adapter_with_a_number_that_is_not_finite_is_refused(dtype, value, adapter, tiny, tmp_path):
    shutil.copy(adapter / ADAPTER_CONFIG, tmp_path)
    tensors = {name: tensor.to(dtype) for name, tensor in load_file(adapter / ADAPTER_WEIGHTS).items()}
    name = max(tensors)
    tensors[min(tensors)][0, 0] = torch.finfo(dtype).max
    tensors[name][1, 2] = value
    save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
    assert_refused(tmp_path, tiny, f"{name} holds NaN or infinity")
