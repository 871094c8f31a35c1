"""The job's stages as plain functions, with no Beam. This is where each stage is handed its own settings."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import repeat
from typing import Any, Self

import numpy as np

from beam_jobs.block import ChunkBlock, ExampleBlock, Origin, RowBlock, Unit
from beam_jobs.curation.decontamination.benchmarks import Benchmarks
from beam_jobs.curation.decontamination.detector import Detector
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.curation.filters import Filters
from beam_jobs.curation.quality.rules import QualityRules
from beam_jobs.curation.screening import Screen, columns_of, screen_for
from beam_jobs.curation.wording import Wording
from beam_jobs.hashes import UNKNOWN, Hashes, essence_of
from beam_jobs.job import NEWEST_RULE, ROWS_OF_0_2, Job
from beam_jobs.output.receipts import NewReceipt
from beam_jobs.output.rejects import BadRecordBudget
from beam_jobs.output.write import write_block, write_scan
from beam_jobs.packing import pack
from beam_jobs.recipe.choices import Engine
from beam_jobs.records.formatter import record_formatter
from beam_jobs.records.gathering import Extraction, Gatherer, Pieces
from beam_jobs.records.holdout import Holdout
from beam_jobs.records.kept_columns import KeptColumns, values_hash
from beam_jobs.records.raw_hashes import EarlierReading, RawHasher
from beam_jobs.records.unit_reader import UnitReader
from beam_jobs.records.usage import Usage
from beam_jobs.snapshots.corrections.sides import load_moved_lots
from beam_jobs.snapshots.removal.past import Past
from beam_jobs.snapshots.removal.removals import JobRemovals, Removals
from beam_jobs.sources.marked_records import is_for_training
from beam_jobs.tasks import Tasks, side_columns
from beam_jobs.tasks.definition import BlockTokenizer, RowSpec
from beam_jobs.tasks.pretraining.chunking import without_masked_next_tokens
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.arithmetic import Array
from shard_format.io.stored_json import digest
from shard_format.manifest import HOLDOUT
from shard_format.rows.codec import encode_rows
from shard_format.rows.kept_values import QUESTION
from shard_format.rows.layout import Chunks
from shard_format.tables.attachments import Kind, Place, attachments_of_kind, load_drops, load_places

_GATHERING_SETTINGS = {
    *("task", "columns", "token_columns", "holdout_fraction", "holdout_key", "formatter", "formatter_args"),
    *("prompt_template", "completion_template", "reasoning_separator", "system", "keep_answers"),
    *("id_column", "where", "sample_fraction", "quality", "quality_thresholds", "decontaminate_threshold"),
}


def _gathering_digest(job: Job) -> str:
    """Hashes what decides a record's example and its split. Jobs that agree on it can share blocks of examples."""
    settings = job.identity["settings"]
    if job.recipe.dedup:  # then it matters which records the later stages keep
        return job.fingerprint
    others = [job.identity.get(key) for key in ("holdout_rule", "benchmarks", "kept_columns", "keeps_messages")]
    others += [job.samples_by_essence, job.recipe.split]
    return digest([{name: settings.get(name) for name in _GATHERING_SETTINGS}, *others])


