"""Reads the settings of `serve` from flags, a config file or environment variables. Each source gives a `Given` dict.

Any value may be a secret, so no message here quotes one.
"""

import difflib
import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chairlift.bin.setting_table import SETTING_TYPES
from chairlift.engine import vllm_flags
from chairlift.engine.errors import StartError
from chairlift.engine.settings import LIST_SETTINGS, expand_home, flag_of
from chairlift.engine.weights.text_files import read_text

# Values by the setting's name, with underscores. A switch is a bool. Other values are text, or lists or dicts of text.
Given = dict[str, Any]

SETTING_NAMES = (*SETTING_TYPES, "config", "http", "key_priority")
REPEATABLE_SETTINGS = (*LIST_SETTINGS, "key_priority")
VALID_NAME = re.compile(r"[\w.+-]*")
SWITCH_WORDS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(["false", "no", "off", "0"], False)
YAML_NULLS: tuple[object, ...] = ("", "~", "null", "Null", "NULL", [])
PLACEHOLDER = re.compile(r"\$(\{.*\}|\(\w+\)|[A-Z_]+)")  # An unexpanded shell or Kubernetes variable.
VARIABLE_PREFIX = "CHAIRLIFT_"
CLIENT_KEY_VARIABLE = "CHAIRLIFT_KEY"


def from_flags(words: Sequence[str]) -> Given:
    """Reads flags as vLLM does: a name may have underscores, and one flag may be followed by several values."""
    given: Given = {}
    remaining = deque(words)
    flag = "MODEL"
    while remaining:
        word = remaining.popleft()
        if not word.startswith("-"):
            if "model" in given:
                raise StartError(f"{flag} is followed by a word too many. Name all the models before the flags.")
            models = [word]
            while remaining and not remaining[0].startswith("-"):
                models.append(remaining.popleft())
            given["model"] = models if len(models) > 1 else word
            continue
        flag = word.partition("=")[0]
        read_flag(word, remaining, given, takes_lists=True)
    return given


def read_flag(word: str, remaining: deque[str], given: Given, takes_lists: bool) -> None:
    """Adds the flag `word` to `given`, and pops its value from `remaining`. With `takes_lists`, it may pop several."""
    flag, has_value, attached_value = word.partition("=")
    name = name_of(flag)
    if not is_flag(word):
        raise StartError(f"There is no {flag}. See `chairlift serve --help`.")
    if is_switch(name) and not has_value:
        given |= read_switch(name, "true")
        return
    values = [attached_value] if has_value else take_values(name, remaining, takes_lists)
    if name in REPEATABLE_SETTINGS:
        given[name] = [*given.get(name, []), *values]
    else:
        given |= read_value(name, values[0] if values else True)


def is_flag(word: str) -> bool:
    short_name = re.split("[.=]", word[1:])[0]
    return word.startswith("--") or (word.startswith("-") and short_name in vllm_flags.SHORT_NAMES)


def take_values(name: str, words: deque[str], takes_lists: bool) -> list[str]:
    values = []
    if words and not is_flag(words[0]):  # The first value may start with a dash, as a number or a key can.
        values.append(words.popleft())
    elif name in SETTING_NAMES:
        raise StartError(f"{flag_of(name)} needs a value.")
    takes_several = name in LIST_SETTINGS or vllm_flags.matches(name, vllm_flags.MULTI_VALUE_FLAGS)
    while takes_lists and takes_several and words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values


