"""Each model's settings, and its share of the memory."""

import pytest

from chairlift.actors.frontend.model_list import divide_memory, each_model
from chairlift.engine.errors import StartError
from chairlift.engine.settings import AllSettings, Settings


def test_an_entry_wins_over_the_common_settings():
    settings = AllSettings.checked(model=["a", {"model": "b", "threads": 1, "served_model_name": "c"}], threads=4)
    assert each_model(settings) == [Settings("a", threads=4), Settings("b", threads=1, served_model_name=("c",))]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        (["a", "A"], "2 models would answer to the name 'a'"),
        (["a", {"model": "b", "lora_modules": ["a=path"]}], "2 models would answer to the name 'a'"),
        (["a", {"model": "b", "port": 1}], "b: --port is for the whole server"),
        (["a", {"model": "b", "threads": 0}], "b: Bad setting"),
        (["a", {"threads": 1}], "needs a `model`"),
    ],
)
def test_a_bad_list_is_refused_with_its_cause(models, message):
    with pytest.raises(StartError, match=message):
        each_model(AllSettings.checked(model=models))


def test_a_lone_model_has_all_the_memory():
    shares = divide_memory(AllSettings.checked(model="a", gpu_memory_utilization=0.7), sizes=[3])
    assert shares == [{"gpu_memory_utilization": 0.7, "cpu_kv_cache_share": 0.5}]


def test_models_divide_by_size_what_those_with_a_share_of_their_own_leave():
    models = ["a", "b", {"model": "c", "gpu_memory_utilization": 0.1}, {"model": "d", "device": "cpu"}]
    shares = divide_memory(AllSettings.checked(model=models), sizes=[3, 1, 4, 2])
    assert [each.get("gpu_memory_utilization") for each in shares] == pytest.approx([0.6, 0.2, None, None])
    assert [each["cpu_kv_cache_share"] for each in shares] == pytest.approx([0.15, 0.05, 0.2, 0.1])


def test_shares_that_leave_nothing_are_refused():
    with pytest.raises(StartError, match="leave none of it for b"):
        divide_memory(AllSettings.checked(model=[{"model": "a", "gpu_memory_utilization": 0.9}, "b"]), sizes=[1, 1])


def test_an_encoder_takes_a_share_of_a_gpu_but_none_of_the_hosts_kv_cache():
    settings = AllSettings.checked(model=["a", "b"], gpu_memory_utilization=0.8, cpu_kv_cache_share=0.5)
    chat, encoder = divide_memory(settings, sizes=[3, 1], encoders=[1])
    assert (chat["cpu_kv_cache_share"], encoder) == (0.5, {"gpu_memory_utilization": 0.2})
