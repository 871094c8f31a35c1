"""Exports a pretraining dataset for TFDS: ArrayRecord of tf.Example, with a chunk's token ids in each."""

import re
from collections.abc import Iterator

import numpy as np

from beam_jobs.sources.catalogues import require
from beam_jobs.sources.tf_example import serialize_ids
from shard_format import UsageError, storage
from shard_format.rows import TOKENS, TRAINED, decode_rows
from shard_format.shards import write_array_record
from shard_format.snapshot import Snapshot

FEATURE = "ids"


def export_tfds(snapshot: Snapshot, output: str) -> dict[str, int]:
    """Returns the examples in each split. The metadata is written last, so an unfinished export does not open."""
    layout = snapshot.manifest.layout
    extras = [column.name for column in layout.columns[1:]]
    if layout.task != "pretrain" or extras:
        lost = "its loss mask" if layout.task != "pretrain" or TRAINED in extras else f"the column {extras[0]}"
        raise UsageError(
            f"An export of {snapshot.root} ({layout.task}) would lose {lost}: pre-tokenized TFDS data is only ids, "
            "and MaxText trains on all of them. Read it with reader.maxtext_adapter."
        )
    name = "tokenmill_" + re.sub(r"[^a-z0-9]+", "_", snapshot.root.rpartition("/")[2].lower()).strip("_")
    if any(
        not re.fullmatch(rf"{name}-\w+\.array_record-\d+-of-\d+", file) and not file.endswith(storage.DRAFT_SUFFIX)
        for file in storage.listing(output)
    ):
        raise UsageError(f"{output} is not empty. Choose another --output.")
    for leftover in storage.listing(output):  # of an unfinished export, perhaps of another snapshot
        storage.remove(f"{output}/{leftover}")
    tfds = require("tensorflow_datasets", "tfds")
    splits = {"train": snapshot} | ({"validation": snapshot.held_out()} if snapshot.manifest.holdout else {})
    infos = []
    for split, source in splits.items():
        lengths, count = [], len(source.index)
        for shard in range(count):
            path = f"{output}/{name}-{split}.array_record-{shard:05d}-of-{count:05d}"
            with storage.draft(path) as local:
                lengths.append(write_array_record(local, _examples(source, shard)))
                storage.publish(local, path)
        infos += [tfds.core.SplitInfo(split, lengths, num_bytes=0)] if lengths else []
    features = tfds.features.FeaturesDict({FEATURE: tfds.features.Tensor(shape=(None,), dtype=np.int32)})
    description = f"Snapshot {snapshot.manifest.snapshot} of the tokenmill dataset {snapshot.manifest.id}."
    tfds.folder_dataset.write_metadata(
        data_dir=output, features=features, split_infos=infos, check_data=False, description=description
    )
    return {info.name: info.num_examples for info in infos}


def _examples(snapshot: Snapshot, shard: int) -> Iterator[bytes]:
    reader, count = snapshot.open_shard(shard), int(snapshot.index["rows"][shard])
    for first in range(0, count, 256):
        rows = decode_rows(snapshot.manifest.layout, list(map(reader.read, range(first, min(first + 256, count)))))
        for row, start, length in zip(rows.segment_rows(), rows.segment_starts(), rows.segments["length"], strict=True):
            yield serialize_ids(FEATURE, rows.values[TOKENS][row, start : start + length].tolist())
