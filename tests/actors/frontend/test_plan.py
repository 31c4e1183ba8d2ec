"""What a reload compares, what it checks before it stops an engine, and what it expects an engine to need."""

import asyncio
import json
import os
import shutil

import pytest

from chairlift import StartError
from chairlift.actors.frontend.kept_files import KeptFiles
from chairlift.actors.frontend.plan import make_plans
from chairlift.engine.settings import AllSettings
from chairlift.engine.text.pooling_prompts import PoolingPromptEncoder
from chairlift.engine.text.vocabulary import load_tokenizer
from tests.support.checkpoints import load_reference
from tests.support.gguf_files import convert, write_gguf
from tests.support.pooling import save_modules, save_pooling_model


@pytest.fixture
def plans(tmp_path_factory):
    kept_files = KeptFiles(str(tmp_path_factory.mktemp("server")))
    yield lambda model, **settings: asyncio.run(make_plans(AllSettings.checked(model=model, **settings), kept_files))
    kept_files.delete(kept_files.paths)


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_a_draft_model_counts_in_the_memory_and_in_the_comparison(plans, tiny, model):
    (plan,) = plans(tiny, draft_model=model)
    assert plan.weight_bytes == 2 * (tiny / "model.safetensors").stat().st_size
    assert [plan] == plans(tiny, draft_model=model)
    os.utime(model / "model.safetensors", (0, 0))
    assert not plan.has_same_actors_as(*plans(tiny, draft_model=model))


def test_another_model_changes_a_share_of_the_memory_but_not_the_plan(plans, tiny):
    (alone,) = plans(tiny)
    among_two, _ = plans([tiny, {"model": tiny, "served_model_name": "twin"}])
    assert (alone.actor_settings.gpu_memory_utilization, among_two.actor_settings.gpu_memory_utilization) == (0.9, 0.45)
    assert alone == among_two


@pytest.mark.parametrize(
    "name",
    [
        "chat_template.jinja",
        "additional_chat_templates/tool_use.jinja",
        "chat_template.json",
        "tokenizer_config.json",
        "tokenizer.json",
        "special_tokens_map.json",
        "generation_config.json",
        "config.json",
    ],
)
def test_a_change_of_any_file_that_is_read_needs_a_new_engine(plans, model, name):
    (before,) = plans(model)
    (model / "README.md").write_text("No engine reads this.")
    assert plans(model) == [before]
    path = model / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(path.read_text() + " " if path.exists() else "{}")
    assert not before.has_same_actors_as(*plans(model))


@pytest.mark.parametrize(
    ("settings", "keeps_running"),
    [
        ({"drain_seconds": 1, "max_queued_requests": 5, "max_queued_tokens": 50}, True),
        ({"served_model_name": ["new", "alias"], "revision": "main", "max_model_len": 32_768}, True),
        ({"max_model_len": 100}, False),
        ({"override_generation_config": {"temperature": 0.5}}, False),
        ({"max_num_seqs": 3}, False),
    ],
)
def test_only_a_setting_that_reaches_the_actors_needs_a_new_engine(plans, tiny, settings, keeps_running):
    assert plans(tiny)[0].has_same_actors_as(*plans(tiny, **settings)) == keeps_running


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_is_still_being_copied_is_refused_by_its_own_path(plans, model, name):
    os.truncate(model / name, (model / name).stat().st_size - 10)
    with pytest.raises(StartError, match=str(model)):
        plans(model)


def test_a_broken_template_is_refused_before_any_engine_starts(plans, model):
    (model / "chat_template.jinja").write_text("{% if %}")
    with pytest.raises(StartError, match="template has an error"):
        plans(model)


def test_the_tokenizer_of_a_gguf_file_outlives_the_file_being_written_over(plans, tiny, tmp_path):
    path = write_gguf(tmp_path / "model.gguf", *convert(load_reference(tiny)))
    expected = json.loads(load_tokenizer(path).to_str())
    (plan,) = plans(path)
    path.write_bytes(b"GGUF")
    assert plan.files.is_overwritten
    assert json.loads(load_tokenizer(plan.checkpoint.tokenizer_path).to_str()) == expected


def test_a_common_length_is_a_ceiling_and_the_settings_of_a_generator_pass_over_an_embedder(plans, tiny, tmp_path):
    embedder = save_pooling_model("bert-mean", tmp_path / "embedder")
    own_length = plans(embedder)[0].checkpoint.max_model_len
    assert own_length < 2048
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    common = {"draft_model": tiny, "enable_lora": True, "chat_template": tmp_path / "chat.jinja"}
    chat, embed = plans([tiny, embedder], max_model_len=2048, **common)
    assert (chat.checkpoint.max_model_len, embed.checkpoint.max_model_len) == (2048, own_length)
    assert (chat.checkpoint.chat_template, embed.checkpoint.chat_template) == ("{{ messages }}", None)
    assert (bool(chat.draft), bool(embed.draft)) == (True, False)
    assert [plan.checkpoint.max_model_len for plan in plans([tiny, embedder], max_model_len=16)] == [16, 16]
    with pytest.raises(StartError, match="above this model's limit"):
        plans([tiny, {"model": embedder, "max_model_len": 2048}])


def test_the_operators_template_reaches_a_reranker_that_uses_none_of_its_own(plans, tmp_path):
    def start_tokenizer(**settings):
        (plan,) = plans(reranker, **settings)
        return PoolingPromptEncoder(plan.checkpoint, load_tokenizer(reranker), plan.actor_settings)

    reranker = save_pooling_model("qwen3-cross", tmp_path / "reranker")
    save_modules(reranker, {})
    (reranker / "sentence_bert_config.json").write_text(json.dumps({"transformer_task": "sequence-classification"}))
    (reranker / "config_sentence_transformers.json").write_text(json.dumps({"model_type": "CrossEncoder"}))
    start_tokenizer()
    (tmp_path / "pair.jinja").write_text("This template leaves out the document.")
    with pytest.raises(StartError, match="needs a chat template that writes"):
        start_tokenizer(chat_template=tmp_path / "pair.jinja")
