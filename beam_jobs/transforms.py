"""The stages as Beam transforms. Each takes the `Job` that `launch` returns.

    pipeline | Prepare(job)

is these, and `BatchRecords` takes the place of `ReadInputs` for records of your own:

    pipeline | ReadInputs(job) | TokenizeAndChunk(job) | Pack(job) | WriteShards(job) | CommitDataset(job)

All but the first and the last fuse into one step, so tokens never pass through a shuffle.
"""

import pickle
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs import runs, stages
from beam_jobs.block import Block
from beam_jobs.commit import commit
from beam_jobs.gathering import gather, read_blocks
from beam_jobs.job import Job
from beam_jobs.planning import Unit, pending_files, plan_units
from beam_jobs.receipts import Receipt, resume
from beam_jobs.recipe import Task
from beam_jobs.rejects import OWN_RECORDS
from beam_jobs.sources.listing import list_inputs
from beam_jobs.tasks.pretrain import text_columns
from beam_jobs.tasks.tools import Tools
from shard_format import UsageError
from shard_format.inputs import Piece

METRICS_NAMESPACE = "tokenmill"
_OWN_BLOCK_BYTES = 16 << 20


class _BlockCoder(beam.coders.Coder):
    """Runners sample the sizes of elements by encoding them, which would pickle whole blocks."""

    def encode(self, value: Block) -> bytes:
        return pickle.dumps(value)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Block) -> int:
        return value.tally["content_bytes"]


beam.coders.registry.register_coder(Block, _BlockCoder)


@dataclass(frozen=True)
class _Plan:
    path: str


class _Step(beam.DoFn):
    def __init__(self, job: Job) -> None:
        self.job = job


class _Stage(beam.PTransform):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job


class _PlanUnits(_Step):
    def process(self, _: object) -> Iterator[Any]:
        job = self.job
        with runs.reporting(job):
            units = plan_units(job, pending_files(job, list_inputs(job.recipe)))
            results: list[Any] = [_Plan(runs.save_plan(job, units))] if units else []
            to_do, finished = resume(job, units)
        Metrics.counter(METRICS_NAMESPACE, "blocks_reused").inc(len(finished))
        yield from to_do
        yield from (beam.pvalue.TaggedOutput("known", result) for result in results + finished)


class _ReadUnit(_Step):
    def process(self, unit: Unit) -> Iterator[Block]:
        with runs.reporting(self.job):
            runs.stop_if_failed(self.job)
            for block in read_blocks(self.job, unit):
                yield block
                if not block.is_last:
                    runs.stop_if_failed(self.job)


class ReadInputs(_Stage):
    """Plans the recipe's input files, and reads them as blocks. Work that has receipts is not read again."""

    def expand(self, begin: Any) -> Any:
        planned = (
            begin | beam.Impulse() | "Plan" >> beam.ParDo(_PlanUnits(self.job)).with_outputs("known", main="units")
        )
        # The plan and the old receipts go round the stages in between, straight to the commit.
        _known(begin.pipeline)[self.job.run_id] = planned.known
        spread = planned.units | "Spread" >> beam.Reshuffle()  # without this, one worker would get every unit
        return spread | "Read" >> beam.ParDo(_ReadUnit(self.job)).with_output_types(Block)


def _known(pipeline: Any) -> dict[str, Any]:
    known: dict[str, Any] = vars(pipeline).setdefault("_tokenmill_plans", {})
    return known


class _GatherRecords(_Step):
    def process(self, records: list[Any]) -> Iterator[Block]:
        name = text_columns(self.job.recipe)[0]
        unit = _own_unit(uuid.uuid4().hex[:16])  # a retry gets a new key, and only one attempt's receipts go on
        with runs.reporting(self.job):
            # To `gather`, None is a blank line. Here it is a record, and a bad one.
            numbered = enumerate({name: r} if r is None or isinstance(r, str) else r for r in records)
            yield from gather(self.job, unit, [numbered])


def _own_unit(key: str) -> Unit:
    return Unit(key, (Piece(f"<PCollection batch {key}>", OWN_RECORDS, 0, ""),), {"block_bytes": 1 << 62})


