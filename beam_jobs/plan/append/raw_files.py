"""Tells which raw file each record came from, as an id need be unique only in its own file.

A file is known for this by the path that it first had, which outlasts a move and a correction.

A corpus's file mixes rows of several raw files, and a correction moves them to another. So the launch notes their raw
files on the piece, where the dataset keeps them even if the corpus goes. A raw file's name is a hash of the corpus's id
and the file's first path, so it outlasts a correction, and a move of either.
"""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq

from beam_jobs.corpus.data_folder import corpora_of, data_files
from beam_jobs.corpus.parquet import places_of_rows
from beam_jobs.job import Job
from beam_jobs.sources.formats.table import errors_naming_file
from beam_jobs.sources.io.streams import open_stored
from shard_format.io.stored_json import digest
from shard_format.rows.places import pieces_in
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

_FILES_AT_ONCE = 32
_NAME_LENGTH = 16
_RECORD_BITS = 47  # of a number that has a place's piece above its record


def with_raw_files(job: Job, base: Snapshot | None, files: list[Piece]) -> list[Piece]:
    """Returns a job's new files with their `raw_files` and `first_path`, where it or a later job needs those."""
    if not (job.layout.is_a_corpus or job.recipe.id_column or job.may_move_lots):
        return files
    if base:
        files = list(_with_first_paths(base, files, job.replaced))
    by_path = {file.path: file for file in files}
    for root in corpora_of(by_path):
        by_path |= {file.path: file for file in _traced(Snapshot.newest(root) or Snapshot.open(root), by_path)}
    return list(by_path.values())


def _with_first_paths(base: Snapshot, files: list[Piece], replaced: Mapping[tuple[str, str], str]) -> Iterator[Piece]:
    """A file takes that of its old version. One that takes another's place, as in log rotation, gets its own."""
    present = [line.piece for line in base.inputs if not line.is_replaced]
    taken = {_first_path(old) for old in present if old.size}
    # Nothing replaces an empty file, so the first to fill it takes over.
    inherited = {old.path: _first_path(old) for old in present if not old.size and _first_path(old) not in taken}
    inherited |= {replaced[old.key]: _first_path(old) for old in present if old.key in replaced}
    for file in files:
        first = inherited.get(file.path) or (f"{file.path} {file.version}" if file.path in taken else file.path)
        yield file if first == file.path else replace(file, first_path=first)


def names_in(corpus: Snapshot, piece: Piece) -> list[tuple[int, str]]:
    """Returns the names that a corpus gives the raw files behind one of its inputs, each after its first record."""
    own = piece.raw_files or [(0, _first_path(piece))]
    return [(record, digest([corpus.manifest.id, name], _NAME_LENGTH)) for record, name in own]


def _first_path(file: Piece) -> str:
    return file.first_path or file.path


def _traced(corpus: Snapshot, files: Mapping[str, Piece]) -> list[Piece]:
    """Returns those of the files that are this corpus's. It opens only the ones that may mix raw files."""
    units = dict(corpus.units())
    first_lines = dict(zip(data_files(corpus), corpus.index["first_piece"].tolist(), strict=True))

    def traced(file: Piece) -> Piece:
        starts, names = [], []
        for number, line in enumerate(units[first_lines[file.path]]):
            for record, name in names_in(corpus, line.piece):
                starts.append((number << _RECORD_BITS) + record)
                names.append(name)
        runs = [(0, names[0])]
        if len(set(names)) > 1:
            with errors_naming_file(file), open_stored(file) as stream:
                places = places_of_rows(pq.read_metadata(stream))
            rows = (pieces_in(places) << _RECORD_BITS) + places["record"].astype(np.int64)
            numbers = np.searchsorted(starts, rows, side="right") - 1
            runs = [(row, names[numbers[row]]) for row in np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()]
        return replace(file, raw_files=tuple(runs))

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        return list(pool.map(traced, [file for path, file in files.items() if path in first_lines]))
