"""Takes a block through a job's stages, and brings the workers their assets."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache

import cramjam
import msgspec

from beam_jobs.bad_records import BadRecord, Dropped
from beam_jobs.block import DocumentBlock
from beam_jobs.curation.where.stage import columns_of
from beam_jobs.document import Document, Example, Text
from beam_jobs.hashes import UNKNOWN
from beam_jobs.job import Job
from beam_jobs.sources.columns import as_text, find, has, spelled
from beam_jobs.stage import Curate, Stage
from shard_format import UsageError
from shard_format.io import storage
from shard_format.reasons import Rejection
from shard_format.tables.attachments import excerpt_of


def save_assets(job: Job, assets: dict[str, bytes]) -> None:
    """Takes them by their stages' names."""
    if job.stages:
        storage.write(job.run_file("assets"), bytes(cramjam.zstd.compress(msgspec.msgpack.encode(assets), level=1)))


def load_assets(job: Job) -> dict[str, bytes]:
    content = cramjam.zstd.decompress(storage.read_dataset_file(job.run_file("assets")))
    return msgspec.msgpack.decode(content, type=dict[str, bytes])


class Curator:
    """Loads each stage on its first use."""

    def __init__(self, job: Job, assets_of: Callable[[str], bytes], text_column: str | None) -> None:
        """A text and its `text_column` stay one, whichever of them a stage sets."""
        self._job = job
        self._text_column = text_column
        self._loaded = cache(lambda number: job.stages[number].load(assets_of(job.stages[number].name), job.rules))

    def load(self) -> None:
        for number in range(len(self._job.stages)):
            self._loaded(number)

    def curated(
        self, block: DocumentBlock, on_change: Callable[[Stage, str], None], *, only_edits: bool = False
    ) -> DocumentBlock:
        """`on_change` is told of each column of --where that a stage changes."""
        block = block.copy(documents=[document.copy() for document in block.documents], is_curated=True)
        for number, stage in enumerate(self._job.stages):
            if not block.documents or (only_edits and not stage.edits):
                continue
            if stage.edits:
                for column in self._edit(block.documents, self._loaded(number)):
                    on_change(stage, column)
            else:
                self._loaded(number)(block.documents)
            for document in block.documents:
                if document.problem:
                    block.set_aside(document, _under(stage, document.problem))
            block.documents = [document for document in block.documents if document.problem is None]
        return block

    def refuse_late_change(self, stage: Stage, column: str) -> None:
        """A condition that has been tested on the old value would have dropped the wrong records."""
        names = [each.name for each in self._job.stages]
        if self._job.rules.where_after.get(column) not in names[names.index(stage.name) :]:
            raise UsageError(
                f"The {stage.name} changes `{column}`, which --where has tested before it, as the first records showed "
                "no such change. Have it set a column of another name on every document, and test that."
            )

    def _edit(self, documents: list[Document], curate: Curate) -> set[str]:
        """Gives the stage copies of whatever it may edit. Returns the columns of --where that it has changed."""
        tested = columns_of(self._job.recipe.where)
        for document in documents:
            document.example, document.columns = document.example.editable(), dict(document.columns)
            if self._text_column:
                document.columns[self._text_column] = document.text
        before = [(document.example, _values(document, tested)) for document in documents]
        curate(documents)
        changed: set[str] = set()
        for document, (example, values) in zip(documents, before, strict=True):
            if document.problem is None:
                try:
                    self._take_edits(document, example)
                except BadRecord as bad:
                    document.problem = BadRecord(Rejection.BAD_EDIT, bad.cause, "Fix the stage")
                else:
                    changed.update(name for name, _ in _values(document, tested) - values)
        return changed

    def _take_edits(self, document: Document, before: Example) -> None:
        if self._text_column and isinstance(before, Text):
            text = document.columns.get(self._text_column, before.text) if document.example is before else document.text
            document.text = document.columns[self._text_column] = text
        if isinstance(document.example, Text):
            as_text(document.text, "text")
        document.example, document.known_essence = document.example.edited(), UNKNOWN


def _values(document: Document, columns: Sequence[str]) -> set[tuple[str, bytes]]:
    values = set()
    for name in columns:
        with suppress(BadRecord):  # --where reports an ambiguous name
            if has(document.columns, name):
                values.add((name, spelled(find(document.columns, name))))
    return values


def _under(stage: Stage, problem: Dropped | BadRecord) -> Dropped | BadRecord:
    if isinstance(problem, Dropped):
        problem.reason = f"{stage.name}: {excerpt_of(str(problem.reason)).removeprefix(f'{stage.name}: ')}"
    return problem
