"""What a dataset's past asks of a worker: no removed record comes back."""

from collections.abc import Callable
from functools import cached_property

from beam_jobs.block import ChunkBlock, DocumentBlock
from beam_jobs.job import Job
from beam_jobs.snapshots.corrections.old_versions import OldVersions
from beam_jobs.snapshots.removal.late_removals import RemovalWatch
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.record_tokens import text_key, tokens_by_record
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.reasons import Drop
from shard_format.rows.places import Place, places_in
from shard_format.tables.attachments import DroppedRecord
from shard_format.tokenizer_models import TokenizerModel


class Past:
    def __init__(
        self,
        job: Job,
        removals: Removals,
        tokenize: Callable[[DocumentBlock], ChunkBlock],
        load_saved: Callable[[], SavedTokenizer],
        tokenize_as_0_2: Callable[[DocumentBlock], ChunkBlock] | None,
    ) -> None:
        """The last is given if records that were removed may have had other tokens than they get now."""
        self._tokenize_as_0_2 = tokenize_as_0_2
        self._job = job
        self._removals = removals
        self._tokenize = tokenize
        self._load_saved = load_saved
        self.watch = RemovalWatch(job, removals)

    def without_removed(self, block: DocumentBlock) -> ChunkBlock:
        """Tokenizes a block, but for the records that have a removed one's id, text or tokens."""
        removals = self._removals
        if not removals:
            return self._tokenize(block)
        removed = removals.with_ids(block.ids) | (block.hashes.places_with(removals.texts) if block.hashes else set())
        if self._tokenize_as_0_2 and removals.contents:
            earlier = [each.copy(example=each.as_read_by_0_2 or each.example) for each in block.documents]
            removed |= removals.with_tokens(
                self._tokenize_as_0_2(block.copy(documents=earlier)).chunks, self._job.layout
            )
        tokenized = self._tokenize(_without(block, removed))
        if more := removals.with_tokens(tokenized.chunks, self._job.layout) | self._edited(tokenized):
            return self._tokenize(_without(block, removed | more))
        return tokenized

    def _edited(self, block: ChunkBlock) -> set[Place]:
        """Returns the removed records that are known by their ids in their files, or in a correction by their words."""
        job, found = self._job, self._removals.with_ids_in(block.pieces, block.ids)
        if not job.knows_old_versions:
            return found
        paths = set(job.replaced.values())
        corrected = {place for place in places_in(block.chunks.segments) if block.pieces[place.piece].path in paths}
        edited = found - corrected
        for place, parts in tokens_by_record(block.chunks, corrected):
            key = text_key(parts, self._model, job.layout, bos_every_chunk=job.recipe.bos_every_chunk)
            if self._old.stays_out(key, has_removed_id=place in found):
                edited.add(place)
        return edited

    @cached_property
    def _old(self) -> OldVersions:
        return OldVersions.load(self._job)

    @cached_property
    def _model(self) -> TokenizerModel:
        return self._load_saved().model()


def _without(block: DocumentBlock, places: set[Place]) -> DocumentBlock:
    return block.without(DroppedRecord(*place.packed, Drop.REMOVED_BEFORE.value) for place in places)
