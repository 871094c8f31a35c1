"""WebDataset: an archive whose consecutive members share a stem, such as `7.jpg`, `7.txt` and `7.json`."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from beam_jobs.bad_records import BadRecord, bad_encoding, too_large
from beam_jobs.sources.discovery.file_names import is_bookkeeping, is_photo
from beam_jobs.sources.io.archive_entries import ArchiveEntry
from beam_jobs.sources.reading import Reading
from shard_format.reasons import Rejection

KEY = "__key__"
_OF_IMAGES = ("image", "images")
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
    files = [each for each in entries if each.open and not is_bookkeeping(each.name)]
    by_sample, seen = defaultdict(list), Counter[str]()
    for entry in files:  # `tar` lists a folder's files in any order, and joined archives may use a stem twice
        by_sample[_stem(entry.name), seen[entry.name]].append(entry)
        seen[entry.name] += 1
    for (stem, _), members in by_sample.items():
        try:
            yield _record(stem, members, content_of, reading)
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
    photos = {entry.name: entry.name[len(stem) + 1 :].lower() for entry in members if is_photo(entry.name)}
    described, used = _with_named_members(described, photos, columns)
    in_order = sorted(columns.keys() - used, key=lambda name: (len(name), name))  # 2.jpg before 10.jpg
    return {KEY: stem, **described, **{name: columns[name] for name in in_order}}


def _with_named_members(
    described: dict[str, Any], photos: dict[str, str], columns: dict[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    """Puts each photo where the JSON names it. Takes their columns by their members' names, and returns those used."""
    by_file_name = {name.rpartition("/")[2]: column for name, column in photos.items()}
    photos = photos | by_file_name | {column: column for column in photos.values()}
    used = set[str]()

    def with_members(value: Any, is_an_image: bool) -> Any:
        if isinstance(value, dict):
            is_a_part = is_an_image or (value is not described and "image" in str(value.get("type")))
            return {name: with_members(each, is_a_part or name in _OF_IMAGES) for name, each in value.items()}
        if isinstance(value, list):
            return [with_members(each, is_an_image) for each in value]
        if is_an_image and isinstance(value, str) and value in photos:
            used.add(photos[value])
            return columns[photos[value]]
        return value

    described = with_members(described, False)
    if photos and not used:  # it may name the file that the image was made of
        described = {name: value for name, value in described.items() if name not in _OF_IMAGES}
    return described, used


def _stem(name: str) -> str:
    """It ends at the first dot of the file's own name."""
    folder, slash, own = name.rpartition("/")
    return folder + slash + own.partition(".")[0]
