"""Reads a model's `generation_config.json`: its end tokens, and the defaults that it gives to requests' options."""

from typing import Any, TypedDict

import msgspec

from chairlift.engine.model.families.fields import Fields
from chairlift.engine.protocol import Options

SUPPRESSING_BIAS = -100.0  # The logit bias that stands in for `suppress_tokens`.
# Maps each key of the file to the request option that it gives a default for.
OPTION_NAMES = {
    "max_new_tokens": "max_tokens",
    "stop_strings": "stop",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
}
# The keys that change sampling in transformers or llama.cpp, and that we do not implement. Each maps to the value at
# which it has no effect. The file's remaining keys only affect speed, or what transformers' `generate` returns.
UNAPPLIED_KEYS = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
    "xtc_probability": 0,
}


class DefaultOptions(TypedDict, total=False):
    max_tokens: int
    stop: tuple[str, ...]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    logit_bias: dict[int, float]


def read_default_options(generation_json: Fields, vocab_size: int) -> DefaultOptions:
    """Raises `msgspec.ValidationError` for a value that a request could not have."""
    options = {name: generation_json[key] for key, name in OPTION_NAMES.items() if generation_json.get(key) is not None}
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if generation_json.get("do_sample") is False:
        options["temperature"] = 0.0
    suppressed = [token for token in as_token_ids(generation_json.get("suppress_tokens")) if 0 <= token < vocab_size]
    if suppressed:
        options["logit_bias"] = dict.fromkeys(suppressed, SUPPRESSING_BIAS)
    msgspec.convert(options, Options)  # Applies the limits that a request's options have.
    return msgspec.convert(options, DefaultOptions)


def find_unapplied_keys(generation_json: Fields) -> list[str]:
    return [key for key, no_effect in UNAPPLIED_KEYS.items() if generation_json.get(key) not in (None, [], no_effect)]


def configured_eos_token_ids(config_json: Fields, generation_json: Fields) -> list[int]:
    """The end tokens that generation_config.json names, or else the end tokens that config.json names."""
    if generation_json.get("eos_token_id") is not None:
        return as_token_ids(generation_json["eos_token_id"])
    text_config = config_json.get("text_config") or {}
    return as_token_ids(config_json.get("eos_token_id")) + as_token_ids(text_config.get("eos_token_id"))


def as_token_ids(value: Any) -> list[int]:
    """A config gives a list of ids, one id, or none."""
    if value is None:
        return []
    return msgspec.convert(value if isinstance(value, list) else [value], list[int])
