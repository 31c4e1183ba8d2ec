"""LoRA adapters in one batch, against peft."""

import shutil

import pytest

from tests.support.adapters import ATTENTION, DENSE, save_adapter, with_adapter
from tests.support.checkpoints import errors, load_reference, round_to_fp8, save_checkpoint, save_tiny_model
from tests.support.engines import SLOW_TRITON, TRITON, LocalEngine, random_prompt
from tests.support.gguf_files import convert, write_gguf

TOLERANCE = 0.02
PROMPT = random_prompt(70)
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]
UNEVEN = {
    "use_rslora": True,
    "lora_alpha": 4,
    "rank_pattern": {"v_proj": 20, r"layers\.1\..*up_proj": 3},
    "alpha_pattern": {"model.layers.0.self_attn.o_proj": 7},
}


def lora_engine(base, **settings):
    return LocalEngine(base, **{"enable_lora": True, "max_lora_rank": 20, "max_num_batched_tokens": 48} | settings)


def ask(engine, adapters, prompt=PROMPT, **options):
    """All at once. An empty name asks for the base model."""
    return engine.finish(*[engine.add(prompt, adapter=adapter, **options) for adapter in adapters])


def error(reference, answer, prompt=PROMPT):
    return max(errors(reference, prompt, answer.tokens, answer.logprobs))


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    configs = [{}, UNEVEN, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1], "lora_alpha": 30}]
    return [save_adapter(tiny, tmp_path_factory.mktemp("adapter"), seed, **each) for seed, each in enumerate(configs)]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="cpu"),
        pytest.param({"dtype": "float32"}, id="cpu-float32", marks=pytest.mark.slow),
        pytest.param(
            {"device": TRITON, "dtype": "float32", "max_num_seqs": 4, "max_model_len": 128},
            id="triton",
            marks=SLOW_TRITON,
        ),
    ],
)
def test_rows_with_different_adapters_and_with_none_each_match_peft(tiny, adapters, settings):
    prompt = PROMPT[:9]
    plain, *answers = ask(lora_engine(tiny, **settings), ["", *adapters], prompt, max_tokens=3)
    assert error(load_reference(tiny), plain, prompt) < TOLERANCE
    for adapter, answer in zip(adapters, answers, strict=True):
        assert error(with_adapter(load_reference(tiny), adapter), answer, prompt) < TOLERANCE
        assert error(load_reference(tiny), answer, prompt) > 5 * TOLERANCE


def test_an_answer_has_the_same_bits_alone_in_a_crowd_and_when_adapters_take_turns_in_the_slots(tiny, adapters):
    engine = lora_engine(tiny, max_loras=2, prefix_cache=False)
    alone = [ask(engine, [adapter])[0] for adapter in ["", *adapters]]
    assert ask(engine, ["", *adapters] * 5) == alone * 5
    assert ask(engine, [adapters[1]] * 19) == [alone[2]] * 19
    assert LocalEngine(tiny).generate([PROMPT]) == alone[:1]


def test_the_prefix_cache_keeps_adapters_apart(tiny, adapters):
    engine = lora_engine(tiny)
    cold = [ask(engine, [adapter])[0] for adapter in ["", *adapters]]
    warm = ask(engine, ["", *adapters])
    assert warm == cold
    assert [answer.cached_tokens for answer in cold + warm] == [0] * 4 + [64] * 4


@pytest.mark.slow
@pytest.mark.parametrize("draft_model", [False, True])
def test_drafts_and_preemption_do_not_change_an_adapters_answer(tiny, adapters, draft_model):
    prompt = random_prompt(8) * 5
    options = {"max_tokens": 60, "logit_bias": dict.fromkeys(prompt[:2], 6)}
    expected = ask(lora_engine(tiny, speculate=False), adapters, prompt, **options)
    engine = lora_engine(tiny, kv_cache_tokens=256, draft_model=str(tiny) if draft_model else None)
    assert ask(engine, adapters, prompt, **options) == expected
    assert engine.drafted
    assert "request_preempted" in engine.events


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "modules"),
    [
        ("llama-groups-of-3-fp16", DENSE),
        ("llama-linear-rope-biases", DENSE),
        ("qwen3.5", DENSE + DELTA_NET),
        ("gemma4-small", DENSE),
        ("gemma4-moe", r".*(self_attn|mlp)\.\w+_proj"),
        ("gpt-oss", ATTENTION),
    ],
)
def test_each_kind_of_layer_matches_peft(name, modules, tmp_path):
    base = save_tiny_model(name, tmp_path / "base")
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=modules)
    _, answer = ask(lora_engine(base, dtype="float32"), ["", adapter])
    assert error(with_adapter(load_reference(base), adapter), answer) < TOLERANCE


@pytest.mark.slow
def test_over_quantized_weights_it_matches_peft_over_the_same_numbers(tmp_path):
    base = save_checkpoint(tmp_path / "base", "llama", intermediate_size=128)
    adapter = save_adapter(base, tmp_path / "adapter")
    rounded = load_reference(base)
    gguf_file = write_gguf(tmp_path / "model.gguf", *convert(rounded, ["Q4_0", "Q8_0"]))
    fp8 = shutil.copytree(base, tmp_path / "fp8")
    for path, reference in [(gguf_file, rounded), (fp8, round_to_fp8(fp8, "channel"))]:
        (answer,) = ask(lora_engine(path, dtype="float32"), [adapter])
        assert error(with_adapter(reference, adapter), answer) < TOLERANCE
    (answer,) = ask(lora_engine(base, quantize="int8"), [adapter])
    assert error(with_adapter(load_reference(base), adapter), answer) < 0.2 < error(load_reference(base), answer)