class BatchRecords(_Stage):
    """Gathers your own records (dicts, or strings of text) into blocks.

    This path is safe under retries and commits whole, but promises no row order, resume or append.
    """

    def expand(self, records: Any) -> Any:
        if self.job.recipe.append or self.job.recipe.input:
            raise UsageError("A recipe for your own PCollection has neither `input` nor `append`.")
        size = self.job.recipe.block_bytes or _OWN_BLOCK_BYTES
        batches = records | beam.BatchElements(size, size, element_size_fn=_record_size, record_metrics=False)
        return batches | beam.ParDo(_GatherRecords(self.job)).with_output_types(Block)


def _record_size(record: Any) -> int:
    return 8 + len(record if isinstance(record, str) else str(record))


class _Tokenize(_Step):
    _tools: Tools | None = None

    def process(self, block: Block) -> Iterator[Block]:
        with runs.reporting(self.job):
            self._tools = self._tools or Tools(self.job)
            block = stages.tokenize_block(block, self._tools)
        yield block


class _TokenizeStage(_Stage):
    def expand(self, blocks: Any) -> Any:
        if not isinstance(self, wanted := tokenizer_for(self.job)):
            raise UsageError(f"The recipe's task and use_truncation call for {wanted.__name__}, not {self.label}.")
        return blocks | beam.ParDo(_Tokenize(self.job)).with_output_types(Block)


class TokenizeAndChunk(_TokenizeStage):
    """Each document becomes as many chunks as it needs: at length 512, 1,200 tokens give 512, 512 and 176."""


class TokenizeAndTrim(_TokenizeStage):
    """Each document becomes one chunk, and the tokens past a row are counted as cut. For `use_truncation`."""


class FormatAndTokenize(_TokenizeStage):
    """Each chat, preference pair or prompt becomes tokens and a loss mask."""


def tokenizer_for(job: Job) -> type[_TokenizeStage]:
    if job.recipe.task is not Task.PRETRAIN:
        return FormatAndTokenize
    return TokenizeAndTrim if job.recipe.use_truncation else TokenizeAndChunk


class Pack(_Stage):
    """Packs each block's chunks into rows."""

    def expand(self, blocks: Any) -> Any:
        return blocks | beam.Map(stages.pack_block, self.job).with_output_types(Block)


class _Write(_Step):
    def process(self, block: Block) -> Iterator[Receipt]:
        with runs.reporting(self.job):
            receipt = stages.write_block(block, self.job)
        for name, count in receipt.tally.items():
            if not name.startswith("lengths/"):
                Metrics.counter(METRICS_NAMESPACE, f"{block.split}/{name}".lstrip("/")).inc(count)
        yield receipt


class WriteShards(_Stage):
    """Writes each block as a shard, and gives its receipt."""

    def expand(self, blocks: Any) -> Any:
        return blocks | beam.ParDo(_Write(self.job))


def _commit(_: object, job: Job, receipts: Iterable[Receipt], known: Iterable[Any] | None = None) -> str:
    with runs.reporting(job):
        receipts = list(receipts)
        if known is None:
            units = [_own_unit(key) for key in sorted({receipt.unit for receipt in receipts})]
        else:
            known = list(known)
            units = [unit for plan in known if isinstance(plan, _Plan) for unit in runs.load_plan(plan.path)]
            receipts += [receipt for receipt in known if isinstance(receipt, Receipt)]
        commit(job, units, receipts)
    return job.root


class CommitDataset(_Stage):
    """Waits for every receipt, checks the bad-record budget and commits the snapshot. Gives the dataset's path."""

    def expand(self, receipts: Any) -> Any:
        known = _known(receipts.pipeline).get(self.job.run_id)
        sides = [beam.pvalue.AsIter(side) for side in (receipts, known) if side is not None]
        return receipts.pipeline | beam.Impulse() | "Commit" >> beam.Map(_commit, self.job, *sides)


class Prepare(_Stage):
    """The whole job: from the recipe's files if applied to a pipeline, or from a PCollection of records."""

    def expand(self, source: Any) -> Any:
        job = self.job
        first = BatchRecords if isinstance(source, beam.PCollection) else ReadInputs
        return source | first(job) | tokenizer_for(job)(job) | Pack(job) | WriteShards(job) | CommitDataset(job)
