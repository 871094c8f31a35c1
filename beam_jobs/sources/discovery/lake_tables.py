"""Refuses the files of a Delta, Iceberg or Hudi table, unless they are known to hold just its live rows."""

import json
import posixpath
from collections import defaultdict
from urllib.parse import unquote

from shard_format import UsageError
from shard_format.io import storage

_EXPORT = "Export the live rows to Parquet with the table's own library, and give that."


def check_live(paths: list[str]) -> None:
    """`paths` are the Parquet files that a folder or a glob took in."""
    by_table = defaultdict(list)
    for path in paths:
        by_table[_above_partitions(posixpath.dirname(path))].append(path)
    for folder, files in by_table.items():
        if storage.is_folder(f"{folder}/_delta_log"):
            _check_delta(folder, files)
        elif storage.is_folder(f"{folder}/.hoodie") or _is_icebergs(folder):
            raise UsageError(f"{folder} is an Iceberg or Hudi table, whose files also hold deleted rows. {_EXPORT}")


def _above_partitions(folder: str) -> str:
    """Returns `web` for `web/year=2026/lang=en`."""
    while "=" in posixpath.basename(folder):
        folder = posixpath.dirname(folder)
    return folder


def _is_icebergs(folder: str) -> bool:
    table, name = posixpath.split(folder)
    return name == "data" and any(file.endswith(".metadata.json") for file in storage.sizes(f"{table}/metadata"))


def _check_delta(folder: str, files: list[str]) -> None:
    """Passes a table to which files have only ever been added."""
    commits = sorted(name for name in storage.sizes(f"{folder}/_delta_log") if name.endswith(".json"))
    actions = (
        json.loads(line) for name in commits for line in storage.read(f"{folder}/_delta_log/{name}").splitlines()
    )
    added = set()
    has_removals = False
    for action in actions:
        has_removals = has_removals or "remove" in action
        if "add" in action:
            added.add(f"{folder}/{unquote(action['add']['path'])}")
    if has_removals or not added.issuperset(files):
        raise UsageError(
            f"{folder} is a Delta table whose files may also hold deleted or superseded rows. {_EXPORT} For example: "
            "pyarrow.parquet.write_table(deltalake.DeltaTable(FOLDER).to_pyarrow_table(), 'live.parquet')"
        )
