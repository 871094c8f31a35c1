"""Writes rows as shards and reads them back: as ArrayRecord for a dataset, and as Parquet for a corpus."""

import hashlib
from collections.abc import Sequence

from beam_jobs.corpus.partitions import check_count, stem_in
from beam_jobs.corpus.rows import by_folder
from shard_format import DatasetError
from shard_format.errors import REPAIR_REMEDY
from shard_format.images.files import ImageSource, images_in, placed, write_images
from shard_format.io import storage
from shard_format.io.array_records import open_extents
from shard_format.rows.codec import decode_payloads
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, Images
from shard_format.rules import Rules
from shard_format.snapshot import Snapshot
from shard_format.tables.shards import Shard, write_shard
from shard_format.tally import Count, Group, Tally


def divided(unit: str, block: int, rows: list[bytes], layout: Layout, tally: Tally) -> dict[str, list[bytes]]:
    """Returns a block's shards by their stems: one, or one for each partition, which is counted."""
    block_stem = f"{unit}-{block:05d}"
    if not layout.is_a_corpus:
        return {block_stem: rows} if rows else {}
    folders = by_folder(rows)
    check_count(len(folders))
    for folder in filter(None, folders):
        tally.update({Group.PARTITION.key(folder): len(folders[folder]), Group.PARTITION_FILES.key(folder): 1})
    return {stem_in(folder, block_stem): own for folder, own in folders.items()}


def write_rows(
    root: str,
    stem: str,
    rows: Sequence[bytes],
    layout: Layout,
    rules: Rules,
    images: ImageSource,
    only_as: Shard | None = None,
) -> Shard:
    """As `write_shard`. A corpus's is not named as Parquet, so that no glob takes it beside its copy in `data/`."""
    if layout.images:  # the shard comes first, so that a purge can judge the images by it
        rows = placed(layout, rows)
        shard = write_shard(root, stem, rows, only_as)
        if only_as in (None, shard):
            write_images(f"{root}/{shard.path}", images_in(layout, rows), images)
        return shard
    if not rules.corpus_columns:
        return write_shard(root, stem, rows, only_as)
    from beam_jobs.corpus.parquet import as_parquet

    content = as_parquet(rows, rules)
    sha256 = hashlib.sha256(content).hexdigest()
    shard = Shard(f"shards/{stem}-{sha256[:8]}.corpus", len(rows), len(content), sha256)
    if only_as in (None, shard):
        storage.write(f"{root}/{shard.path}", content)
    return shard


def image_counts(layout: Layout, rows: Sequence[bytes]) -> Tally:
    """Counts those of one shard."""
    if not layout.images:
        return Tally()
    shown = sum(map(len, Images(layout).values_of(decode_payloads(layout, rows)[IMAGES])))
    return Tally({Count.IMAGES: shown, Count.IMAGE_BYTES: sum(image.bytes for image in images_in(layout, rows))})


def rows_in(content: bytes, layout: Layout) -> list[bytes]:
    if layout.is_a_corpus:
        from beam_jobs.corpus.parquet import from_parquet

        return from_parquet(content)
    with open_extents(len(content), [(0, content)]) as reader:
        return list(reader.read_all())


def read_rows(split: Snapshot, shard: int) -> list[bytes]:
    """Returns all of a shard's rows, once its checksum has been checked."""
    if not split.manifest.layout.is_a_corpus:
        return split.read_shard(shard)
    content = storage.read_dataset_file(split.shard_path(shard))
    if hashlib.sha256(content).hexdigest() != split.shard(shard).sha256:
        raise DatasetError(f"Shard {split.shard_path(shard)} has the wrong checksum. {REPAIR_REMEDY}")
    return rows_in(content, split.manifest.layout)


def as_read_back(rows: list[bytes], layout: Layout, rules: Rules) -> list[bytes]:
    """Images get their places, and Parquet rounds a measure to 32 bits."""
    if layout.images:
        return placed(layout, rows)
    if not layout.is_a_corpus:
        return rows
    from beam_jobs.corpus.parquet import as_parquet

    return rows_in(as_parquet(rows, rules), layout)
