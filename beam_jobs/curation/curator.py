"""Takes a block through a job's stages, and brings the workers their assets."""

from collections.abc import Callable
from functools import cache

import cramjam
import msgspec

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.curation.where.stage import Where, columns_of
from beam_jobs.job import Job
from beam_jobs.records.editing import lend, take_back
from beam_jobs.records.extraction import Extraction
from shard_format import UsageError
from shard_format.io import storage
from shard_format.tables.attachments import excerpt_of
from shard_format.tables.inputs import Piece


def save_assets(job: Job, assets: dict[str, bytes]) -> None:
    """Takes them by their stages' names."""
    if job.stages:
        storage.write(job.run_file("assets"), bytes(cramjam.zstd.compress(msgspec.msgpack.encode(assets), level=1)))


def load_assets(job: Job) -> dict[str, bytes]:
    content = cramjam.zstd.decompress(storage.read_dataset_file(job.run_file("assets")))
    return msgspec.msgpack.decode(content, type=dict[str, bytes])


class Curator:
    """Loads each stage on its first use."""

    def __init__(
        self, job: Job, assets_of: Callable[[str], bytes], extraction_for: Callable[[Piece], Extraction]
    ) -> None:
        self._job = job
        self._extraction_for = extraction_for
        self._loaded = cache(lambda number: job.stages[number].load(assets_of(job.stages[number].name), job.rules))

    def load(self) -> None:
        for number in range(len(self._job.stages)):
            self._loaded(number)

    def curated(self, block: DocumentBlock, *, only_edits: bool) -> DocumentBlock:
        """`only_edits` leaves out the filters, whose drops may be known. A condition may also reject, so it stays."""
        job, names = self._job, [stage.name for stage in self._job.stages]
        block = block.copy(documents=[document.copy() for document in block.documents], is_curated=True)
        for number, stage in enumerate(job.stages):
            if stage.edits or isinstance(stage, Where) or not only_edits:
                for column in self.run(block, number):
                    if job.rules.where_after.get(column) not in names[number:]:
                        raise UsageError(
                            f"The {stage.name} sets `{column}`, which --where has tested before it, as the first "
                            f"records did not show that. Give its class the attribute `sets = [{column!r}]`. A dataset "
                            "that has been made without that needs another --output."
                        )
        if job.has_editing_stages:
            for document in block.documents:
                try:
                    self._extraction_for(block.pieces[document.place.piece]).finish(document, block.tally)
                except BadRecord as bad:
                    document.problem = bad.with_traceback(None)
            block.set_aside_marked()
        return block

    def run(self, block: DocumentBlock, number: int) -> set[str]:
        """Takes a block through one stage, in place. Returns the columns of --where that this has set."""
        stage, documents, changed = self._job.stages[number], block.documents, set[str]()
        originals = list(map(lend, documents)) if stage.edits else []
        if documents:
            self._loaded(number)(documents)
        for document in documents:
            if isinstance(document.problem, Dropped):
                reason = excerpt_of(str(document.problem.reason)).removeprefix(f"{stage.name}: ")
                document.problem.reason = f"{stage.name}: {reason}"
        for document, before in zip(documents, originals, strict=False):
            extraction = self._extraction_for(block.pieces[document.place.piece])
            changed |= take_back(document, before, extraction, columns_of(self._job.recipe.where))
        block.set_aside_marked()
        return changed
