"""Exports a pretraining dataset for TFDS: ArrayRecord of tf.Example, with a chunk's token ids in each."""

import re
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np

from beam_jobs.export.target import Counts, Part, Target, parts_of
from beam_jobs.sources.discovery.catalogues import import_extra
from beam_jobs.sources.formats.tf_example import serialize_ids
from shard_format import UsageError
from shard_format.arithmetic import bounds_of
from shard_format.io import storage
from shard_format.rows.examples import Unpacked
from shard_format.snapshot import Snapshot
from shard_format.tables.shards import write_array_record

FEATURE = "ids"
_METADATA_FILES = ("features.json", "dataset_info.json")  # TFDS opens a folder only once it has the last


class Tfds(Target):
    def check(self) -> None:
        self.refuse_unless_only_ids("pre-tokenized TFDS data")
        if self.snapshot.manifest.row_setting("bos_every_chunk"):
            raise UsageError(
                f"An export of {self.snapshot.root} would lose its loss mask, which --bos-every-chunk needs. "
                "Export it --to parquet or --to megatron."
            )
        import_extra("tensorflow_datasets", "tfds")
        self.refuse_unless_empty()

    def write(self, part: Part, split: Snapshot, unpacked: Unpacked) -> int:
        tokens = unpacked.column()
        windows = pairwise(bounds_of(unpacked.chunks.segments["length"]).tolist())
        path = f"{self.staging}/{self._file_name(part)}"
        with storage.draft(path) as local:
            count = write_array_record(local, (serialize_ids(FEATURE, tokens[a:b].tolist()) for a, b in windows))
            storage.publish(local, path)
        return count

    def finish(self, counts: Counts) -> dict[str, str]:
        names = list(map(self._file_name, parts_of(counts)))
        self._write_metadata(names, counts)
        return {name: f"{self.output}/{name}" for name in (*names, *_METADATA_FILES)}

    def advice(self) -> list[str]:
        length = self.snapshot.manifest.layout.length
        files = f"{self.output}/*-train.array_record-*"
        return [
            "For MaxText:",
            f"  dataset_type=grain grain_file_type=arrayrecord grain_train_files='{files}'",
            f"  train_data_columns=[{FEATURE}] tokenize_train_data=false max_target_length={length}",
            "MaxText will pack and mask in its own way: it trains no token that equals its pad id.",
            *self.kept_columns_left_out(),
        ]

    def _file_name(self, part: Part) -> str:
        name = re.sub(r"[^a-z0-9]+", "_", self.snapshot.root.rpartition("/")[2].lower()).strip("_")
        return f"tokenmill_{name}-{part.split}.array_record-{part.numbered}"

    def _write_metadata(self, names: list[str], counts: Counts) -> None:
        """Has TFDS describe a local folder of empty files with the right names, as it cannot reach every store."""
        tfds = import_extra("tensorflow_datasets", "tfds")
        manifest = self.snapshot.manifest
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary, self.output.rpartition("/")[2])  # a name such as 2.0.0 is the dataset's version
            folder.mkdir()
            for name in names:
                (folder / name).touch()
            tfds.folder_dataset.write_metadata(
                data_dir=folder,
                features=tfds.features.FeaturesDict({FEATURE: tfds.features.Tensor(shape=(None,), dtype=np.int32)}),
                split_infos=[tfds.core.SplitInfo(split, own, num_bytes=0) for split, own in counts.items()],
                check_data=False,
                description=f"Snapshot {manifest.snapshot} of the tokenmill dataset {manifest.id}.",
            )
            for name in _METADATA_FILES:
                storage.write(f"{self.staging}/{name}", (folder / name).read_bytes())
