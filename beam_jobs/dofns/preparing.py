"""The DoFns from a plan to a commit. Each checks that what it is given is its job's."""

import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs.block import Block, ChunkBlock, DocumentBlock, Origin, RowBlock
from beam_jobs.job import MAIN, Job
from beam_jobs.output.failures import has_failed, reporting_failure, stop_if_failed
from beam_jobs.output.receipts import NewReceipt
from beam_jobs.plan.append.existing import not_yet_in
from beam_jobs.plan.work import UnitsToCommit, Work, own_records_unit, plan_work
from beam_jobs.snapshots.append import append
from beam_jobs.steps import Steps
from shard_format import UsageError
from shard_format.tally import Count, Group, is_usage

METRICS_NAMESPACE = "tokenmill"

Kind = TypeVar("Kind", bound=Block)
Notice = tuple[Origin, str | None]  # what finds a block's receipt again: its plan, or with none, its unit


class _BlockCoder(beam.coders.Coder):
    """Pickles blocks, but knows their size without it: runners sample the sizes of elements by encoding them."""

    def encode(self, value: Block) -> bytes:
        return pickle.dumps(value)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Block) -> int:
        return value.tally[Count.CONTENT_BYTES]


beam.coders.registry.register_coder(Block, _BlockCoder)


class JobFn(beam.DoFn):
    run: Callable[..., Iterable[Any]]  # a subclass's `process`, whose failures reach the launcher

    def __init__(self, job: Job) -> None:
        self.job = job

    def setup(self) -> None:
        self.steps = Steps(self.job)

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        with reporting_failure(self.job):
            yield from self.run(element, *side_inputs)

    def accept(self, block: Block, kind: type[Kind]) -> Kind:
        """Returns the block as this job's own, or refuses one from the wrong step or from another job."""
        if not isinstance(block, kind):
            raise UsageError("The transforms are out of order. A block is read, tokenized, packed and then written.")
        origin = block.origin
        ours = replace(self.steps.origin, plan=origin.plan)
        if origin.plan:  # its plan, and the blocks that it skipped as finished, hold only for its own recipe and output
            is_ours = origin == ours
        elif isinstance(block, DocumentBlock):  # a user's own records may feed several jobs
            is_ours = origin.gathering == ours.gathering
        else:
            is_ours = origin.fingerprint == ours.fingerprint
        if not is_ours:
            raise self.from_another_job(origin)
        return replace(block, origin=ours)

    def from_another_job(self, origin: Origin) -> UsageError:
        return UsageError(
            f"A transform of the job for {self.job.root} was given the work of a job for {origin.root} with another "
            "recipe or output. Give each dataset its own ReadInputs or BatchRecords, and one job for all its steps."
        )


class PlanWork(JobFn):
    def run(self, _: object) -> Iterator[Work]:
        work, reused = plan_work(self.job, self.steps.reading_of)
        Metrics.counter(METRICS_NAMESPACE, "blocks_reused").inc(reused)
        yield from work


class ReadUnit(JobFn):
    def run(self, work: Work) -> Iterator[Block]:
        """After another worker's failure it ends quietly, so that the runner reports that one's whole message."""
        if has_failed(self.job):
            return
        ends = work.block_ends()
        for block in self.steps.read(work.unit(), work.plan, is_wanted=work.takes, ends=ends):
            block.is_finished = block.number in work.finished_blocks
            if work.takes(block):
                yield block
            if not block.is_last and has_failed(self.job):
                break
        if ends:
            ends.delete()


class GatherBatch(JobFn):
    def run(self, records: list[Any]) -> Iterator[Block]:
        unit = own_records_unit(uuid.uuid4().hex[:16])  # a retry gets a new key, and only one attempt's receipts go on
        column = self.steps.task.reading.text_column
        # From a file, None is a blank line. Here it is a record, and a bad one.
        as_dicts = ({column: each} if each is None or isinstance(each, str) else each for each in records)
        yield from self.steps.gather(unit, [enumerate(as_dicts)])


class CurateBlock(JobFn):
    def run(self, block: Block) -> Iterator[Block]:
        yield self.steps.curate(self.accept(block, DocumentBlock))


class FilterBlock(JobFn):
    def run(self, block: Block) -> Iterator[Block]:
        if self.job.recipe.dedup and block.first_pass is None:
            raise UsageError("The recipe has `dedup`, so DeduplicateInputs or DeduplicateRecords must come first.")
        yield self.steps.filter(self.accept(block, DocumentBlock))


class TokenizeBlock(JobFn):
    def run(self, block: Block) -> Iterator[Block]:
        documents = self.accept(block, DocumentBlock)
        if self.job.has_filters and not documents.is_filtered:
            raise UsageError("The recipe has filters, so FilterRecords must come before tokenizing.")
        blocks = [self.steps.tokenize(each) for each in self.steps.split(documents)]
        yield from blocks  # only now, so that neither split is written if one fails


class PackBlock(JobFn):
    def run(self, block: Block) -> Iterator[Block]:
        yield self.steps.pack(self.accept(block, ChunkBlock))


class WriteBlock(JobFn):
    def run(self, block: Block) -> Iterator[NewReceipt]:
        receipt = self.steps.write(self.accept(block, RowBlock))
        for key, count in receipt.tally.items():
            if not block.is_finished and not Group.LENGTHS.holds(key) and not is_usage(key):
                name = key if receipt.split == MAIN else f"{receipt.split}/{key}"
                Metrics.counter(METRICS_NAMESPACE, name).inc(count)
        yield receipt


def notice_of(done: NewReceipt | Block) -> Notice:
    return done.origin, None if done.origin.plan else done.unit


def units_of(notices: Iterable[Notice]) -> UnitsToCommit:
    distinct = set(notices)
    return UnitsToCommit({origin.plan for origin, _ in distinct if origin.plan}, {unit for _, unit in distinct if unit})


class Commit(JobFn):
    def run(self, _: object, all_notices: Iterable[Notice]) -> Iterator[str]:
        stop_if_failed(self.job)
        notices = set(all_notices)
        for origin, _ in notices:
            if replace(origin, plan=None) != self.steps.origin:
                raise self.from_another_job(origin)
        units = units_of(notices)
        append(self.job, units, units.base, self.steps.budget, not_yet_in)
        yield self.job.root