def from_file(path: str) -> Given:
    """Reads YAML with the flags' names as keys. Values stay text, so that an API key such as 0123 keeps its zero."""
    import yaml  # Imported here, since most servers start without a config file.

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            """PyYAML would keep only the last value of a repeated name, and its base loader does not merge `<<`."""
            names = set()
            for key, _ in node.value:
                name = str(key.value).replace("-", "_")
                if name in names:
                    raise StartError(f"{path}: line {key.start_mark.line + 1} repeats a name. Give each one once.")
                names.add(name)
            mapping = super().construct_mapping(node, deep)
            merged = mapping.pop("<<", [])
            for defaults in merged if isinstance(merged, list) else [merged]:
                if not isinstance(defaults, dict):
                    raise yaml.MarkedYAMLError(problem_mark=node.start_mark)
                given = {str(name).replace("-", "_") for name in mapping}
                inherited = {name: value for name, value in defaults.items() if name.replace("-", "_") not in given}
                mapping = inherited | mapping  # The mapping's own keys come last, so they override aliases too.
            return mapping

    try:
        document = yaml.load(read_text(Path(expand_home(path))), Loader) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f" at line {mark.line + 1}" if mark else ""
        raise StartError(f"{path} is not valid YAML{place}. Write one `name: value` on each line.") from None
    if not isinstance(document, dict):
        raise StartError(f"{path} holds no settings. Write one `name: value` on each line.")
    # As in Compose and GitLab, a name that starts with "x-" or "." only holds YAML anchors.
    settings = {name: value for name, value in document.items() if not name.startswith(("x-", "."))}
    return from_mapping(settings, place=f"{path}: ")


def from_mapping(document: dict[str, Any], place: str = "") -> Given:
    """Reads the mapping of a whole config file, or of one entry of its `models`."""
    given: Given = {}
    for key, value in document.items():
        name = name_of(key)
        if name in ("api_key", "keys") and is_unfilled(value):  # Accepting it would mean no key, or a guessable one.
            raise StartError(f"{place}{key} has no value. Variables are not expanded here, so set {variable_of(name)}.")
        if name == "config":
            raise StartError(f"{place}a config file cannot name another.")
        if value not in YAML_NULLS:
            given |= read_value(name, value)
    return given


def is_unfilled(value: Any) -> bool:
    if value and isinstance(value, list):
        return any(map(is_unfilled, value))
    return value in YAML_NULLS or bool(PLACEHOLDER.fullmatch(str(value)))


def from_variables(environment: Mapping[str, str]) -> Given:
    """An empty variable counts as not set. Variables that have our prefix but name no setting are ignored."""
    given: Given = {"api_key": key} if (key := environment.get("VLLM_API_KEY")) else {}
    for name in SETTING_NAMES:
        value = environment.get(variable_of(name), "")
        is_from_kubernetes = name == "port" and "://" in value  # For a Service named chairlift, it is a URL.
        if value and not is_from_kubernetes:
            given |= read_value(name, value)
    return given


def misspelt_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Maps each variable that looks like a typing error to the name that was probably meant."""
    known = [variable_of(name) for name in SETTING_NAMES]
    valid = {*known, CLIENT_KEY_VARIABLE}
    others = [each for each in environment if each.startswith(VARIABLE_PREFIX) and each not in valid]
    return {each: similar for each in others for similar in difflib.get_close_matches(each, known, n=1, cutoff=0.93)}


def variable_of(name: str) -> str:
    return VARIABLE_PREFIX + name.upper()


def name_of(flag: str) -> str:
    if not VALID_NAME.fullmatch(flag):
        start = re.split(r"[^\w-]", flag)[0] or "A flag"
        raise StartError(f"{start} runs on into something else. A name and its value must be separate words.")
    name, dot, part = flag.lstrip("-").replace("-", "_").partition(".")
    return vllm_flags.SHORT_NAMES.get(name, name) + dot + part


def is_switch(name: str) -> bool:
    return SETTING_TYPES.get(name) is bool or vllm_flags.is_switch(name)


def read_value(name: str, value: Any) -> Given:
    return read_switch(name, str(value)) if is_switch(name) else {name: value}


def read_switch(name: str, word: str) -> Given:
    if word.lower() not in SWITCH_WORDS:
        raise StartError(f"{flag_of(name)} is a switch, so its value is true or false.")
    is_on = SWITCH_WORDS[word.lower()]
    return {name.removeprefix("no_"): not is_on} if name.startswith("no_") else {name: is_on}
