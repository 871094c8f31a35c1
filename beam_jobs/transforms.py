"""The steps as Beam transforms. Each takes the `Job` that `launch` returns, and docs/pipelines.md shows their order."""

from typing import Any

import apache_beam as beam

from beam_jobs.block import Block
from beam_jobs.dofns import deduplicating, preparing
from beam_jobs.dofns.gathered import Gathered
from beam_jobs.job import Job
from shard_format import UsageError

_OWN_BLOCK_BYTES = 16 << 20


class _Transform(beam.PTransform):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job


class ReadInputs(_Transform):
    """Reads the recipe's input files as blocks, without the records that its curation drops."""

    def expand(self, begin: Any) -> Any:
        job = self.job
        return begin | PlanInputs(job) | DeduplicateInputs(job) | ReadUnits(job) | FilterRecords(job)


class PlanInputs(_Transform):
    """Divides the recipe's input files into work units, less those that an earlier run finished."""

    def expand(self, begin: Any) -> Any:
        return begin | beam.Impulse() | "Plan" >> beam.ParDo(preparing.PlanWork(self.job))


class DeduplicateInputs(_Transform):
    """With `dedup`, reads the units once, and marks each one's duplicates. Only hashes cross a shuffle."""

    def expand(self, work: Any) -> Any:
        if not self.job.recipe.dedup:
            return work
        return deduplicating.decide(work | ReadUnits(self.job), self.job, deduplicating.PlanSecondPass)


class ReadUnits(_Transform):
    """Reads the units as blocks. `where` and the formatter act here, as they need the whole record."""

    def expand(self, work: Any) -> Any:
        spread = work | "Spread" >> beam.Reshuffle()  # without this, one worker would get every unit
        return spread | "Read" >> beam.ParDo(preparing.ReadUnit(self.job)).with_output_types(Block)


class FilterRecords(_Transform):
    """Runs the recipe's stages, such as `quality` and your own, and drops the duplicates that were found."""

    def expand(self, blocks: Any) -> Any:
        if not self.job.has_filters:
            return blocks
        return blocks | beam.ParDo(preparing.FilterBlock(self.job)).with_output_types(Block)


class BatchRecords(_Transform):
    """Gathers your own records (dicts, or strings of text) into blocks, without those that the curation drops."""

    def expand(self, records: Any) -> Any:
        return records | GatherRecords(self.job) | DeduplicateRecords(self.job) | FilterRecords(self.job)


class GatherRecords(_Transform):
    """Gathers your own records into blocks. `where` and the formatter act here."""

    def expand(self, records: Any) -> Any:
        if self.job.recipe.append or self.job.recipe.input:
            raise UsageError("To read your own PCollection, leave `input` and `append` out of the recipe.")
        size = self.job.recipe.block_bytes or _OWN_BLOCK_BYTES
        batching = beam.BatchElements(size, size, element_size_fn=lambda each: 8 + len(str(each)), record_metrics=False)
        return records | batching | beam.ParDo(preparing.GatherBatch(self.job)).with_output_types(Block)


class DeduplicateRecords(_Transform):
    """With `dedup`, gives each block its drops. Your records cannot be read twice, so their text is shuffled too."""

    def expand(self, blocks: Any) -> Any:
        if not self.job.recipe.dedup:
            return blocks
        if self.job.has_editing_stages:
            blocks |= "Curate" >> beam.ParDo(preparing.CurateBlock(self.job)).with_output_types(Block)
        fixed = blocks | "Fix" >> beam.Reshuffle()  # so that a retry gives both branches the same blocks
        units = deduplicating.decide(fixed, self.job, deduplicating.PlanUnits)
        keyed_blocks = fixed | beam.Map(lambda block: (block.unit, block)).with_output_types(tuple[str, Any])
        keyed_units = units | beam.Map(tuple).with_output_types(tuple[str, Any])
        joined = (keyed_blocks, keyed_units) | beam.CoGroupByKey()
        return joined | beam.FlatMap(deduplicating.with_verdicts).with_output_types(Block)


class _Tokenize(_Transform):
    def expand(self, blocks: Any) -> Any:
        wanted = tokenizer_for(self.job)
        if not isinstance(self, wanted):
            raise UsageError(f"The recipe's task and use_truncation call for {wanted.__name__}, not {self.label}.")
        return blocks | beam.ParDo(preparing.TokenizeBlock(self.job)).with_output_types(Block)


class TokenizeAndChunk(_Tokenize):
    """Each document becomes as many chunks as it needs: at length 512, 1,200 tokens give 512, 512 and 176."""


class TokenizeAndTrim(_Tokenize):
    """Each document becomes one chunk, and the tokens past a row are counted as cut. For `use_truncation`."""


class FormatAndTokenize(_Tokenize):
    """Each chat, preference pair or prompt becomes tokens and a loss mask."""


class EncodeText(_Tokenize):
    """For a corpus, in the place of tokenizing: each document stays whole, as UTF-8."""


def tokenizer_for(job: Job) -> type[_Tokenize]:
    """Returns the tokenizing transform that fits a job."""
    if job.layout.is_a_corpus:
        return EncodeText
    if not job.layout.row_kind.holds_documents:
        return FormatAndTokenize
    return TokenizeAndTrim if job.recipe.use_truncation else TokenizeAndChunk


class Pack(_Transform):
    """Packs each block's chunks into rows."""

    def expand(self, blocks: Any) -> Any:
        return blocks | beam.ParDo(preparing.PackBlock(self.job)).with_output_types(Block)


class WriteShards(_Transform):
    """Writes each block as a shard, and gives its receipt."""

    def expand(self, blocks: Any) -> Any:
        return blocks | beam.ParDo(preparing.WriteBlock(self.job))


class CommitDataset(_Transform):
    """Waits for every receipt, checks the bad-record budget and commits the snapshot. Gives the dataset's path.

    Each receipt names its plan, and the commit takes all of that plan or fails.
    """

    def expand(self, receipts: Any) -> Any:
        once = receipts.pipeline | beam.Impulse()
        notices = receipts | beam.Map(preparing.notice_of) | Gathered()
        return once | "Commit" >> beam.ParDo(preparing.Commit(self.job), beam.pvalue.AsIter(notices))


class Prepare(_Transform):
    """The whole job: from the recipe's files if applied to a pipeline, or from a PCollection of records.

    Args:
        job: What `launch` returns. Every other transform takes it too.

    Example:
        job = launch(Recipe(output="out/own", tokenizer="openai-community/gpt2", max_target_length=512))
        with beam.Pipeline("FnApiRunner") as pipeline:
            pipeline | beam.Create(["The mill turns.", "The river runs."]) | Prepare(job)
    """

    def expand(self, source: Any) -> Any:
        job = self.job
        read = BatchRecords if isinstance(source, beam.PCollection) else ReadInputs
        tokenize = tokenizer_for(job)
        return source | read(job) | tokenize(job) | Pack(job) | WriteShards(job) | CommitDataset(job)
