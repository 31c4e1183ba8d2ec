"""Checks a finished answer or call against its whole schema, for what the grammar could not hold."""

import json
from typing import Any

import jsonschema_rs

from chairlift.engine.errors import RequestError

PATTERNS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000)  # No pattern may hold up other streams.


def make_validator(schema: dict[str, Any]) -> jsonschema_rs.Validator:
    """Raises ValueError for a schema that is not valid. References are never fetched."""
    return jsonschema_rs.validator_for(schema, validate_formats=True, pattern_options=PATTERNS, offline=True)


def check_output(text: str, schema: dict[str, Any], subject: str, field: str) -> None:
    try:
        make_validator(schema).validate(json.loads(text))
    except jsonschema_rs.ValidationError as error:
        place = ".".join(map(str, error.instance_path)) or "the top level"
        raise RequestError.invalid(
            field, f"{subject} does not fit its schema at {place}: {error.message[:300]}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise RequestError.invalid(field, f"{subject} could not be checked against its schema: {error}") from None
