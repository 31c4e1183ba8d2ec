"""The settings of `serve`. A flag overrides an environment variable, which overrides the config file."""

import contextlib
import difflib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args, get_origin

import msgspec

from chairlift.actors.frontend.model_list import each_model
from chairlift.actors.runtime.keys import read_keys
from chairlift.bin import config_sources
from chairlift.bin.config_sources import Given
from chairlift.bin.setting_table import SETTING_HELP, SETTING_TYPES
from chairlift.engine import vllm_flags
from chairlift.engine.errors import StartError
from chairlift.engine.protocol import Priority
from chairlift.engine.settings import (
    DEFAULT_MODEL,
    DEFAULT_PORT,
    FIELDS,
    LIST_SETTINGS,
    AllSettings,
    flag_of,
    with_short_forms_expanded,
)

NUMBER_NAMES = {int: "a whole number", float: "a number"}
MODEL_KEYS = {"model", "models"}
SCALED_NUMBER = re.compile(r"(\d+(?:\.\d+)?)([kKmM])")
SCALES = {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}  # As in vLLM.


@dataclass
class Config(vllm_flags.UnusedFlags):
    """The settings given so far, converted from text. The base class's `absorb` takes the flags that only vLLM has."""

    values: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, args: Sequence[str], environment: Mapping[str, str]) -> "Config":
        flags = config_sources.from_flags(args)
        variables = config_sources.from_variables(environment)
        config = cls()
        if path := (variables | flags).get("config"):
            config.add(config_sources.from_file(path), error_prefix=f"{path}: ")
        config.add(variables, error_prefix="In the environment, ")
        config.add(flags, error_prefix="")
        for misspelt, meant in config_sources.misspelt_variables(environment).items():
            config.notes.append(f"{misspelt} is no setting, and is ignored. Did you mean {meant}?")
        return config

    def add(self, given: Given, error_prefix: str) -> None:
        """The given values replace earlier ones. `error_prefix` says in an error message where they come from."""
        try:
            if given.keys() >= MODEL_KEYS:
                raise StartError("Name all the models in one place: `model` or `models`, not both.")
            if given.keys() & MODEL_KEYS:
                self.values = {name: value for name, value in self.values.items() if name not in MODEL_KEYS}
            for name, value in with_short_forms_expanded(vllm_flags.translated(given)).items():
                self._set(name, value)
        except StartError as error:
            raise StartError(f"{error_prefix}{error}") from None

    def settings(self) -> AllSettings:
        if not any(self.values.get(name) for name in MODEL_KEYS):
            raise StartError(f"Name a model first, as in `chairlift serve {DEFAULT_MODEL}`.")
        defaults: dict[str, Any] = {"bind": "auto"}
        if "host" in self.values or "bind" not in self.values:
            defaults["port"] = DEFAULT_PORT
        settings = AllSettings.checked(**defaults | self.values)
        check_key_priorities(settings)
        return settings

    def _set(self, name: str, value: Any) -> None:
        if name in ("key_priority", "key_priorities"):
            self.values["key_priorities"] = read_key_priorities(value)
        elif name == "models":
            self.values[name] = [self._model_entry(item) for each in value for item in split_items(name, each)]
        elif name in FIELDS:
            self.values[name] = convert_setting(name, value)
        elif name != "config" and not self.absorb(name, value):
            raise StartError(unknown_flag_message(name, value))

    def _model_entry(self, item: Any) -> dict[str, Any]:
        """An entry of `models` is read as a config file is, so it may use vLLM's names too."""
        given = config_sources.from_mapping(item) if isinstance(item, dict) else {"model": item}
        entry = Config(notes=self.notes, hub_variables=self.hub_variables)
        entry.add(given, error_prefix=f"{given.get('model', 'models')}: ")
        return entry.values


