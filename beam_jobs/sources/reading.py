"""What the source formats share: their settings, and what they yield."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from beam_jobs.recipe import Recipe


class BadRecord(Exception):
    """One record cannot be used. Sources yield it in the record's place; later stages raise it."""

    def __init__(self, reason: str, detail: str = "", remedy: str = "Mend or remove the record") -> None:
        super().__init__(reason, detail, remedy)
        self.reason = reason  # the same for all records of one kind, so that they can be counted
        self.cause = f"{reason} ({detail})" if detail else reason
        self.remedy = remedy


def too_large(limit: int) -> BadRecord:
    return BadRecord("the record is too large", f"over {limit:,} bytes", "Raise --max-record-bytes")


def bad_encoding(detail: str) -> BadRecord:
    return BadRecord("the text is not valid Unicode", detail, "Give the file's --encoding, or mend the record")


# (position, record). The position is the line or record number from 0, and a blank line's record is None.
Records = Iterator[tuple[int, Any]]
# record -> (example, its content). The content gives the example's size, and is what a held-out split hashes.
Extractor = Callable[[dict[str, Any]], tuple[Any, str | bytes]]


@dataclass(frozen=True)
class Reading:
    recipe: Recipe
    columns: tuple[str, ...]  # the ones that the task may look for
    only_these: bool  # whether the others need not be read

    def wanted(self, names: Iterable[str]) -> list[str]:
        """Those of a file's top-level columns that `columns` refer to."""
        folded = {form.casefold() for column in self.columns for form in (column, column.partition(".")[0])}
        return [name for name in names if name.strip().casefold() in folded]
