"""The first pass of deduplication, and the shuffles that lead from it to the second."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsDict, AsIter

from beam_jobs.block import Block, DocumentBlock, Unit
from beam_jobs.curation.dedup import buckets
from beam_jobs.curation.dedup.blocks import ROW_BITS, BlockSignatures
from beam_jobs.curation.dedup.signatures import DuplicateRule
from beam_jobs.dofns.preparing import JobFn, Notice, notice_of, units_of
from beam_jobs.job import Job
from beam_jobs.output.failures import stop_if_failed
from beam_jobs.plan.second_pass import FirstPass
from beam_jobs.plan.work import UnitsToCommit, Work, hand_out, own_records_unit
from shard_format.arithmetic import Array
from shard_format.tables import attachments
from shard_format.tables.attachments import Attachment, Kind

Keyed = tuple[int, Any]
Listed = tuple[BlockSignatures, int]  # with the number of partitions, which only the whole list tells


def decide(blocks: Any, job: Job, chooser: type["Choose"]) -> Any:
    """Scans the blocks, finds their duplicates, and returns the PCollection of what the chooser makes of those."""
    notices = blocks | "Scan" >> beam.ParDo(Scan(job))
    once = blocks.pipeline | beam.Impulse()
    listed = once | "List" >> beam.ParDo(ListSignatures(job), AsIter(notices)).with_output_types(Keyed)
    by_number = AsDict(listed)
    pairs = (
        listed
        | "Spread" >> beam.Reshuffle()
        | "Scatter" >> beam.ParDo(Scatter(job)).with_output_types(Keyed)
        | "ByKey" >> beam.GroupByKey()
        | "PairUp" >> beam.ParDo(PairUp(job), by_number).with_output_types(Keyed)
        | "ByEarlier" >> beam.GroupByKey()
        | "Fetch" >> beam.ParDo(Fetch(job), by_number).with_output_types(Keyed)
        | "ByLater" >> beam.GroupByKey()
        | "Check" >> beam.ParDo(Check(job), by_number).with_output_types(Keyed)
    )
    return once | "Choose" >> beam.ParDo(chooser(job), AsIter(notices), AsDict(pairs))


class Scan(JobFn):
    def run(self, block: Block) -> Iterator[Notice]:
        documents = self.accept(block, DocumentBlock)
        if not block.is_finished:
            self.steps.scan(documents)
        yield notice_of(block)


class ListSignatures(JobFn):
    def run(self, _: object, notices: Iterable[Notice]) -> Iterator[Keyed]:
        stop_if_failed(self.job)
        first_pass = FirstPass.load(self.job, units_of(notices))
        partitions = first_pass.partitions(DuplicateRule.of(self.job))
        for block in first_pass.blocks:
            yield block.number, (block, partitions)


class Scatter(JobFn):
    def run(self, keyed: tuple[int, Listed]) -> Iterator[Keyed]:
        _, (block, partitions) = keyed
        stop_if_failed(self.job)
        yield from buckets.scatter(self.job.root, block, DuplicateRule.of(self.job), partitions)


class PairUp(JobFn):
    def run(self, group: tuple[int, Iterable[Array]], by_number: dict[int, Listed]) -> Iterator[Keyed]:
        first_new = sum(1 for block, _ in by_number.values() if not block.is_new)
        yield from buckets.pair_up(group[1], first_new)


class Fetch(JobFn):
    def run(self, group: tuple[int, Iterable[Array]], by_number: dict[int, Listed]) -> Iterator[Keyed]:
        key, parts = group
        block, _ = by_number[key >> ROW_BITS]
        yield from buckets.fetch(self.job.root, block, parts, DuplicateRule.of(self.job))


class Check(JobFn):
    def run(self, group: tuple[int, Iterable[buckets.Fetched]], by_number: dict[int, Listed]) -> Iterator[Keyed]:
        number, parts = group
        block, _ = by_number[number]
        pairs = buckets.check(self.job.root, block, parts, DuplicateRule.of(self.job))
        if len(pairs):
            unit, block_number = block.signatures.unit, block.signatures.block
            yield number, attachments.save(self.job.root, unit, block_number, Kind.PAIRS, pairs)


class Choose(JobFn):
    """Gives each unit of the second pass, by the key that it had in the first."""

    def run(self, _: object, notices: Iterable[Notice], pairs: dict[int, Attachment]) -> Iterator[Any]:
        stop_if_failed(self.job)
        scanned = units_of(notices)
        units = FirstPass.load(self.job, scanned).second_pass(self.job, pairs)
        yield from self.results(units, scanned)

    def results(self, units: Iterator[tuple[str, Unit]], scanned: UnitsToCommit) -> Iterable[Any]:
        return units


class ChooseAndPlan(Choose):
    def results(self, units: Iterator[tuple[str, Unit]], scanned: UnitsToCommit) -> Iterable[Work]:
        work, _ = hand_out(self.job, [unit for _, unit in units], scanned.base or 0, self.job.folders)
        return work


def with_verdicts(joined: tuple[str, tuple[Iterable[Block], Iterable[Unit]]]) -> Iterator[Block]:
    """Gives a batch of a user's own records its unit of the second pass."""
    _, (blocks, units) = joined
    (unit,) = units
    for block in blocks:
        yield replace(block, unit=unit.key, pieces=own_records_unit(unit.key).pieces, first_pass=unit.first_pass)
