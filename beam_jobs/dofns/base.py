"""What every DoFn shares: the steps, and the check that what it is given is its job's."""

import pickle
from dataclasses import replace
from typing import Any, TypeVar

import apache_beam as beam

from beam_jobs.block import Block, DocumentBlock, Origin
from beam_jobs.job import Job
from beam_jobs.steps import Steps
from shard_format import UsageError
from shard_format.tally import Count

METRICS_NAMESPACE = "tokenmill"

Kind = TypeVar("Kind", bound=Block)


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
    def __init__(self, job: Job) -> None:
        self.job = job

    def setup(self) -> None:
        self.steps = Steps(self.job)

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
