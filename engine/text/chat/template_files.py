"""Finds the source of a model's chat templates, wherever transformers may have saved it."""

import re
from pathlib import Path

from chairlift.engine.weights.checkpoint import Checkpoint
from chairlift.engine.weights.text_files import read_json, read_text

TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
SPACE_AFTER_JINJA_TAG = re.compile(r"(?<=%\})(\s+\Z|[ \t]+$)", re.MULTILINE)  # At the end of the file, or of a line.


def find_sources(checkpoint: Checkpoint) -> dict[str, str]:
    """The templates `default` and `tool_use`, if they exist. Template files take precedence over the config."""
    if checkpoint.chat_template is not None:  # --chat-template replaces the model's own template.
        # White space that an editor left after a tag would end up in every prompt.
        sources = {"default": SPACE_AFTER_JINJA_TAG.sub("", checkpoint.chat_template)}
    elif checkpoint.is_gguf:
        sources = checkpoint.gguf_templates
    else:
        sources = sources_in_files(checkpoint.path) or sources_in_config(checkpoint.path)
    return {name: sources[name] for name in TEMPLATE_FILES if sources.get(name)}


def sources_in_files(folder: Path) -> dict[str, str]:
    return {name: read_text(folder / file) for name, file in TEMPLATE_FILES.items() if (folder / file).exists()}


def sources_in_config(folder: Path) -> dict[str, str]:
    config = read_json(folder / "chat_template.json") | read_json(folder / "tokenizer_config.json")
    match config.get("chat_template"):
        case str() as source:
            return {"default": source}
        case list() as entries:
            return {entry["name"]: entry["template"] for entry in entries}
        case dict() as sources:
            return sources
    return {}
