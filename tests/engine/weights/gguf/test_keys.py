"""Keys of a GGUF file that change its answers, or that only seem to, against the same model's safetensors."""

import pytest
import torch

from chairlift.engine.weights.checkpoint import read_checkpoint
from tests.engine.runner.test_pooling import TEXTS, LocalPooler, reference
from tests.support.checkpoints import YARN, errors, load_reference, save_checkpoint
from tests.support.engines import LocalEngine, random_prompt
from tests.support.gguf_files import convert, write_gguf
from tests.support.pooling import save_pooling_model

LINEAR = {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "changes"),
    [
        (YARN | {"attn_factor": 0.878}, {"scaling.yarn_attn_factor": 0.878}),
        (LINEAR, {"scaling.type": None, "scaling.factor": None, "scale_linear": 4.0}),
        ({"rope_type": "default", "rope_theta": 1e4}, {"scaling.type": "linear", "scaling.factor": 0.0}),
    ],
    ids=["yarn_attn_factor", "scale_linear", "factor of zero"],
)
def test_a_rope_key_gives_the_answer_of_the_safetensors(rope, changes, tmp_path):
    model = load_reference(save_checkpoint(tmp_path, "llama", rope_parameters=rope))
    keys, tensors = convert(model)
    keys |= {f"llama.rope.{key}": value for key, value in changes.items()}
    prompt = random_prompt(90)
    (answer,) = LocalEngine(write_gguf(tmp_path / "model.gguf", keys, tensors)).generate([prompt], max_tokens=4)
    assert max(errors(model, prompt, answer.tokens, answer.logprobs)) < 0.01


def test_a_file_with_a_pooling_type_embeds_as_sentence_transformers_does(tmp_path):
    folder = save_pooling_model("qwen3-last", tmp_path / "source")
    keys, tensors = convert(load_reference(folder))  # It has a random LM head, which an embedder passes over.
    vocabulary = {name: keys[name][:260] for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")}
    keys |= vocabulary | {"tokenizer.ggml.add_bos_token": False, "tokenizer.ggml.add_eos_token": True}
    assert (
        read_checkpoint(write_gguf(tmp_path / "a.gguf", keys | {"qwen3.pooling_type": 0}, tensors)).task == "generate"
    )
    path = write_gguf(tmp_path / "model.gguf", keys | {"qwen3.pooling_type": 3}, tensors)
    torch.testing.assert_close(LocalPooler(path).pool(TEXTS), reference(folder, "embed", TEXTS), atol=2e-3, rtol=0)
