"""`--partition-by`: each value's folder, and the part of a shard's name that stands for it.

A folder is not named `column=value`: Arrow refuses those if the files have the column too, and `datasets` finds the
column only in the files. A null value goes to the folder `none`.
"""

import math
import re
from typing import Any
from urllib.parse import quote

from beam_jobs.bad_records import BadRecord
from beam_jobs.columns import describe, unwrapped
from shard_format import DataError
from shard_format.io.stored_json import digest
from shard_format.manifest import Manifest
from shard_format.reasons import Rejection
from shard_format.tally import Group

MOST_PARTITIONS = 2500
NO_VALUE = "none"
_LONGEST_FOLDER = 200  # bytes
_UNSAFE = re.compile(r"^[._]|\.$|[^\w.+-]")  # many readers pass over a name that starts so
_KEY_LENGTH = 12


def folder_of(value: Any, column: str) -> str:
    """`de` gives `de`, 2.7 gives `3`, and `C#` gives `C%23`."""
    value = unwrapped(value.tolist() if hasattr(value, "tolist") else value)
    if value is None or value == "" or (isinstance(value, float) and not math.isfinite(value)):
        return NO_VALUE
    if isinstance(value, list | dict | bytes):
        raise BadRecord(Rejection.BAD_PAYLOAD, f"`{column}` is {describe(value)}, which cannot be a folder's name")
    text = str(math.floor(value + 0.5) if isinstance(value, float) else value)
    folder = _UNSAFE.sub(_escaped, text.lower() if isinstance(value, bool) else text)
    if len(folder.encode()) > _LONGEST_FOLDER:
        raise BadRecord(Rejection.BAD_PAYLOAD, f"`{column}` is too long for a folder's name")
    return folder


def check_count(folders: int) -> None:
    if folders > MOST_PARTITIONS:
        raise DataError(f"--partition-by gives over {MOST_PARTITIONS:,} folders. Choose a column with fewer values.")


def stem_in(folder: str, block_stem: str) -> str:
    """The index has no room for a folder's whole name."""
    return f"{block_stem}-{digest(folder, _KEY_LENGTH)}" if folder else block_stem


class Folders:
    """Those of one snapshot."""

    def __init__(self, manifest: Manifest) -> None:
        """A manifest is data, so a name that could lead out of `data/` is passed over."""
        names = manifest.counts.group(Group.PARTITION_FILES)
        self._by_key = {digest(name, _KEY_LENGTH): name for name in names if not _UNSAFE.search(name.replace("%", "x"))}

    def of(self, stem: str) -> str:
        return self._by_key.get(stem.rpartition("-")[2], "")


def _escaped(match: re.Match[str]) -> str:
    return {".": "%2E", "_": "%5F", "~": "%7E"}.get(match[0]) or quote(match[0], safe="", errors="backslashreplace")
