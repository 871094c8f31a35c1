"""Records that are tokenized already, with any per-token columns that travel beside the ids."""

from typing import Any

import numpy as np

from beam_jobs.recipe import Recipe
from beam_jobs.sources.columns import describe, find, require
from beam_jobs.sources.reading import BadRecord, Extractor
from shard_format import UsageError
from shard_format.rows import TOKENS, TRAINED, Array, Column, Layout

_DTYPES = ("int8", "uint8", "int16", "uint16", "int32", "float16", "float32")
_BATCH_KEYS = ("inputs", "targets")


def column_names(recipe: Recipe) -> list[str]:
    return [entry.partition(":")[0] for entry in recipe.token_columns]


def holds_ids(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def extra_columns(recipe: Recipe, record: dict[str, Any], ids_column: str) -> list[Column]:
    """The shape of each named column, and its type unless the recipe gives one, from a first record."""
    columns, length = [], len(require(record, ids_column))
    for entry in recipe.token_columns:
        name, _, dtype = entry.partition(":")
        if name in (TOKENS, TRAINED) or name.partition("_")[0] in _BATCH_KEYS:
            raise UsageError(f"The token column `{name}` would clash with a key of the batch. Rename it.")
        values = _numbers(require(record, name), name)
        dtype = dtype or ("float32" if values.dtype.kind == "f" else "int32")
        if dtype not in _DTYPES:
            raise UsageError(f"--token-columns {entry}: the type must be one of {', '.join(_DTYPES)}.")
        is_flattened = values.ndim == 1 and len(values) > length  # tf.Example has no nested lists
        shape = (len(values) // length,) if is_flattened else values.shape[1:]
        columns.append(Column(name, np.dtype(dtype).str, shape))
    return columns


def ids_extractor(name: str, layout: Layout) -> Extractor:
    tokens, *extras = (column for column in layout.columns if column.name != TRAINED)

    def extract(record: dict[str, Any]) -> tuple[dict[str, Array], bytes]:
        from_dataset = isinstance(find(record, TOKENS), np.ndarray)
        ids = _numbers(require(record, TOKENS if from_dataset else name), name)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise BadRecord("a column is not a list of token ids", f"`{name}`")
        if ids.size and not 0 <= ids.min() <= ids.max() < layout.vocab_size:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            detail = f"{wrong}, where there are {layout.vocab_size} tokens"
            raise BadRecord("a token id is outside the vocabulary", detail, "Give the --tokenizer that made the ids")
        example = {TOKENS: ids.astype(tokens.dtype)}
        example |= {column.name: _per_token(record, column, len(ids)) for column in extras}
        return example, example[TOKENS].tobytes()

    return extract


def _numbers(value: Any, name: str) -> Array:
    try:
        values = np.asarray(value)
    except ValueError:
        raise BadRecord("a column's lists differ in length", f"`{name}`") from None
    if values.ndim == 0 or values.dtype.kind not in "iufb":
        raise BadRecord("a column is not a list of numbers", f"`{name}` is {describe(value)}")
    return values


def _per_token(record: dict[str, Any], column: Column, length: int) -> Array:
    values, shape = _numbers(require(record, column.name), column.name), (length, *column.shape)
    if values.shape not in (shape, (np.prod(shape),)):
        raise BadRecord("a token column does not fit its tokens", f"`{column.name}` is {values.shape}, not {shape}")
    with np.errstate(all="ignore"):
        stored = values.reshape(shape).astype(column.dtype)
    kept = np.isfinite(stored) == np.isfinite(values).reshape(shape)
    if not (kept if stored.dtype.kind == "f" else stored == values.reshape(shape)).all():
        remedy = f"Give a wider type, such as --token-columns {column.name}:float32"
        raise BadRecord("a token column does not fit its type", f"`{column.name}` as {stored.dtype}", remedy)
    return stored
