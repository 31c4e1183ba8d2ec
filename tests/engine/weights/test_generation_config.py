"""The defaults that generation_config.json and the operator's flags give to requests."""

import shutil

import pytest
import torch
import transformers

from chairlift import StartError, launch
from chairlift.engine.settings import Settings
from chairlift.engine.weights.checkpoint import read_checkpoint, with_generation_flags
from chairlift.engine.weights.generation_config import find_unapplied_keys
from tests.support.checkpoints import edit_json, load_reference


@pytest.fixture
def folder(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", max_new_tokens=5, do_sample=False, _from_model_config=False)
    return folder


def defaults(folder, **settings):
    return with_generation_flags(read_checkpoint(folder), Settings.checked(model=folder, **settings)).default_options


@pytest.mark.slow
def test_max_new_tokens_ends_an_answer_where_it_ends_that_of_transformers_unless_the_request_has_a_limit(folder):
    prompt = list(b"Up the hill")
    expected = load_reference(folder).generate(torch.tensor([prompt]))[0, len(prompt) :].tolist()
    with launch(folder, device="cpu", threads=1) as client:
        answer = client.generate(prompt)
        assert (answer.token_ids, answer.finish_reason) == (expected, "length")
        assert len(client.generate(prompt, max_tokens=8).token_ids) == 8


@pytest.mark.slow
def test_an_engine_takes_the_operators_limit_and_names_the_keys_that_it_does_not_apply(folder, capfd):
    edit_json(folder / "generation_config.json", num_beams=4)
    with launch(folder, device="cpu", threads=1, override_generation_config={"max_new_tokens": 3}) as client:
        assert len(client.generate(list(b"Up the hill")).token_ids) == 3
    assert '"keys": ["num_beams"]' in capfd.readouterr().err


def test_the_operators_flags_replace_the_files_defaults(folder):
    edit_json(folder / "generation_config.json", stop_strings="User:")
    override = {"override_generation_config": {"max_new_tokens": 9}}
    assert defaults(folder, **override) == {"max_tokens": 9, "temperature": 0, "stop": ("User:",)}
    assert defaults(folder, generation_config="vllm", **override) == {"max_tokens": 9}
    with pytest.raises(StartError, match="override-generation-config is not valid"):
        defaults(folder, override_generation_config={"max_new_tokens": 0})


def test_only_keys_that_differ_from_transformers_own_defaults_count_as_unapplied():
    spelled_out = transformers.GenerationConfig._get_default_generation_params()
    assert find_unapplied_keys(spelled_out | {"num_beams": 4}) == ["num_beams"]


def test_without_the_file_the_defaults_come_from_config_json_as_in_transformers(folder):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, top_p=0.5)
    assert defaults(folder) == {"top_p": load_reference(folder).generation_config.top_p} == {"top_p": 0.5}
