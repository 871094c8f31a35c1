"""The job's steps as plain functions, with no Beam: read, curate, tokenize, pack and write."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import Any, Self

import numpy as np

from beam_jobs.block import ChunkBlock, DocumentBlock, Origin, RowBlock, Unit
from beam_jobs.corpus import survey
from beam_jobs.curation.curator import Curator
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.curation.where.stage import columns_of, screens_of
from beam_jobs.document import essences_in
from beam_jobs.hashes import UNKNOWN, Hashes
from beam_jobs.job import ROWS_OF_0_2, Job
from beam_jobs.output.receipts import NewReceipt
from beam_jobs.output.rejects import BadRecordBudget
from beam_jobs.output.write import write_block, write_scan
from beam_jobs.packing import Budgets, pack
from beam_jobs.records.block_ends import BlockEnds
from beam_jobs.records.extraction import Extraction, RawHasher, encoded_column
from beam_jobs.records.formatter import record_formatter, refusing_to_add
from beam_jobs.records.gathering import Gatherer, Pieces, UnitReader, empty_block
from beam_jobs.records.holdout import Holdout
from beam_jobs.records.kept_columns import KeptColumns, values_hash
from beam_jobs.records.saved_documents import as_saved, from_saved
from beam_jobs.records.usage import Usage
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.corrections.old_versions import load_moved_lots
from beam_jobs.snapshots.removal.keeping_out import Past
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals
from beam_jobs.sources.discovery.file_names import split_of
from beam_jobs.sources.formats.table import is_costly_to_read
from beam_jobs.sources.marked_records import is_for_training
from beam_jobs.sources.reading import DEFAULT_TEXT_COLUMN
from beam_jobs.tasks import Tasks, side_columns
from beam_jobs.tasks.definition import BlockTokenizer
from beam_jobs.tasks.pretraining.chunking import without_masked_next_tokens
from beam_jobs.tasks.pretraining.token_ids import IdsDecoder
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import DatasetError
from shard_format.arithmetic import Array
from shard_format.io import stored_json
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT
from shard_format.reasons import Drop
from shard_format.rows.codec import encode_rows, parts_of
from shard_format.rows.payloads.kept_values import KEPT, QUESTION
from shard_format.rows.payloads.table import payloads_of
from shard_format.rows.places import Place, places_in
from shard_format.rows.segments import Chunks
from shard_format.tables import attachments
from shard_format.tables.attachments import DroppedRecord, Kind, attachments_of_kind
from shard_format.tables.inputs import OWN_RECORDS, BlockLimits, Piece

_GATHERING_SETTINGS = (
    *("task", "columns", "token_columns", "holdout_fraction", "holdout_key", "formatter", "formatter_args"),
    *("prompt_template", "completion_template", "reasoning_separator", "system", "keep_answers", "id_column", "where"),
)


Wanted = Callable[[DocumentBlock], bool]


def _any(_: DocumentBlock) -> bool:
    return True


def _gathering_digest(job: Job) -> str:
    """Hashes what decides a record's example and its split. Jobs that agree on it can share blocks of documents."""
    if job.recipe.dedup:  # then it matters which records the later steps keep
        return job.fingerprint
    settings = job.recipe.model_dump(mode="json", include={*_GATHERING_SETTINGS, "split"})
    stages = [stage.model_dump(mode="json") for stage in job.stages]
    kept = [stored_json.to_plain(job.layout.kept_columns), job.layout.keeps_messages, job.layout.payloads]
    images = job.recipe.image_root if job.layout.images else None
    return digest([settings, stages, kept, job.rules.holdout_rule, job.rules.where_after, images])


