"""Takes single records through the job's own steps, as far as their stored bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from beam_jobs.block import Reject
from beam_jobs.columns import record_id
from beam_jobs.plan.append.carried_ids import OurFiles
from beam_jobs.plan.append.exclusion import excluded_removals
from beam_jobs.plan.append.existing import continuing
from beam_jobs.plan.resolve import resolve
from beam_jobs.recipe import Recipe
from beam_jobs.settings.choices import Engine, Packing
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.steps import Steps
from shard_format.io import storage
from shard_format.rows.inspecting import StoredSegment, segments_of_rows
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import DroppedRecord, RecordId
from shard_format.tables.inputs import Piece, origin_of
from shard_format.tally import Group, Tally


@dataclass(frozen=True)
class PreviewedRecord:
    file: str
    number: int  # from 1
    segments: list[StoredSegment]  # none if it was dropped or rejected
    tally: Tally
    rejects: list[Reject]
    is_held_out: bool
    drops: list[DroppedRecord]
    id: RecordId | None


class Preview:
    """Uses the reference tokenizer by default, and gives each segment a row of its own."""

    def __init__(self, recipe: Recipe, files: list[Piece] | None = None, engine: Engine = Engine.REFERENCE) -> None:
        self.usage = Tally()  # the remarks on the files and flags, and the counts of the records shown so far
        self._files = input_files(recipe, self.usage) if files is None else files
        existing = Snapshot.newest(storage.locate(recipe.output)) if recipe.append else None
        job, self.tokenizer, assets = resolve(recipe, self._files, self.usage, existing=existing)
        job = continuing(job, existing)  # under the rules that the dataset keeps
        self.layout, self.funnel = job.layout, job.funnel
        removals = excluded_removals(job, self.tokenizer, assets, self._files, OurFiles(None, self._files), Removals())
        self._steps = Steps.for_looking(job, engine, self.tokenizer, assets, removals, packing=Packing.NONE)

    def records(self) -> Iterator[PreviewedRecord]:
        """Yields what becomes of each record of the input, in order."""
        for file in self._files:
            has_a_record = False
            for position, record in read_piece(file, self._steps.reading_of(file), self.usage):
                if record is not None:
                    has_a_record = True
                    yield self.record(file, position, record)
            if not has_a_record:
                self.usage.add(Group.NO_RECORD, file.path)

    def record(self, file: Piece, position: int, record: Any) -> PreviewedRecord:
        """Returns what becomes of one record."""
        steps = self._steps
        filtered = steps.filter(steps.gather_some(file, [(position, record)]))
        block = steps.pack(steps.tokenize(filtered))
        self.usage.update(block.tally)
        id_column = steps.job.recipe.id_column
        ids = [*block.ids.values(), *(drop.id for drop in block.drops)]
        ids.append(record_id(record, id_column) if id_column else None)
        is_stored = file.format == prepared.FORMAT
        origin = origin_of(position, prepared.first_sources(file)) if is_stored else (file.path, position + 1)
        return PreviewedRecord(
            *origin,
            segments=segments_of_rows(self.layout, steps.encode(block)),
            tally=block.tally,
            rejects=block.rejects,
            is_held_out=any(document.is_held_out for document in filtered.documents),
            drops=block.drops,
            id=next((each for each in ids if each is not None), None),
        )
