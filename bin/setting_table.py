"""Derives each setting's command-line type and its row in `--help`."""

from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from msgspec import NODEFAULT

from chairlift.engine.settings import FIELDS, flag_of

METAVARS = {int: "N", float: "X", list: "TEXT...", dict: "JSON"}


def flag_type(hint: Any) -> Any:
    """The type of a flag's value: a field's type without None or annotations, and with a list in place of a tuple."""
    if get_origin(hint) in (Annotated, Union, UnionType):
        return flag_type(next(member for member in get_args(hint) if member is not NoneType))
    if get_origin(hint) is tuple:
        return list[flag_type(get_args(hint)[0])]  # type: ignore[misc]
    return hint


SETTING_TYPES = {name: flag_type(field.type) for name, field in FIELDS.items()}
# A setting's help is the last item of its `Annotated` type.
SETTING_HELP: dict[str, str] = {name: get_args(field.type)[-1] for name, field in FIELDS.items()}


def help_with_default(name: str) -> str:
    default = FIELDS[name].default
    if isinstance(default, bool):
        default = "on" if default else "off"
    return SETTING_HELP[name] + ("" if default in (None, (), NODEFAULT) else f" Default: {default}.")


def help_rows(names: Iterable[str]) -> list[tuple[str, str]]:
    rows = []
    for name in names:
        kind, flag, text = SETTING_TYPES[name], flag_of(name), help_with_default(name)
        if name == "key_priorities":
            rows.append(("--key-priority NAME=N", text))
        elif kind is bool:
            rows.append((f"{flag} / {flag_of('no_' + name)}", text))
        elif get_origin(kind) is Literal:
            rows.append((f"{flag} NAME", f"{text} One of {', '.join(get_args(kind))}."))
        else:
            rows.append((f"{flag} {METAVARS.get(get_origin(kind) or kind, 'TEXT')}", text))
    return rows
