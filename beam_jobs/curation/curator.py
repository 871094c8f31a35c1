"""Takes a block through a job's stages, and brings the workers their assets.

A filter that only drops is not run again for a repair, or in the second pass of deduplication: its list of drops stands
for it. If any stage edits, a document's side of the holdout and its payloads are taken after the last one.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import cramjam
import msgspec

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.curation.edits import columns_set, lend, show_measures, take_columns, take_example
from beam_jobs.curation.large_files import LargeFile
from beam_jobs.curation.where.stage import Where, columns_of
from beam_jobs.document import Document
from beam_jobs.job import Job
from beam_jobs.records.extraction import Extraction
from beam_jobs.stage import Curate
from shard_format import UsageError
from shard_format.io import storage
from shard_format.reasons import Rejection
from shard_format.tables.attachments import Kind, attachments_of_kind, excerpt_of, load_counts
from shard_format.tally import Tally


def save_assets(job: Job, assets: dict[str, bytes], *, for_other_machines: bool) -> None:
    """Takes them by their stages' names. They come before any large file, as they keep `clean` away from that."""
    if job.stages:
        storage.write(job.run_file("assets"), bytes(cramjam.zstd.compress(msgspec.msgpack.encode(assets), level=1)))
    if for_other_machines:
        for content in filter(LargeFile.is_named_by, assets.values()):
            LargeFile.decode(content).ship()


@dataclass
class Curator:
    """Loads each stage on its first use."""

    job: Job
    assets: dict[str, bytes] | None  # None for those that the launch has saved
    extraction_for: Callable[[str], Extraction]  # by an input's own settings
    _stages: dict[int, Curate] = field(default_factory=dict)

    def _loaded(self, number: int) -> Curate:
        if number not in self._stages:
            if self.assets is None:
                content = cramjam.zstd.decompress(storage.read_dataset_file(self.job.run_file("assets")))
                self.assets = msgspec.msgpack.decode(content, type=dict[str, bytes])
            stage = self.job.stages[number]
            self._stages[number] = stage.load(self.assets.get(stage.name, b""), self.job.rules)
        return self._stages[number]

    def load(self) -> None:
        for number in range(len(self.job.stages)):
            self._loaded(number)

    def curated(self, block: DocumentBlock, *, only_edits: bool) -> DocumentBlock:
        """`only_edits` leaves out the filters, whose drops may be known. A condition may also reject, so it stays."""
        job, names = self.job, [stage.name for stage in self.job.stages]
        block = block.copy(
            documents=[document.copy() for document in block.documents], is_curated=True, counted=Tally()
        )
        for number, stage in enumerate(job.stages):
            if only_edits and not stage.edits and not isinstance(stage, Where):
                continue
            for column in self.run(block, number):
                if job.rules.where_after.get(column) not in names[number:]:
                    raise UsageError(
                        f"The {stage.name} sets `{column}`, but --where tested that column before the stage ran, as "
                        f"the stage did not set it on the first records. Add `sets = [{column!r}]` to its class. If "
                        "the dataset already exists, also choose another --output."
                    )
        if only_edits:
            block.counted = Tally(load_counts(job.root, attachments_of_kind(block.first_pass or (), Kind.COUNTS)))
        block.tally.update(block.counted)
        if job.has_editing_stages:
            self._finish(block)
        return block

    def _finish(self, block: DocumentBlock) -> None:
        """Takes each document's side of the holdout and its payloads, which an edit could have changed until now."""
        for document in block.documents:
            try:
                self._extraction_of(document, block).finish(document, block.tally)
            except BadRecord as bad:
                document.problem = bad.with_traceback(None)
        block.set_aside_marked()

    def _extraction_of(self, document: Document, block: DocumentBlock) -> Extraction:
        return self.extraction_for(self.job.settings_of(block.pieces[document.place.piece]))

    def run(self, block: DocumentBlock, number: int) -> set[str]:
        """Takes a block through one stage, in place. Returns the columns of --where that this has set."""
        stage, documents, changed = self.job.stages[number], block.documents, set[str]()
        in_place = stage.changes_documents and stage.edits_in_place
        originals = [lend(document, to_edit_in_place=in_place) for document in documents] if stage.edits else []
        if documents:
            block.counted.update(self._loaded(number)(documents))
        if wanted := stage.wanted:
            for document in documents:
                show_measures(document, wanted)
        _name_the_stage_in_drops(documents, stage.name)
        tested = [name for name in columns_of(self.job.recipe.where) if in_place or name.casefold() in wanted]
        for document, before in zip(documents, originals, strict=False):
            if not (tested or in_place) and document.example is before.example:
                continue
            extraction = self._extraction_of(document, block)
            try:
                changed |= columns_set(document, before, tested)
                if in_place:
                    take_columns(document, before, extraction)
                if document.problem is None and (in_place or document.example is not before.example):
                    take_example(document, before, extraction, was_edited_in_place=in_place)
            except BadRecord as bad:
                document.problem = BadRecord(Rejection.BAD_EDIT, bad.cause, f"Fix the {stage.name}")
            except Dropped as dropped:
                document.problem = dropped.with_traceback(None)
        block.set_aside_marked()
        return changed


def _name_the_stage_in_drops(documents: list[Document], name: str) -> None:
    for document in documents:
        if isinstance(document.problem, Dropped):
            reason = excerpt_of(str(document.problem.reason)).removeprefix(f"{name}: ")
            document.problem.reason = f"{name}: {reason}"
