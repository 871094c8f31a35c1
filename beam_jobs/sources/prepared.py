"""A prepared pretraining dataset as a source: its chunks are joined back into documents of token ids."""

from functools import lru_cache
from itertools import groupby

import numpy as np

from beam_jobs.sources.reading import Reading, Records
from shard_format import UsageError, storage
from shard_format.inputs import Piece
from shard_format.manifest import MANIFEST, Manifest, load_manifest
from shard_format.rows import TRAINED, decode_rows
from shard_format.shards import indexed_shard, open_array_record
from shard_format.snapshot import Snapshot

FORMAT = "tokenmill"


def is_dataset(path: str) -> bool:
    """Finished or not: the shards of an unfinished one must not be taken for ordinary input files."""
    signs = ((MANIFEST, "snapshots"), ("runs", "receipts"))
    return any(all(storage.exists(f"{path}/{part}") for part in parts) for parts in signs)


def pieces(root: str) -> list[Piece]:
    snapshot = Snapshot.open(root)
    manifest = snapshot.manifest
    if manifest.layout.task != "pretrain":
        raise UsageError(f"{root} is a {manifest.layout.task} dataset. Only a pretraining dataset can be an input.")
    if cut := manifest.tally.get("tokens_cut"):
        raise UsageError(f"{root} was truncated and lacks {cut:,} tokens. Prepare it again from its own inputs.")
    return [Piece(f"{root}/{s.path}", FORMAT, s.bytes, s.sha256) for s in map(indexed_shard, snapshot.index)]


def root_of(piece: Piece) -> str:
    return piece.path.rpartition("/shards/")[0]


@lru_cache(maxsize=8)
def _manifest(root: str, shard_version: str) -> Manifest:
    return load_manifest(root)


def read(piece: Piece, reading: Reading) -> Records:
    manifest = _manifest(root_of(piece), piece.version)
    try:
        rows = decode_rows(manifest.layout, open_array_record(piece.url).read_all())
    except RuntimeError as error:
        raise OSError(str(error)) from None
    segments = rows.segments
    starts = rows.segment_rows() * manifest.layout.capacity + rows.segment_starts()
    stops = starts + segments["length"]
    if manifest.identity["settings"].get("bos_every_chunk"):
        starts += segments["offset"] > 0
    columns = {name: v.reshape(-1, *v.shape[2:]) for name, v in rows.values.items() if name != TRAINED}
    sources = list(zip(segments["piece"].tolist(), segments["record"].tolist(), strict=True))
    order = np.lexsort((segments["offset"], segments["record"], segments["piece"])).tolist()
    for position, (_, chunks) in enumerate(groupby(order, sources.__getitem__)):  # a document never spans shards
        windows = [slice(starts[chunk], stops[chunk]) for chunk in chunks]
        yield position, {name: np.concatenate([flat[w] for w in windows]) for name, flat in columns.items()}
