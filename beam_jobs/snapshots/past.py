"""What a dataset's past asks of a worker: no removed record comes back, and a corrected one keeps its side."""

from collections.abc import Callable
from functools import cached_property

from beam_jobs.block import ChunkBlock, ExampleBlock
from beam_jobs.job import Job
from beam_jobs.snapshots.late_removals import RemovalWatch
from beam_jobs.snapshots.old_versions import OldVersions, text_keys
from beam_jobs.snapshots.removals import Removals
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.attachments import DroppedRecord, Place
from shard_format.reasons import Drop
from shard_format.rows import PARTS
from shard_format.tokenizer_models import TokenizerModel


class Past:
    def __init__(
        self,
        job: Job,
        removals: Removals,
        tokenize: Callable[[ExampleBlock], ChunkBlock],
        load_saved: Callable[[], SavedTokenizer],
    ) -> None:
        self._job = job
        self._removals = removals
        self._tokenize = tokenize
        self._load_saved = load_saved
        self.watch = RemovalWatch(job, removals)

    def without_removed(self, block: ExampleBlock) -> ChunkBlock:
        """Tokenizes a block, but for the records that have a removed one's id, text or tokens."""
        removals = self._removals
        if not removals:
            return self._tokenize(block)
        by_id = removals.with_ids_in(block.pieces, block.ids)
        renumbered = {place for place, key in self._text_keys(block, by_id).items() if self._old.has_text(key)}
        removed = removals.with_ids(block.ids) | (by_id - renumbered)
        removed |= block.hashes.places_with(removals.texts) if block.hashes else set()
        tokenized = self._tokenize(_without(block, removed))
        if by_tokens := removals.with_tokens(tokenized.chunks, self._job.layout):
            return self._tokenize(_without(block, removed | by_tokens))
        return tokenized

    def on_old_sides(self, block: ExampleBlock) -> ExampleBlock:
        """Returns the block with each record of a corrected file on the side of the holdout that it had."""
        if not self._job.knows_old_versions or self._job.recipe.holdout_key:
            return block
        moved = set()
        for place, key in self._text_keys(block, set(block.places())).items():
            was_held_out = self._old.was_held_out(key, block.pieces[place[0] % PARTS].path, block.ids.get(place))
            if was_held_out not in (None, place in block.held_out):
                moved.add(place)
        return block.with_moved(moved)

    def _text_keys(self, block: ExampleBlock, places: set[Place]) -> dict[Place, int]:
        """Returns the keys by which an old version would know these records, for those of corrected files."""
        paths = set(self._job.replaced.values()) if self._job.knows_old_versions and places else set()
        wanted = block.only([each in places and block.pieces[each[0] % PARTS].path in paths for each in block.places()])
        return dict(text_keys(self._tokenize(wanted).chunks, self._model, self._job)) if wanted.examples else {}

    @cached_property
    def _old(self) -> OldVersions:
        return OldVersions.load(self._job)

    @cached_property
    def _model(self) -> TokenizerModel:
        return self._load_saved().model()


def _without(block: ExampleBlock, places: set[Place]) -> ExampleBlock:
    return block.without(DroppedRecord(*place, Drop.REMOVED_BEFORE.value) for place in places)
