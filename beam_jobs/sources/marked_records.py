"""Records that say of themselves that they are for evaluation, as `"split": "test"` does."""

from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

from beam_jobs.columns import unwrapped
from beam_jobs.sources.discovery.file_names import TRAIN, split_name

_MARKS = ("split", "data_split", "dataset_split", "partition", "subset", "set")
_HOLDERS = ("meta", "metadata", "extra_info")  # of a nested mark
_split_name = lru_cache(maxsize=256)(split_name)


def is_for_training(split: str) -> bool:
    """Takes a --split, such as `train_sft` or `train[:10%]`."""
    return split.startswith(TRAIN)


def is_for_evaluation(record: Any, tested: Container[str], wanted: str | None, prefix: str = "") -> bool:
    """A column that --where has `tested` is left to the user. The `wanted` split is that of the file's name."""
    if not isinstance(record, dict):
        return False
    marks, holders = _columns_among(tuple(record))
    for name in marks:
        if _split_in(name, record[name]) not in (None, TRAIN, wanted) and f"{prefix}{name}".casefold() not in tested:
            return True
    return bool(holders) and any(
        is_for_evaluation(record[name], tested, wanted, f"{prefix}{name}.") for name in holders
    )


def columns_with_marks(nested_names: dict[str, Iterable[str]]) -> list[str]:
    """Returns those of a table's columns that are marks or hold one, given the names inside each."""
    marks, holders = _columns_among(tuple(nested_names))
    return [*marks, *(name for name in holders if _columns_among(tuple(nested_names[name]))[0])]


@lru_cache(maxsize=4096)
def _columns_among(keys: tuple[Any, ...]) -> tuple[list[str], list[str]]:
    plain = {key: str(key).strip().casefold() for key in keys}
    return [key for key in keys if plain[key] in _MARKS], [key for key in keys if plain[key] in _HOLDERS]


def _split_in(column: str, value: Any) -> str | None:
    """`test_sft` is a split. In a column that may hold a subject, only the bare word counts."""
    value = unwrapped(value)
    found = _split_name(value.strip()) if isinstance(value, str) else None
    return found.split if found and ("split" in column.casefold() or not found.other_words) else None