class Steps:
    """Build one for each worker. The tokenizer, the stages' assets and the removals are loaded on first use."""

    def __init__(
        self,
        job: Job,
        saved: SavedTokenizer | None = None,
        assets: dict[str, bytes] | None = None,
        removals: Removals | None = None,
    ) -> None:
        """The last three are given where the launch has not saved them."""
        self.job = job
        self._tasks = Tasks(job.recipe, job.tokenizer, reads_all=job.has_editing_stages)
        self.task = self._tasks.common
        self.reading_of = self._tasks.reading_of
        self.budget = BadRecordBudget(job.recipe.max_bad_records, self.reading_of)
        self.origin = Origin(job.fingerprint, job.root, _gathering_digest(job))
        self._load_saved = (lambda: saved) if saved else partial(SavedTokenizer.load, job.root, job.tokenizer)
        self._decode = IdsDecoder(self._load_saved)
        self._removals = removals
        self._screens = cache(partial(screens_of, job))
        self._moved_lots = cache(partial(load_moved_lots, job))
        self.curator = Curator(job, assets, cache(partial(self._extraction, Usage())))

    @classmethod
    def for_looking(
        cls,
        job: Job,
        engine: Engine,
        saved: SavedTokenizer | None = None,
        assets: dict[str, bytes] | None = None,
        removals: Removals | None = None,
        **changes: Any,
    ) -> Self:
        """Returns steps that no bad record stops, for whatever makes rows without committing them."""
        job = replace(job, knows_old_versions=False, has_moved_lots=False)
        return cls(job.with_settings(max_bad_records=sys.maxsize, engine=engine, **changes), saved, assets, removals)

    def read(
        self,
        unit: Unit,
        plan: str | None = None,
        only: set[Place] | None = None,
        is_wanted: Wanted = _any,
        ends: BlockEnds | None = None,
    ) -> Iterator[DocumentBlock]:
        """Reads a unit into blocks: all its records, or `only` some. An unwanted block's images are not checked."""
        done = 0
        for saved in attachments_of_kind(unit.first_pass or (), Kind.DOCUMENTS):
            try:
                content = attachments.load_array(self.job.root, saved)
            except DatasetError:  # a purge, or another run's commit, has deleted it
                break
            if saved.block != done:  # an earlier one could not be saved
                break
            empty = empty_block(replace(self.origin, plan=plan), unit, done)
            yield (block := from_saved(content, empty, partial(self.task.restored, self.job, self._decode)))
            if block.is_last:
                return
            done += 1
        if unit.revival:
            only = attachments.load_places(self.job.root, [unit.revival.places])
        reader = UnitReader(unit, self.reading_of, only, ends)
        for block in self.gather(unit, reader.pieces(), plan, only, is_wanted, ends):
            reader.vouch_for(block)
            if block.number >= done:
                yield block

    def gather(
        self,
        unit: Unit,
        records: Pieces,
        plan: str | None = None,
        only: set[Place] | None = None,
        is_wanted: Wanted = _any,
        ends: BlockEnds | None = None,
    ) -> Iterator[DocumentBlock]:
        """Gathers the numbered records of each of a unit's pieces into blocks of documents."""
        gatherer = self.gatherer(unit.pieces)
        for block in gatherer.blocks(replace(self.origin, plan=plan), unit, records, only, ends):
            yield gatherer.with_checked_images(block) if self.job.layout.images and is_wanted(block) else block

    def gather_some(self, piece: Piece, records: Iterable[tuple[int, Any]]) -> DocumentBlock:
        """Returns one block of a few numbered records, outside any plan."""
        (block,) = self.gather(Unit("some", (piece,), BlockLimits(sys.maxsize)), [records])
        return block

    def gatherer(self, pieces: Sequence[Piece]) -> Gatherer:
        recipe, usage = self.job.recipe, Usage(side_columns(self.job.recipe))
        extraction_with = cache(partial(self._extraction, usage))
        extractions = [
            replace(
                extraction_with(self.job.settings_of(piece)),
                named_split=split_of(piece.path.rpartition("/")[2]),
                is_from_a_holdout=piece.split == HOLDOUT and HOLDOUT in self.job.splits,
            )
            for piece in pieces
        ]
        format_record = record_formatter(recipe.formatter, recipe.formatter_args)
        if format_record and pieces[0].format == OWN_RECORDS and not self.job.rules.where_after:
            format_record = refusing_to_add(format_record, columns_of(recipe.where))
        return Gatherer(*self._screens(), format_record, extractions, usage, self.budget.enforce)

    def curate(self, block: DocumentBlock, *, only_edits: bool = False) -> DocumentBlock:
        """Runs the stages, unless they have run. `only_edits` leaves out the filters, whose drops may be known."""
        if block.is_curated or not self.job.stages:
            return block
        block = self.curator.curated(block, only_edits=only_edits)
        block.survey_kept()
        self.budget.enforce(block)
        return block

    def filter(self, block: DocumentBlock) -> DocumentBlock:
        """Curates a block. After a first pass, that has judged its documents, and found the duplicates too."""
        if block.first_pass is not None:
            verdicts = attachments_of_kind(block.first_pass, Kind.VERDICTS)
            block = block.without(attachments.load_drops(self.job.root, verdicts))
        return replace(self.curate(block, only_edits=block.first_pass is not None), is_filtered=True)

    def scan(self, block: DocumentBlock) -> None:
        """The first pass of deduplication: saves the stages' verdicts, and the signatures of what would be kept."""
        curated = self.curate(block)
        passed, removed = self._kept_by_tokenizing(curated)
        found: dict[Kind, Any] = {
            Kind.VERDICTS: [drop.without_text() for drop in curated.drops[len(block.drops) :]],
            Kind.COUNTS: sorted(curated.counted.stored().items()),
            Kind.SIGNATURES: self._signatures(passed) if passed.documents else (),
            Kind.SURVEY: survey.as_table(curated.surveyed, self.job.rules),
        }
        is_costly = self.job.edits_records or any(map(is_costly_to_read, block.pieces))
        if is_costly and block.origin.plan:  # a user's own records are not read again
            curated = curated.without(removed)
            found[Kind.DOCUMENTS] = as_saved(curated)
        for saved in attachments_of_kind(write_scan(block, self.job.root, found), Kind.DOCUMENTS):
            self._past.watch.check([f"{self.job.root}/{saved.path}"], lambda: self._hashes(curated))

    def split(self, block: DocumentBlock) -> Sequence[DocumentBlock]:
        """Returns a block for each of the job's splits."""
        if HOLDOUT not in self.job.splits:
            return [block]
        return (block.with_moved(self._moved_lots()) if self.job.has_moved_lots else block).by_split()

    def tokenize(self, block: DocumentBlock) -> ChunkBlock:
        """Turns a block's documents into segments. The given block is left as it was, as Beam requires."""
        ids = {each.place: each.id for each in block.documents if each.id is not None}
        payloads: dict[str, dict[Place, bytes]] = {each.name: {} for each in payloads_of(self.job.layout)}
        for document in block.documents:
            for name, part in document.payloads:
                payloads[name][document.place] = part
        return self._past.without_removed(block.copy(hashes=self._hashes(block), ids=ids, payloads=payloads))

    def pack(self, block: ChunkBlock) -> RowBlock:
        """Decides which segments share a row."""
        layout, chunks = self.job.layout, block.chunks
        if roles := layout.row_kind.roles:
            return self.in_rows(block, chunks, np.arange(0, len(chunks.segments) + 1, len(roles)))
        budgets = Budgets.of(layout.length, self.job.recipe.max_segments_per_seq, len(chunks.segments))
        for payload in payloads_of(layout):
            if payload.most_in_a_row is not None:
                parts = parts_of(payload.name, chunks, block.payloads)
                budgets = budgets.and_also(payload.most_in_a_row, map(payload.cost, payload.values_of(parts)))
        return self.in_rows(block, *pack(chunks, self.job.packing, budgets))

    def in_rows(self, block: ChunkBlock, chunks: Chunks, bounds: Array) -> RowBlock:
        """Returns the block with these chunks, of which row r has `bounds[r]` to `bounds[r + 1]`."""
        if self.job.rules.loss_mask:
            chunks = without_masked_next_tokens(chunks)
        return block.becomes(RowBlock, chunks=chunks, bounds=bounds)

    def encode(self, block: RowBlock) -> list[bytes]:
        """Returns a block's rows as they are stored."""
        return list(encode_rows(self.job.layout, block.chunks, block.bounds, block.payloads))

    def write(self, block: RowBlock) -> NewReceipt:
        """Writes a block's shard, and then its receipt."""
        job, folder = self.job, self.job.folder(block.split)
        receipt = write_block(block, self.encode(block), job)
        if paths := [f"{folder}/{file.path}" for file in receipt.files_of_rows]:
            self._past.watch.check(paths, lambda: block.hashes, block.chunks)
        return receipt

    def load(self) -> None:
        """Loads the tokenizer and the stages now, and not with the first block."""
        _ = self._tokenizer, self._screens()
        self.curator.load()

    def raw_hasher(self, settings: str) -> RawHasher:
        """Returns that of an input with these settings of its own."""
        extractor = self._tasks.with_settings(settings).extractor(self.job, Usage(), self._decode)
        return RawHasher(extractor, self.job.recipe.id_column, columns_of(self.job.recipe.where))

    def _extraction(self, usage: Usage, settings: str) -> Extraction:
        job, recipe, task = self.job, self.job.recipe, self._tasks.with_settings(settings)
        has_old_sides = recipe.holdout_fraction and not job.rules.holds_out_by_essence
        of_0_2 = task.extractor_of_0_2() if has_old_sides or job.began_with_0_2 else None
        unnoted = of_0_2 or task.extractor(job, Usage(), self._decode)
        kept = recipe.select(KeptColumns, layout=job.layout, own_values=task.own_values, check=task.check_kept)
        encoders = {each.name: partial(encoded_column, each) for each in payloads_of(job.layout) if each.column}
        return recipe.select(
            Extraction,
            extractor=task.extractor(job, usage, self._decode),
            holdout=recipe.select(Holdout, rule=job.rules.holdout_rule, extractor=unnoted),
            encoders={**encoders, **task.encoders(job)} | ({KEPT: kept.line} if job.layout.has_kept_values else {}),
            text_column=None if job.rules.reads_ids else task.text_column,
            wants_only_training=is_for_training(recipe.for_input(settings).split),
            side_columns=side_columns(recipe),
            tested_columns={name.casefold() for name in columns_of(recipe.where)},
            raw_hasher=self.raw_hasher(settings) if job.edits_records else None,
            extractor_of_0_2=of_0_2,
            waits_for_stages=job.has_editing_stages,
            surveyed_columns=(task.recipe.columns or [DEFAULT_TEXT_COLUMN]) if job.layout.is_a_corpus else (),
            keeps_language=not recipe.formatter,
            side_waits_for_images=bool(job.layout.images) and not (job.has_editing_stages or recipe.holdout_key),
        )

    def _hashes(self, block: DocumentBlock) -> Hashes:
        """Decoding is slow, so a block of token ids is left without essences unless some are known."""
        documents = block.documents
        others = [(each.place, value) for each in documents for value in each.other_hashes]
        if self.job.may_move_lots:
            others += [(each.place, each.lot) for each in documents if each.lot is not None]
        essences = np.full(len(documents), UNKNOWN, "<u8")
        if not self.job.rules.reads_ids or any(each.known_essence for each in documents):
            essences[:] = essences_in(documents)
        return Hashes.of(block.places(), (each.example.content() for each in documents), essences, others)

    def _signatures(self, block: DocumentBlock) -> Array:
        rule, layout = DuplicateRule.of(self.job), self.job.layout
        signatures = rule.sign(block.documents)
        if layout.kept_columns or (layout.payloads and not layout.is_a_corpus):
            ignored = [column.name for column in self.task.own_columns if column.name == QUESTION]
            signatures["values"] = [values_hash(layout, each, ignored) for each in block.documents]
        return signatures

    def _kept_by_tokenizing(self, block: DocumentBlock) -> tuple[DocumentBlock, list[DroppedRecord]]:
        """Leaves out what a later step will drop or reject: no record may be dropped as a duplicate of that.

        Also returns the drops of those that have been removed from the dataset.
        """
        doubtful = block.only(lambda each: self.job.has_removals or not self.task.is_surely_kept(each.example))
        if not doubtful.documents:
            return block, []
        tokenized = self.tokenize(doubtful)
        lost = set(doubtful.places()) - set(places_in(tokenized.chunks.segments))
        removed = [drop for drop in tokenized.drops if drop.reason == Drop.REMOVED_BEFORE]
        return block.only(lambda each: each.place not in lost), removed

    def _tokenized(self, block: DocumentBlock) -> ChunkBlock:
        block = block.copy()
        chunks = self._tokenizer(block)
        self.budget.enforce(block)
        return block.becomes(ChunkBlock, chunks=chunks)

    @cached_property
    def _tokenizer(self) -> BlockTokenizer:
        return self.task.load_tokenizer(self.job, self._load_saved(), self.job.recipe.engine)

    @cached_property
    def _past(self) -> Past:
        job, as_0_2 = self.job, None
        if job.began_with_0_2 and job.has_removals and self.task.uses_templates:
            of_0_2 = replace(job, rows_version=ROWS_OF_0_2)
            as_0_2 = Steps.for_looking(of_0_2, job.recipe.engine, self._load_saved())._tokenized
        return Past(job, self._removals or JobRemovals.load(job).known, self._tokenized, self._load_saved, as_0_2)
