"""WebDataset: an archive whose consecutive members share a stem, such as `7.jpg`, `7.txt` and `7.json`."""

import json
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import Any

from beam_jobs.bad_records import BadRecord, bad_encoding, too_large
from beam_jobs.sources.discovery.file_names import is_bookkeeping, is_photo
from beam_jobs.sources.io.archive_entries import ArchiveEntry
from beam_jobs.sources.reading import Reading
from shard_format.reasons import Rejection

KEY = "__key__"
_TEXTS = ("txt", "text", "caption", "cls")


def is_webdataset(names: list[str]) -> bool:
    """Most of its photos have a text or a JSON file beside them."""
    photos = {_stem(name) for name in names if is_photo(name) and not is_bookkeeping(name)}
    described = photos & {_stem(name) for name in names if name.lower().rpartition(".")[2] in (*_TEXTS, "json")}
    return len(described) > len(photos) / 2


def samples(
    entries: list[ArchiveEntry], content_of: Callable[[ArchiveEntry], bytes], reading: Reading
) -> Iterator[Any]:
    """Yields a record for each stem. A member's extension is its column, and a JSON object's keys are columns too."""
    files = [each for each in entries if each.open and not each.is_superseded and not is_bookkeeping(each.name)]
    first_places: dict[str, int] = {}
    for entry in files:  # `tar` lists a folder's files in any order
        first_places.setdefault(_stem(entry.name), len(first_places))
    for stem, members in groupby(
        sorted(files, key=lambda each: first_places[_stem(each.name)]), lambda each: _stem(each.name)
    ):
        try:
            yield _record(stem, list(members), content_of, reading)
        except BadRecord as bad:
            bad.cause = f"in {stem}: {bad.cause}"
            yield bad.with_traceback(None)


def _record(
    stem: str, members: list[ArchiveEntry], content_of: Callable[[ArchiveEntry], bytes], reading: Reading
) -> dict[str, Any]:
    if sum(each.size for each in members) > reading.max_record_bytes:
        raise too_large(reading.max_record_bytes)
    columns: dict[str, Any] = {}
    for entry in members:
        column = entry.name[len(stem) + 1 :].lower()
        kind, content = column.rpartition(".")[2], content_of(entry)
        try:
            text = content.decode(reading.encoding).removeprefix("\ufeff") if kind in (*_TEXTS, "json") else None
            columns[column] = content if text is None else json.loads(text) if kind == "json" else text.strip()
        except UnicodeError:
            raise bad_encoding(f"`{column}` is not {reading.encoding}") from None
        except (ValueError, RecursionError) as error:
            raise BadRecord(Rejection.BAD_JSON_FIELD, f"`{column}`: {error}") from None
    described = columns.pop("json") if isinstance(columns.get("json"), dict) else {}
    if any(is_photo(f".{column}") for column in columns):  # which its JSON may also name
        described = {name: value for name, value in described.items() if name not in ("image", "images")}
    return {KEY: stem, **described, **dict(sorted(columns.items(), key=lambda each: (len(each[0]), each[0])))}


def _stem(name: str) -> str:
    """It ends at the first dot of the file's own name."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]
