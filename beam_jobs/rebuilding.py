"""Makes one shard's rows again from its sources: to check them, or to replace a damaged file."""

from itertools import takewhile

from beam_jobs import stages
from beam_jobs.gathering import read_blocks
from beam_jobs.job import ALGORITHMS_VERSION, Job
from beam_jobs.planning import Unit
from beam_jobs.recipe import Engine, Recipe
from beam_jobs.rejects import OWN_RECORDS
from beam_jobs.sampling import with_no_budget
from beam_jobs.sources import check_unchanged, naming
from beam_jobs.tasks.tools import Tools
from shard_format import DataError, storage
from shard_format.shards import indexed_shard, write_shard
from shard_format.snapshot import Snapshot


class Rebuilder:
    def __init__(self, snapshot: Snapshot, engine: Engine) -> None:
        manifest = snapshot.manifest
        if manifest.identity["algorithms"] != ALGORITHMS_VERSION:
            raise DataError(f"{snapshot.root} was made by a release that forms rows differently. Use that release.")
        recipe = Recipe(**manifest.recipe | {"output": snapshot.root})
        self._snapshot = snapshot
        self._job = with_no_budget(Job(recipe, manifest.tokenizer, manifest.layout, manifest.identity, "", 0))
        self._tools = Tools(self._job, engine=engine)

    def records(self, shard: int) -> list[bytes]:
        entry = self._snapshot.index[shard]
        rows = self._snapshot.inputs[int(entry["first_piece"]) :]
        first = rows[0]
        pieces = tuple(row.piece for row in takewhile(lambda row: row.unit == first.unit, rows))
        if first.piece.format == OWN_RECORDS:
            raise DataError("its records came from a PCollection, so there are no files to read again")
        for piece in pieces:
            with naming(piece):
                check_unchanged(piece)
        unit = Unit(first.unit, pieces, first.cutting, finished_blocks=frozenset(range(entry["block"])))
        job = with_no_budget(self._job, **first.cutting)
        block = next((b for b in read_blocks(job, unit) if b.split == self._snapshot.manifest.split), None)
        if block is None:
            raise DataError(f"{first.piece.path} now ends before this shard's records")
        return stages.block_records(stages.pack_block(stages.tokenize_block(block, self._tools), self._job), self._job)

    def repair(self, shard: int) -> None:
        """A shard's name ends in its checksum, so only the very same bytes can take its place."""
        root, wanted = self._snapshot.root, indexed_shard(self._snapshot.index[shard])
        stem = wanted.path.removeprefix("shards/").rpartition("-")[0]
        written = write_shard(root, stem, self.records(shard))
        if written != wanted:
            storage.remove(f"{root}/{written.path}")
            raise DataError("it came out with another checksum: use the library versions that first made it")