def convert_setting(name: str, value: Any) -> Any:
    """Converts a value from text to the setting's type."""
    kind = SETTING_TYPES[name]
    if name in LIST_SETTINGS:
        value = [item for each in value for item in split_items(name, each)]
    elif kind is int and (number := SCALED_NUMBER.fullmatch(str(value))):
        value = round(float(number[1]) * SCALES[number[2]])
    elif kind is int and str(value).endswith(".000"):
        raise StartError(f"{flag_of(name)} could be in thousands or have decimals. Write it without separators.")
    elif kind in NUMBER_NAMES and isinstance(value, str):
        value = as_number(value)
    elif get_origin(kind) is dict and isinstance(value, dict):
        value = with_inferred_types(value)
    elif get_origin(kind) is dict:
        value = vllm_flags.as_object(name, value)
    try:
        return msgspec.convert(value, FIELDS[name].type, strict=False)
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            raise StartError(f"{flag_of(name)} must be one of {', '.join(get_args(kind))}.") from None
        problem = f"it takes {NUMBER_NAMES[kind]}" if kind in NUMBER_NAMES and ", got " in str(error) else error
        raise StartError(f"{flag_of(name)}: {problem}. {SETTING_HELP[name]}") from None


def with_inferred_types(value: Any) -> Any:
    """Gives types to values that came as text, from a file or a dotted flag. Jinja takes the text "false" as true."""
    if isinstance(value, dict):
        return {name: with_inferred_types(each) for name, each in value.items()}
    if isinstance(value, list):
        return [with_inferred_types(each) for each in value]
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "yes", "on", "false", "no", "off"):  # YAML's booleans.
        return config_sources.SWITCH_WORDS[value.lower()]
    if value in ("~", "Null", "NULL"):
        return None
    try:
        return json.loads(value)
    except ValueError:
        return as_number(value) if value.startswith((".", "+")) or "_" in value else value


def as_number(text: str) -> Any:
    """YAML also writes numbers as 8_192, 0x2000, +1 or .5. Any other text is returned as it is."""
    for read in (int, lambda text: int(text, 0), float):
        with contextlib.suppress(ValueError):
            return read(text)
    return text


def split_items(name: str, text: Any) -> list[Any]:
    """One text can hold a list: as JSON, like vLLM's --allowed-origins, or with commas. An API key is not split."""
    if not isinstance(text, str):
        return [text]
    if name == "api_key":
        return [text.strip()]
    if not text.startswith("["):
        return [item.strip() for item in text.split(",")]
    try:
        return list(json.loads(text))
    except ValueError:
        raise StartError(f"""{flag_of(name)} is not valid JSON. A list looks like '["a", "b"]'.""") from None


def unknown_flag_message(name: str, value: Any) -> str:
    known = [*config_sources.SETTING_NAMES, *vllm_flags.RENAMED, *vllm_flags.IGNORED_SWITCHES]
    if similar := difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.8):
        return f"There is no {flag_of(name)}. Did you mean {flag_of(similar[0])}?"
    if isinstance(value, dict):
        return f"There is no setting {name}. If it only holds a YAML anchor, start its name with x-."
    advice = "If this is a vLLM flag, Chairlift does not support it. See `chairlift serve --help`."
    return f"There is no {flag_of(name)}. {advice}"


def read_key_priorities(value: Any) -> dict[str, int]:
    """Reads the priorities from a mapping, or from texts of the form NAME=N."""
    if isinstance(value, dict):
        value = [f"{name}={number}" for name, number in value.items()]
    priorities: dict[str, int] = {}
    for text in value.split(",") if isinstance(value, str) else value:
        name, _, number = str(text).rpartition("=")
        if name in priorities:
            raise StartError(f"--key-priority names {name!r} twice.")
        with contextlib.suppress(ValueError, msgspec.ValidationError):
            priorities[name] = msgspec.convert(int(number), Priority)
        if not name or name not in priorities:
            raise StartError(f"--key-priority {text}: write NAME=N, where N is a whole number from -100 to 100.")
    return priorities


def check_key_priorities(settings: AllSettings) -> None:
    """Refuses a priority for an unknown API key, since a typo would silently leave the real key at priority 0."""
    names = [name for model in each_model(settings) for name in model.key_priorities]
    if not names:
        return
    keys = read_keys(settings.server.keys, settings.server.api_key)
    if not keys:
        raise StartError("--key-priority ranks keys, so it needs --keys.")
    for name in names:
        if name not in keys.names:
            raise StartError(f"--key-priority: there is no key named {name!r}. There are: {', '.join(keys.names)}.")
