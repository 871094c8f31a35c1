"""The first pass of deduplication, and the shuffles that lead from it to the second.

Both passes follow one plan. The first runs the stages, and saves their verdicts and each block's signatures, with a
receipt. To learn which records would be kept, it also tokenizes chats, and any records with `--min-tokens` or after a
removal. The second is the usual job.

After a formatter, an editing stage or the extraction of pages, the second starts from the documents that the first has
saved (`records/saved_documents.py`).
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import apache_beam as beam
from apache_beam.metrics import Metrics

from beam_jobs.block import Block, DocumentBlock, Unit
from beam_jobs.curation.dedup import rounds
from beam_jobs.curation.dedup.routing import Parcel, relayed
from beam_jobs.dofns.gathered import Gathered
from beam_jobs.dofns.preparing import METRICS_NAMESPACE, JobFn, Notice, notice_of, units_of
from beam_jobs.job import Job
from beam_jobs.output.failures import stop_if_failed
from beam_jobs.plan.second_pass import end_first_pass, load_comparison, second_pass
from beam_jobs.plan.work import Work, hand_out, own_records_unit

SHUFFLE_NAMESPACE = f"{METRICS_NAMESPACE}.shuffle"

Key = tuple[str, int, int]  # the comparison's name, and a relay or an address
Sent = tuple[Key, Parcel]
Group = tuple[Key, Iterable[Parcel]]
Scanned = tuple[str, int]  # the comparison's name, and the snapshot that it was made against


def decide(blocks: Any, job: Job, planner: type["PlanUnits"]) -> Any:
    """Scans the blocks, finds their duplicates, and returns the PCollection of what the planner makes of those."""
    notices = blocks | "Scan" >> beam.ParDo(Scan(job)) | "Scanned" >> Gathered()
    scanned = blocks.pipeline | beam.Impulse() | "List" >> beam.ParDo(List(job), beam.pvalue.AsIter(notices))
    mail = scanned | "Call" >> beam.ParDo(Call(job)).with_output_types(Sent)
    for number, each in enumerate(rounds.ROUNDS):
        name = each.work.__name__.title()
        if number:
            relays = mail | f"{name}: to relays" >> beam.GroupByKey()
            mail = relays | f"{name}: relay" >> beam.ParDo(Relay(each.may_divide)).with_output_types(Sent)
        inboxes = mail | f"{name}: to receivers" >> beam.GroupByKey()
        mail = inboxes | name >> beam.ParDo(Play(job, number)).with_output_types(Sent)
    verdicts = mail | "Decided" >> Gathered()
    return scanned | "Plan" >> beam.ParDo(planner(job), beam.pvalue.AsIter(verdicts))


class Scan(JobFn):
    def run(self, block: Block) -> Iterator[Notice]:
        documents = self.accept(block, DocumentBlock)
        if not block.is_finished:
            self.steps.scan(documents)
        yield notice_of(block)


class List(JobFn):
    def run(self, _: object, notices: Iterable[Notice]) -> Iterator[Scanned]:
        stop_if_failed(self.job)
        units = units_of(notices)
        yield end_first_pass(self.job, units), units.base or 0


class Call(JobFn):
    def run(self, scanned: Scanned) -> Iterator[Sent]:
        name, _ = scanned
        addresses = rounds.first_addresses(load_comparison(self.job, name))
        return _counted(name, ((address, (0, b"", b"")) for address in addresses))


class Relay(beam.DoFn):
    def __init__(self, may_divide: bool) -> None:
        self._may_divide = may_divide

    def process(self, group: Group) -> Iterator[Sent]:
        (name, row, column), parcels = group
        return _counted(name, relayed((row, column), parcels, may_divide=self._may_divide))


class Play(JobFn):
    def __init__(self, job: Job, number: int) -> None:
        super().__init__(job)
        self._number = number

    def run(self, group: Group) -> Iterator[Sent]:
        (name, receiver, part), parcels = group
        stop_if_failed(self.job)
        return _counted(name, rounds.play(self._number, load_comparison(self.job, name), (receiver, part), parcels))


def _counted(name: str, parcels: Iterable[tuple[tuple[int, int], Parcel]]) -> Iterator[Sent]:
    elements, size = (Metrics.counter(SHUFFLE_NAMESPACE, what) for what in ("elements", "bytes"))
    for key, parcel in parcels:
        elements.inc()
        size.inc(len(parcel[1]) + len(parcel[2]))
        yield (name, *key), parcel


class PlanUnits(JobFn):
    """Gives each unit of the second pass, by the key that it had in the first."""

    def run(self, scanned: Scanned, sent: Iterable[Sent]) -> Iterator[Any]:
        stop_if_failed(self.job)
        name, base = scanned
        verdicts = rounds.verdicts_in(load_comparison(self.job, name), (parcel for _, parcel in sent))
        yield from self.results(second_pass(self.job, name, base, verdicts), base)

    def results(self, units: Iterator[tuple[str, Unit]], base: int) -> Iterable[Any]:
        return units


class PlanSecondPass(PlanUnits):
    def results(self, units: Iterator[tuple[str, Unit]], base: int) -> Iterable[Work]:
        work, _ = hand_out(self.job, [unit for _, unit in units], base, self.job.folders)
        return work


def with_verdicts(joined: tuple[str, tuple[Iterable[Block], Iterable[Unit]]]) -> Iterator[Block]:
    """Gives a batch of a user's own records its unit of the second pass."""
    _, (blocks, units) = joined
    (unit,) = units
    for block in blocks:
        yield replace(block, unit=unit.key, pieces=own_records_unit(unit.key).pieces, first_pass=unit.first_pass)
