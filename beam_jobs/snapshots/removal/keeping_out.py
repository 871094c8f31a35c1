"""Keeps removed records out of a run: those that its launch knew of, and those that go while it is under way."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from beam_jobs.block import ChunkBlock, DocumentBlock
from beam_jobs.corpus.data_folder import root_by_name
from beam_jobs.hashes import Hashes
from beam_jobs.job import Job
from beam_jobs.snapshots.corrections.old_versions import OldVersions
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals
from beam_jobs.snapshots.search.lookup import Lookup
from beam_jobs.snapshots.search.record_tokens import text_key, tokens_by_record
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import DataError
from shard_format.errors import RUN_AGAIN
from shard_format.io import storage
from shard_format.manifest import Manifest, snapshot_path
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import Chunks
from shard_format.saved_tokenizer import TokenizerModel
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import DroppedRecord
from shard_format.tally import Group


@dataclass
class Past:
    job: Job
    removals: Removals
    tokenize: Callable[[DocumentBlock], ChunkBlock]
    load_saved: Callable[[], SavedTokenizer]
    tokenize_as_0_2: Callable[[DocumentBlock], ChunkBlock] | None  # if removed records may have had other tokens then

    def __post_init__(self) -> None:
        self.watch = RemovalWatch(self.job, self.removals)

    def without_removed(self, block: DocumentBlock) -> ChunkBlock:
        """Tokenizes a block, but for the records that have a removed one's id, text or tokens."""
        removals = self.removals
        if not removals:
            return self.tokenize(block)
        removed = removals.with_ids(block.ids) | (block.hashes.places_with(removals.texts) if block.hashes else set())
        if self.tokenize_as_0_2 and removals.contents:
            earlier = [each.copy(example=each.as_read_by_0_2 or each.example) for each in block.documents]
            chunks = self.tokenize_as_0_2(block.copy(documents=earlier)).chunks
            removed |= removals.with_tokens(chunks, self.job.layout)
        tokenized = self.tokenize(_without(block, removed))
        if more := removals.with_tokens(tokenized.chunks, self.job.layout) | self._edited(tokenized):
            return self.tokenize(_without(block, removed | more))
        return tokenized

    def _edited(self, block: ChunkBlock) -> set[Place]:
        """Returns the removed records that are known by their ids in their files, or in a correction by their words."""
        job, found = self.job, self.removals.with_ids_in(block.pieces, block.ids)
        if not job.knows_old_versions:
            return found
        is_corrected = [_corpus_or_file(piece.path) in self._corrected for piece in block.pieces]
        corrected = {place for place in places_in(block.chunks.segments) if is_corrected[place.piece]}
        edited = found - corrected
        for place, parts in tokens_by_record(block.chunks, corrected):
            key = text_key(parts, self._model, job.layout, bos_every_chunk=job.recipe.bos_every_chunk)
            if self._old.stays_out(key, has_removed_id=place in found):
                edited.add(place)
        return edited

    @cached_property
    def _corrected(self) -> set[str]:
        return set(map(_corpus_or_file, self.job.replaced.values()))

    @cached_property
    def _old(self) -> OldVersions:
        return OldVersions.load(self.job)

    @cached_property
    def _model(self) -> TokenizerModel:
        return self.load_saved().model()


def _corpus_or_file(path: str) -> str:
    """Any new file of a corrected corpus may hold a new version, or a duplicate that has come back in its place."""
    return root_by_name(path) or path


def _without(block: DocumentBlock, places: set[Place]) -> DocumentBlock:
    return block.without(DroppedRecord(*place.packed, Drop.REMOVED_BEFORE.value) for place in places)


class RemovalWatch:
    """A worker writes a shard and then looks for a purge, which commits and then looks for shards. One finds it."""

    def __init__(self, job: Job, known: Removals) -> None:
        self._job = job
        self._known = known
        self._late = Removals()
        self._seen = job.launched_on

    def check(self, paths: list[str], hashes_of: Callable[[], Hashes | None], chunks: Chunks | None = None) -> None:
        """Deletes a block's new files, and raises, if it has a text that was removed since the launch."""
        job = self._job
        if storage.exists(snapshot_path(job.root, self._seen + 1)) and (newest := Snapshot.newest(job.root)):
            self._seen, self._late = newest.manifest.snapshot, Removals.of(newest) - self._known
        has_hash = self._late.texts and (hashes := hashes_of()) and hashes.places_with(self._late.texts)
        if has_hash or (chunks and self._late.with_tokens(chunks, job.layout)):
            for path in paths:
                storage.remove(path)
            raise _removed_meanwhile(job)


def refuse_changed_removals(job: Job, removals: JobRemovals, base: Snapshot | None, manifest: Manifest) -> None:
    """Raises if the snapshot that a run is about to commit would be another, had it known the present removals."""
    if base is None:
        return
    present = Removals.of(base)
    if late := present - removals.known:
        new = Snapshot(job.root, manifest)
        added_units = {line.unit for line in new.inputs[len(base.inputs) :]}
        if any(Lookup(new, added_units).matching(late)):
            raise _removed_meanwhile(job)
    if removals.known - removals.added - present and _came_again(manifest) > _came_again(base.manifest):
        raise DataError(f"A removal from {job.root} was undone while this job was leaving its records out. {RUN_AGAIN}")


def _removed_meanwhile(job: Job) -> DataError:
    return DataError(f"A record of this run was removed from {job.root} while it ran. {RUN_AGAIN}")


def _came_again(manifest: Manifest) -> int:
    return sum(split.counts[Group.DROPPED.key(Drop.REMOVED_BEFORE)] for split in (manifest, manifest.holdout) if split)