class Steps:
    """Build one for each worker: the tokenizer, benchmarks and removals are loaded on first use, unless given."""

    def __init__(
        self,
        job: Job,
        saved: SavedTokenizer | None = None,
        benchmarks: Benchmarks | None = None,
        removals: Removals | None = None,
    ) -> None:
        self.job = job
        self._tasks = Tasks(job.recipe, job.tokenizer)
        self.task = self._tasks.common
        self.reading_of = self._tasks.reading_of
        self.budget = BadRecordBudget(job.recipe.max_bad_records, self.reading_of)
        self.origin = Origin(job.fingerprint, job.root, _gathering_digest(job))
        self._saved = saved
        self._benchmarks = benchmarks
        self._removals = removals

    @classmethod
    def for_looking(
        cls,
        job: Job,
        engine: Engine,
        saved: SavedTokenizer | None = None,
        benchmarks: Benchmarks | None = None,
        removals: Removals | None = None,
        **changes: Any,
    ) -> Self:
        """Returns stages that no bad record stops, for whatever makes rows without committing them."""
        job = replace(job, knows_old_versions=False, has_moved_lots=False).with_settings(
            max_bad_records=sys.maxsize, engine=engine, **changes
        )
        return cls(job, saved, benchmarks, removals)

    def read(self, unit: Unit, plan: str | None = None, only: set[Place] | None = None) -> Iterator[ExampleBlock]:
        """Reads a unit's files into blocks of examples: all their records, or `only` some."""
        if unit.revival:
            only = load_places(self.job.root, [unit.revival.places])
        reader = UnitReader(unit, self.reading_of, only)
        for block in self.gather(unit, reader.pieces(), plan, only):
            reader.vouch_for(block)
            yield block

    def gather(
        self, unit: Unit, records: Pieces, plan: str | None = None, only: set[Place] | None = None
    ) -> Iterator[ExampleBlock]:
        """Gathers the numbered records of each of a unit's pieces into blocks of examples."""
        recipe = self.job.recipe
        usage = Usage(side_columns(recipe))
        gatherer = recipe.select(
            Gatherer,
            format_record=record_formatter(recipe.formatter, recipe.formatter_args),
            extraction_for=cache(partial(self._extraction, usage)),
            usage=usage,
            enforce_budget=self.budget.enforce,
            has_holdout=HOLDOUT in self.job.splits,
            only=only,
        )
        return gatherer.blocks(replace(self.origin, plan=plan), unit, self._screen(records))

    def filter(self, block: ExampleBlock) -> ExampleBlock:
        """Drops what the filters refuse. After a first pass, that has judged them, and found the duplicates too."""
        if block.first_pass is None:
            verdicts = self._filters.verdicts(block)
        else:
            verdicts = load_drops(self.job.root, attachments_of_kind(block.first_pass, Kind.VERDICTS))
        return replace(block.without(verdicts), is_filtered=True)

    def scan(self, block: ExampleBlock) -> None:
        """The first pass of deduplication: saves the filters' verdicts, and the signatures of what would be kept."""
        verdicts = self._filters.verdicts(block)
        passed = self._kept_by_tokenizing(block.without(verdicts))
        signatures: Array = np.empty(0)
        if passed.examples:
            likeness = DuplicateRule.of(self.job)
            wordings = list(map(self._wording_of, passed.examples)) if likeness.is_near else []
            signatures = likeness.sign(passed.places(), map(self.task.content, passed.examples), wordings)
            if likeness.has_other_datasets:
                signatures["essence"] = self._essences(passed, are_needed=True)
            if self.job.layout.kept_columns:
                ignored = [column.name for column in self.task.own_columns if column.name == QUESTION]
                signatures["values"] = [
                    values_hash(self.job.layout, passed.kept[at], ignored) for at in passed.places()
                ]
        write_scan(block, self.job.root, verdicts, signatures)

    def split(self, block: ExampleBlock) -> Sequence[ExampleBlock]:
        """Returns a block for each of the job's splits."""
        if HOLDOUT not in self.job.splits:
            return [block]
        return (block.with_moved(self._moved_lots) if self.job.has_moved_lots else block).by_split()

    def tokenize(self, block: ExampleBlock) -> ChunkBlock:
        """Turns a block's examples into segments. The given block is left as it was, as Beam requires."""
        places = block.places()
        others = [(place, value) for place in places for value in block.raw_hashes.get(place, ())]
        if self.job.may_move_lots:
            others += [(place, block.lots[place]) for place in places if place in block.lots]
        hashes = Hashes.of(places, map(self.task.content, block.examples), self._essences(block), others)
        return self._past.without_removed(block.copy(hashes=hashes))

    def _tokenized(self, block: ExampleBlock) -> ChunkBlock:
        block = block.copy()
        chunks = self._tokenizer(block)
        self.budget.enforce(block)
        return block.becomes(ChunkBlock, chunks=chunks)

    def pack(self, block: ChunkBlock) -> RowBlock:
        """Decides which segments share a row."""
        recipe = self.job.recipe
        if roles := self.job.layout.row_kind.roles:
            return self.in_rows(block, block.chunks, np.arange(0, len(block.chunks.segments) + 1, len(roles)))
        return self.in_rows(
            block, *pack(block.chunks, self.job.packing, recipe.max_target_length, recipe.max_segments_per_seq)
        )

    def in_rows(self, block: ChunkBlock, chunks: Chunks, bounds: Array) -> RowBlock:
        """Returns the block with these chunks, of which row r has `bounds[r]` to `bounds[r + 1]`."""
        if "loss_mask" in self.job.identity:
            chunks = without_masked_next_tokens(chunks)
        return block.becomes(RowBlock, chunks=chunks, bounds=bounds)

    def text_of(self, example: Any) -> str:
        """Returns an example's words, for a person to read."""
        wording = self._wording_of(example)
        return "\n".join(filter(None, (wording.setting, wording.text)))

    def encode(self, block: RowBlock) -> list[bytes]:
        """Returns a block's rows as they are stored."""
        return list(encode_rows(self.job.layout, block.chunks, block.bounds, block.kept))

    def write(self, block: RowBlock) -> NewReceipt:
        """Writes a block's shard, and then its receipt."""
        job = self.job
        receipt = write_block(block, self.encode(block), job.folder(block.split), job.layout, job.tokenizer)
        if receipt.shard:
            self._past.watch.check(block, receipt.shard)
        return receipt

    def raw_hasher(self, settings: str) -> RawHasher:
        """Returns that of an input with these settings of its own."""
        task, recipe = self._tasks.with_settings(settings), self.job.recipe
        extract = task.extractor(RowSpec.of(self.job), Usage())
        return RawHasher(lambda record: task.content(extract(record)[0]), recipe.id_column, columns_of(recipe.where))

    def _extraction(self, usage: Usage, settings: str) -> Extraction:
        task = self._tasks.with_settings(settings)
        spec, recipe = RowSpec.of(self.job), self.job.recipe
        has_old_sides = recipe.holdout_fraction and self.job.holdout_rule < NEWEST_RULE
        of_0_2 = task.extractor_of_0_2() if has_old_sides or self.job.began_with_0_2 else None
        unnoted = of_0_2 or task.extractor(spec, Usage())
        holdout = recipe.select(
            Holdout, rule=self.job.holdout_rule, extract=unnoted, second_rule_text=task.second_rule_text
        )
        keeper = recipe.select(KeptColumns, layout=spec.layout, own_values=task.own_values, check=task.check_kept)
        return Extraction(
            task.extractor(spec, usage),
            holdout,
            self._essence_of,
            keeper if spec.layout.has_kept_values else None,
            is_for_training(recipe.for_input(settings).split),
            {name.casefold() for name in columns_of(recipe.where)},
            self.raw_hasher(settings) if recipe.formatter else None,
            EarlierReading(of_0_2, task.content) if of_0_2 else None,
        )

    def _essence_of(self, example: Any) -> int:
        return essence_of(self.task.tested_text(example, self._wording_of))

    def _essences(self, block: ExampleBlock, *, are_needed: bool = False) -> Array:
        """Decoding is slow, so a block of token ids is left without any unless they are needed or known."""
        if self.job.reads_ids and not are_needed and not block.essences:
            return np.full(len(block.examples), UNKNOWN, "<u8")
        known = map(block.essences.get, block.places()) if block.essences else repeat(None)
        return np.array(
            [found or self._essence_of(each) for each, found in zip(block.examples, known, strict=False)], "<u8"
        )

    def _to_sample(self, block: ExampleBlock) -> Iterable[bytes]:
        if self.job.samples_by_essence:
            return (essence.tobytes() for essence in self._essences(block, are_needed=True))
        return map(self.task.content, block.examples)

    def _kept_by_tokenizing(self, block: ExampleBlock) -> ExampleBlock:
        """Leaves out what a later stage will drop or reject: no record may be dropped as a duplicate of that."""
        could_be_removed = self.job.has_removals
        doubtful = block.only([could_be_removed or not self.task.is_surely_kept(each) for each in block.examples])
        if not doubtful.examples:
            return block
        kept = self.tokenize(doubtful).chunks.segments[["piece", "record"]].tolist()
        lost = set(doubtful.places()) - set(kept)
        return block.only([place not in lost for place in block.places()])

    def _saved_tokenizer(self) -> SavedTokenizer:
        return self._saved or SavedTokenizer.load(self.job.root, self.job.tokenizer)

    @cached_property
    def _tokenizer(self) -> BlockTokenizer:
        return self.task.load_tokenizer(RowSpec.of(self.job), self._saved_tokenizer(), self.job.recipe.engine)

    @cached_property
    def _past(self) -> Past:
        job, as_0_2 = self.job, None
        if job.began_with_0_2 and job.has_removals and self.task.uses_templates:
            as_0_2 = Steps.for_looking(
                replace(job, rows_version=ROWS_OF_0_2), job.recipe.engine, self._saved
            )._tokenized
        return Past(job, self._removals or JobRemovals.load(job).known, self._tokenized, self._saved_tokenizer, as_0_2)

    @cached_property
    def _moved_lots(self) -> set[int]:
        return load_moved_lots(self.job)

    @cached_property
    def _screen(self) -> Screen:
        return screen_for(self.job.recipe.where)

    @cached_property
    def _wording_of(self) -> Callable[[Any], Wording]:
        return self.task.wording_reader(RowSpec.of(self.job), self._saved_tokenizer)

    @cached_property
    def _filters(self) -> Filters:
        recipe = self.job.recipe
        rules = QualityRules(recipe.quality, recipe.quality_thresholds) if recipe.quality else None
        detector = None
        if recipe.decontaminate:
            benchmarks = self._benchmarks or Benchmarks.load(self.job.run_file("benchmarks"))
            detector = Detector(benchmarks.items, recipe.decontaminate_threshold)
        return Filters(recipe.sample_fraction, rules, detector, self._to_sample, self._wording_of)

    def load(self) -> None:
        """Loads the tokenizer and the filters now, and not with the first block."""
        _ = self._tokenizer, self._filters, self._screen
