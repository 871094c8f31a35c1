"""The Beam transform of `tokenmill export`."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_jobs.export.target import SPLIT_NAMES, Counts, Part, Target
from beam_jobs.output.failures import reporting_failure
from shard_format import DataError
from shard_format.io import storage, stored_json
from shard_format.rows.examples import Unpacked


class Export(beam.PTransform):
    """Writes each shard's part on any worker, and then, at `counts_path`, how many examples each part has."""

    def __init__(self, target: Target, counts_path: str) -> None:
        super().__init__()
        self._target = target
        self._counts_path = counts_path

    def expand(self, begin: Any) -> Any:
        shards = {
            name: split.manifest.shards
            for name, split in zip(SPLIT_NAMES, self._target.snapshot.splits(), strict=False)
        }
        parts = begin | beam.Create(shards.items()) | beam.FlatMapTuple(_parts) | beam.Reshuffle()
        written = parts | "Write" >> beam.ParDo(_Write(self._target))
        join = beam.ParDo(_Join(self._target, shards, self._counts_path), beam.pvalue.AsIter(written))
        return begin | beam.Impulse() | "Join" >> join


def _parts(split: str, shards: int) -> Iterator[Any]:
    return ((split, shard, shards) for shard in range(shards))


class _Write(beam.DoFn):
    def __init__(self, target: Target) -> None:
        self._target = target

    def setup(self) -> None:
        self._splits = dict(zip(SPLIT_NAMES, self._target.snapshot.splits(), strict=False))

    def process(self, fields: tuple[str, int, int]) -> Iterator[tuple[str, int, int]]:
        part = Part(*fields)
        split = self._splits[part.split]
        with reporting_failure():
            count = self._target.write(part, split, Unpacked.of(split.manifest.layout, split.read_shard(part.shard)))
        yield part.split, part.shard, count


class _Join(beam.DoFn):
    def __init__(self, target: Target, shards: dict[str, int], counts_path: str) -> None:
        self._target = target
        self._shards = shards
        self._counts_path = counts_path

    def process(self, _: object, written: Iterable[tuple[str, int, int]]) -> None:
        found = {(split, shard): count for split, shard, count in written}
        with reporting_failure():
            if len(found) != sum(self._shards.values()):
                raise DataError(f"The runner wrote only {len(found):,} of the shards. Run the export again.")
            every = {split: [found[split, shard] for shard in range(count)] for split, count in self._shards.items()}
            counts: Counts = {split: own for split, own in every.items() if any(own)}
            self._target.join(counts)
            storage.write(self._counts_path, stored_json.encode(counts))
