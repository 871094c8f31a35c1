"""A prepared pretraining dataset as a source: its chunks are joined back into documents of token ids."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from beam_jobs.hashes import Hashes
from beam_jobs.job import MAIN
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError, UsageError
from shard_format.arithmetic import bounds_of, starts_of
from shard_format.io import storage
from shard_format.io.shard_readers import whole_shard
from shard_format.manifest import HOLDOUT, MANIFEST, snapshot_numbers
from shard_format.rows.examples import Unpacked
from shard_format.rows.places import Place, pieces_in, places_in
from shard_format.rows.segments import TOKENS, TRAINED
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, RecordId, attachments_of_kind
from shard_format.tables.inputs import ORIGIN_BITS, FirstSource, Piece
from shard_format.tables.shards import indexed_shard
from shard_format.tally import Count

FORMAT = "tokenmill"


class StoredDocument(dict[str, Any]):
    """A record of a dataset: its tokens and per-token columns."""

    id: RecordId | None = None
    payloads: dict[str, bytes]
    essence: int | None = None


def is_dataset(path: str) -> bool:
    """Returns whether a folder is a dataset. An unfinished one counts: its shards are not ordinary input files."""

    def has(*names: str) -> bool:
        return all(storage.exists(f"{path}/{name}") for name in names)

    return has(MANIFEST, "snapshots") or has("runs", "receipts")


def pieces(root: str) -> list[Piece]:
    """Returns a piece for each shard, or refuses a dataset whose documents cannot be put together again."""
    snapshot = Snapshot.open(root)
    layout = snapshot.manifest.layout
    if not layout.row_kind.holds_documents:
        raise UsageError(f"{root} is a {layout.task} dataset. Only a pretraining dataset can be an input.")
    if cut := snapshot.manifest.counts[Count.TOKENS_CUT]:
        raise UsageError(f"{root} was truncated and lacks {cut:,} tokens. Prepare it again from its own inputs.")
    return [
        Piece(f"{split.root}/{shard.path}", FORMAT, shard.bytes, shard.sha256, split=name)
        for name, split in zip((MAIN, HOLDOUT), snapshot.splits(), strict=False)
        for shard in map(indexed_shard, split.index)
    ]


def root_of(piece: Piece) -> str:
    return piece.path.rpartition("/shards/")[0]


def first_sources(piece: Piece) -> tuple[FirstSource, ...]:
    """Returns the raw files that a shard's documents came from. `read` numbers its records by them."""
    return tuple(source for sources in _sources_by_piece(piece) for source in sources)


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each document of a shard as a record, with its tokens and per-token columns, in the order of the input.

    Its position holds its first source's number and its own number there.
    """
    snapshot, shard = _find_shard(piece)
    manifest = snapshot.manifest
    ids, essences = snapshot.ids(shard), _essences_in(snapshot, shard)
    with whole_shard(piece.url, piece.size, sha256=piece.version) as reader:
        records = reader.read_all()
    documents = Unpacked.of(manifest.layout, records).documents(manifest)
    segments = documents.chunks.segments
    source_numbers = pieces_in(segments)
    if manifest.rules.reads_ids:  # its pieces may be shards too, each with several sources
        source_numbers = starts_of(np.array(list(map(len, _sources_by_piece(piece)))))[source_numbers]
    positions = (source_numbers << ORIGIN_BITS) + segments["record"].astype(np.int64)
    columns = dict(documents.chunks.values)
    if not manifest.rules.loss_mask:  # then a mask only marks the BOS of later chunks
        columns.pop(TRAINED, None)
    windows = pairwise(bounds_of(segments["length"]).tolist())
    places = places_in(segments)
    for number, (position, (start, stop)) in enumerate(zip(positions.tolist(), windows, strict=True)):
        document = StoredDocument({name: values[start:stop] for name, values in columns.items()})
        document.id = ids.get(places[number])
        document.essence = essences.get(places[number])
        document.payloads = {name: parts[number] for name, parts in documents.payloads.items()}
        yield position, document


def texts(piece: Piece, reading: Reading) -> Iterator[str]:
    """Yields each document of a shard, decoded."""
    snapshot, _ = _find_shard(piece)
    for _, document in read(piece, reading):
        yield snapshot.model.decode(snapshot.manifest.tokenizer.without_edges(document[TOKENS].tolist()))


def _essences_in(snapshot: Snapshot, shard: int) -> dict[Place, int]:
    """They are of the texts, which decoding may not give back."""
    block = int(snapshot.index[shard]["block"])
    stored = attachments_of_kind(snapshot.lines_of_unit(shard)[0].attachments, Kind.HASHES, block)
    return Hashes.load(snapshot.root, stored[0]).essences_by_place() if stored else {}


@lru_cache(maxsize=4)
def _open_dataset(root: str, number: int | None = None) -> tuple[Snapshot, dict[str, int]]:
    """Returns a snapshot, and its shards' numbers by their paths."""
    snapshot = Snapshot.open(root, number)
    return snapshot, {snapshot.shard_path(shard): shard for shard in range(len(snapshot.index))}


def _find_shard(piece: Piece) -> tuple[Snapshot, int]:
    """Returns a snapshot that holds a shard, and its number there. The snapshot stays open for its other shards."""
    for _ in range(2):
        snapshot, shards = _open_dataset(root_of(piece))
        if piece.path in shards:
            return snapshot, shards[piece.path]
        _open_dataset.cache_clear()  # it has changed since it was opened
    for number in reversed(snapshot_numbers(root_of(piece))):  # a removal or an undo has come since
        snapshot, shards = _open_dataset(root_of(piece), number)
        if piece.path in shards:
            return snapshot, shards[piece.path]
    raise DataError(f"{piece.path} is no longer a shard of its dataset, which has been purged or made anew.")


def _sources_by_piece(piece: Piece) -> list[tuple[FirstSource, ...]]:
    snapshot, shard = _find_shard(piece)
    return [line.first_sources for line in snapshot.lines_of_unit(shard)]
