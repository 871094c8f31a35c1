"""A record's lists and objects, which CSV and Parquet often hold as text, or fill with nulls."""

import ast
import json
from collections.abc import Container
from contextlib import suppress
from typing import Any

from beam_jobs.bad_records import BadRecord
from shard_format.reasons import Rejection


def from_json_text(value: Any, name: str) -> Any:
    """Parses a string as JSON, and returns any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise BadRecord(Rejection.BAD_JSON_FIELD, f"`{name}`: {error}") from None


def from_cell(value: Any, name: str, *, holds_bytes: bool = False) -> Any:
    """Parses a string as JSON, or as the Python literal that pandas writes for a list."""
    try:
        return from_json_text(value, name)
    except BadRecord:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(parsed := ast.literal_eval(value.strip()), list | dict):
                return parsed if holds_bytes else checked_json(parsed, f"`{name}`")
        raise


def checked_json(value: Any, name: str) -> Any:
    """Returns the value if a template can write it. Parquet can hold dates, and JSON's escapes a lone surrogate."""
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, UnicodeError) as error:
        raise BadRecord(Rejection.NOT_PLAIN_JSON, f"{name}: {error}", "Store it as JSON text") from None
    return value


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def without_keys(fields: dict[str, Any], keys: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key not in keys}
