"""The plan: which files are still to do, and how they are cut into work units.

It depends on the inputs and the recipe, never on the number of workers.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from beam_jobs.job import Job, digest
from beam_jobs.recipe import Recipe, flag
from beam_jobs.sources import FORMATS, naming
from beam_jobs.sources.streams import codec
from beam_jobs.tasks import TASKS
from shard_format import UsageError, storage
from shard_format.inputs import Piece, as_json
from shard_format.manifest import committed_snapshots
from shard_format.snapshot import Snapshot

_MIB = 1 << 20
_MOST_PIECES = 4096  # in a unit: each costs an open, and on an object store that is most of a small file's time


@dataclass(frozen=True)
class Unit:
    key: str  # of the recipe's fingerprint and the pieces' versions, so no other run's receipts can be mistaken for it
    pieces: tuple[Piece, ...]
    cutting: dict[str, int]  # see `cutting`
    finished_blocks: frozenset[int] = frozenset()


def newest_snapshot(root: str) -> Snapshot | None:
    """The newest that was committed, even by a run that died before it could update `manifest.json`."""
    numbers = committed_snapshots(root)
    return Snapshot.open(root, numbers[-1]) if numbers else None


def pending_files(job: Job, files: list[Piece]) -> list[Piece]:
    """The files that the dataset does not hold yet. Refuses to change a dataset in any other way."""
    if storage.is_local(job.root) and storage.filesystem(job.root).isfile(job.root):
        raise UsageError(f"--output {job.root} is a file. Give a folder.")
    return new_files(job, newest_snapshot(job.root), files)


def new_files(job: Job, existing: Snapshot | None, files: list[Piece]) -> list[Piece]:
    if existing is None:
        return files
    advice = "Choose another --output, or delete the folder."
    if differences := "; ".join(_differences(existing.manifest.identity, job.identity)):
        raise UsageError(f"{job.root} already holds a dataset from another recipe: {differences}. {advice}")
    consumed = {row.piece.path: row.piece for row in existing.inputs}
    for file in files:
        if (old := consumed.get(file.path)) and (old.version, old.selection) != (file.version, file.selection):
            change = f"size and stamp {old.version}, now {file.version}"
            change = change if old.version != file.version else f"records {old.selection}, now {file.selection}"
            raise UsageError(f"{file.path} has changed since it went into {job.root} ({change}). {advice}")
    if not files or not (job.recipe.append or consumed.keys() == {file.path for file in files}):
        raise UsageError(f"{job.root} already holds a dataset from other inputs. To add files, use --append. {advice}")
    return [file for file in files if file.path not in consumed]


def _differences(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    old, new = ({**identity, **identity["settings"], "settings": None} for identity in (old, new))
    names = {"tokenizer": "the tokenizer or chat template", "formatter_code": "the formatter's code"}
    for key in sorted(old.keys() | new.keys()):
        if old.get(key) != new.get(key):
            name = names.get(key) or (f"{key} ({flag(key)})" if key in Recipe.model_fields else key)
            yield f"{name} was {old.get(key, 'the default')} and is now {new.get(key, 'the default')}"


def data_bytes(file: Piece) -> int:
    """A guess at the size once decompressed."""
    return file.size * (3 if codec(file.path) else FORMATS[file.format].expansion)


def block_bytes(recipe: Recipe, total: int) -> int:
    """A block wastes up to a row, so it should hold thousands: 16 MiB at length 2048.

    A small corpus gets an even number of units, four at least, and a huge one larger blocks, so fewer shards.
    """
    usual = max(4 * _MIB, recipe.max_target_length * 8192)
    if total < 16 * usual:
        usual = max(_MIB, -(-total // max(4, total // usual // 2 * 2)))
    return recipe.block_bytes or min(max(usual, 1 << (total // 1024).bit_length()), 256 * _MIB)


def cutting(recipe: Recipe, block_bytes: int) -> dict[str, int]:
    """What decides where a unit's blocks end. It may differ between the runs that make one dataset."""
    return {"block_bytes": block_bytes, "max_record_bytes": recipe.max_record_bytes, "max_nesting": recipe.max_nesting}


def plan_units(job: Job, files: list[Piece]) -> list[Unit]:
    target = block_bytes(job.recipe, sum(map(data_bytes, files)))
    reading = TASKS[job.recipe.task].reading(job.recipe)

    def cut(file: Piece) -> list[tuple[Piece, int]]:
        ranges = FORMATS[file.format].ranges
        with naming(file):
            found = ranges(file, reading, target) if ranges else []
        return [(replace(file, start=start, stop=stop), size) for start, stop, size in found]

    large = [file for file in files if data_bytes(file) > target * 1.25]
    with ThreadPoolExecutor(16) as pool:  # each needs a read of a footer or a first line
        parts = dict(zip(large, pool.map(cut, large), strict=True))
    groups: list[list[Piece]] = []
    filled = 0
    for file in files:
        for piece, size in parts.get(file) or [(file, data_bytes(file))]:
            if not groups or filled + size > target * 1.25 or len(groups[-1]) == _MOST_PIECES:
                groups.append([])
                filled = 0
            groups[-1].append(piece)
            filled += size
    fingerprint, cuts = job.fingerprint, cutting(job.recipe, target)
    return [Unit(digest([fingerprint, cuts, list(map(as_json, group))]), tuple(group), cuts) for group in groups]
