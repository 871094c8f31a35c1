"""Makes one shard's rows again from its sources: to check them, or to replace a damaged file.

A stage that only drops is not run again: its stored list of drops stands for it. So a rebuild needs no benchmark, and
no other shard's sources. A source may have been touched, or have moved if a later `prepare` saw it in its new place.
A repair needs the same bytes, and so an ArrayRecord release that writes them.
"""

import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import islice, takewhile

import numpy as np

from beam_jobs.block import DocumentBlock, RowBlock, Unit
from beam_jobs.input_images import InputImage
from beam_jobs.job import ROWS_VERSION, Job
from beam_jobs.maintain.findings import CodeNotNamed
from beam_jobs.output.shard_files import divided, write_rows
from beam_jobs.plan.append.stored_sources import StoredSources, job_of
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.corrections.old_versions import lots_in
from beam_jobs.snapshots.editing import arranged, arrangement_of
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.lookup import StoredBlock
from beam_jobs.sources.discovery.file_choice import ALL_SPLITS
from beam_jobs.sources.discovery.file_names import TRAIN
from beam_jobs.stage import Assets
from beam_jobs.steps import Steps
from shard_format import DataError, DatasetError, UsageError
from shard_format.arithmetic import Array
from shard_format.io import stored_json
from shard_format.manifest import Operation
from shard_format.reasons import Drop, StageName, stage_of
from shard_format.rows.codec import EMPTY_ROW, without_segments
from shard_format.rows.payloads.images import StoredImage
from shard_format.rows.places import places_in
from shard_format.rules import KEPT_RULES
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, load_array, load_places
from shard_format.tables.inputs import BlockLimits
from shard_format.tally import Tally

_MADE_AGAIN = (StageName.SHORT, StageName.TASK)  # for any other stage, its stored drops are used


class Rebuilder:
    def __init__(self, snapshot: Snapshot, engine: Engine, trusted: Collection[str]) -> None:
        """`trusted` are the formatter and the stages that the user has named."""
        job = job_of(snapshot)
        if code := next((code for code in job.users_code if code not in trusted), None):
            is_formatter = code == job.recipe.formatter
            what = "formatter" if is_formatter else "stage"
            arguments = f" with the arguments {job.recipe.formatter_args}" if is_formatter else ""
            raise CodeNotNamed(
                f"{snapshot.root} was made with the {what} {code!r}, and making its rows again would run that code"
                f"{arguments}. If you trust it, name it with --{what}."
            )
        self._snapshot = snapshot
        assets = {stage.name: _as_it_was(stage.assets(job.recipe, Tally()), job) for stage in job.stages if stage.edits}
        self._steps_of_version = cache(
            lambda version: Steps.for_looking(replace(job, rows_version=version), engine, assets=assets)
        )
        self._sources = StoredSources(snapshot)
        self._images: dict[bytes, InputImage] = {}  # those of the last block that was made

    def other_version(self, shard: int) -> str | None:
        """Returns `an older` or `a newer` if another version of the algorithms made a shard."""
        version = self._snapshot.lines_of_unit(shard)[0].algorithms
        if version == ROWS_VERSION:
            return None
        return "an older" if version < ROWS_VERSION else "a newer"

    def records(self, shard: int) -> list[bytes]:
        """Reads the shard's unit as far as its block, and returns the rows that the block gives now."""
        lines = self._snapshot.lines_of_unit(shard)
        steps = self._steps_of_version(lines[0].algorithms)
        is_arranged = any(line.is_replaced for line in lines)
        if is_arranged and not any(line.tokens for line in lines):
            return [EMPTY_ROW] * self._snapshot.shard(shard).rows
        stored = StoredBlock.of_shard(self._main, self._snapshot, shard)
        if is_arranged:
            return self._as_arranged(steps, stored, shard)
        unit = Unit(lines[0].unit, tuple(map(self._sources.located, lines)), lines[0].limits)
        only = None
        if lines[0].is_second_reading:
            only = load_places(stored.main.root, _in_main(stored._replace(number=0)).attached(Kind.REVIVED))
        for block in self._reading(steps, stored).read(
            unit, only=only, is_wanted=lambda each: each.number == stored.number
        ):
            if block.number == stored.number:
                return self._rows_of(steps, block, stored, shard)
        raise DataError(f"{unit.pieces[0].path} now ends before this shard's records")

    def repair(self, shard: int) -> None:
        """Writes a shard again. Its name ends in its checksum, so only the very same bytes can take its place."""
        root, wanted, rows = self._snapshot.root, self._snapshot.shard(shard), self.records(shard)
        with changing(self._snapshot.main_root, Operation.REPAIR):
            if self._snapshot.has_been_purged():
                raise DataError("a purge has rewritten its snapshot meanwhile. Run the same command again")
            if wanted.path in Removals.of(Snapshot.newest(self._snapshot.main_root)).lost_shards:
                raise DataError("it may have held a record that has since been purged")
            layout, rules = self._snapshot.manifest.layout, self._snapshot.manifest.rules
            written = write_rows(root, wanted.stem, rows, layout, rules, self._image_content, only_as=wanted)
        if written != wanted:
            if layout.images:
                raise DataError("it came out with another checksum: an image has changed or gone, or a library has")
            if version := self.other_version(shard):
                raise DataError(f"it is from {version} version of tokenmill, and only that release can rebuild it")
            raise DataError("it came out with another checksum: use the library versions that first made it")

    def _image_content(self, image: StoredImage) -> bytes:
        return self._images[image.digest].content()

    def _encoded(self, steps: Steps, block: RowBlock) -> list[bytes]:
        self._images = block.images
        return steps.encode(block)

    def _reading(self, steps: Steps, stored: StoredBlock) -> Steps:
        """A unit's limits and --split are those of the run that added it, which need not be the last run's."""
        first = stored.main.inputs[stored.first_line]
        lines = takewhile(lambda line: line.unit == first.unit, islice(stored.main.inputs, stored.first_line, None))
        is_alone = bool(stored.main.manifest.split)  # a holdout that has been moved from the list of its drops
        left_some_out = any(StageName.SPLIT in dict(line.dropped) for line in lines)
        split = steps.job.recipe.split if is_alone else TRAIN if left_some_out else ALL_SPLITS
        return Steps(steps.job.with_settings(split=split, **stored_json.to_plain(first.limits)))

    def _rows_of(self, steps: Steps, block: DocumentBlock, stored: StoredBlock, shard: int) -> list[bytes]:
        """Records that were removed later are packed with the others, and only then taken out of their rows."""
        drops = stored.drops()
        if stored.split.manifest.split and steps.job.has_filters:  # the main split lists curation's for both
            drops += _in_main(stored).drops()
        removed = {drop.place for drop in drops if drop.reason == Drop.REMOVED}
        curated = block.without(
            drop for drop in drops if stage_of(drop.reason) not in _MADE_AGAIN and drop.place not in removed
        )
        curated = steps.curate(curated, only_edits=True)
        if not stored.main.manifest.split:
            curated = curated.with_moved(lots_in(stored.main.root, _in_main(stored).attached(Kind.MOVED)))
        (own,) = (each for each in steps.split(curated) if each.split == self._snapshot.manifest.split)
        layout = self._snapshot.manifest.layout
        if layout.images and stored.hashes:  # an image that was missing then may be there now
            had = stored.load_hashes(stored.hashes).at(own.places())
            own = own.only(lambda each: each.place in had)
        rows = self._encoded(steps, steps.pack(steps.tokenize(own)))
        rows = divided(stored.unit, stored.number, rows, layout, Tally()).get(self._snapshot.shard(shard).stem, [])
        return [without_segments(layout, row, removed) for row in rows] if removed else rows

    def _as_arranged(self, steps: Steps, stored: StoredBlock, shard: int) -> list[bytes]:
        """A replaced file has decided where the unit's blocks end and how they are packed, and cannot be read again."""
        lines, row_count = self._snapshot.lines_of_unit(shard), self._snapshot.shard(shard).rows
        arrangement, gone = self._arrangement(stored, shard), {drop.place for drop in stored.drops()}
        places = places_in(arrangement)
        only = set(places) - gone
        opened = {place.piece for place in only}
        pieces = (self._sources.located(line) if number in opened else line.piece for number, line in enumerate(lines))
        unit = Unit(lines[0].unit, tuple(pieces), BlockLimits(sys.maxsize))
        (block,) = self._reading(steps, stored).read(unit, only=only)
        block, split = steps.curate(block, only_edits=True), stored.split.manifest.split
        documents = [each.copy(is_held_out=bool(split)) for each in block.documents]
        tokenized = steps.tokenize(replace(block, split=split, documents=documents))
        staying = arrangement[np.array([place in only for place in places], bool)]
        packed = arranged(tokenized.chunks, staying, row_count, steps.job.packing)
        return self._encoded(steps, steps.in_rows(tokenized, *packed))

    def _arrangement(self, stored: StoredBlock, shard: int) -> Array:
        """Format 2 stored none. Then any snapshot's version of the shard can tell, if one is whole."""
        if attached := stored.attached(Kind.ARRANGEMENT):
            return load_array(self._snapshot.root, attached[stored.shards.index(shard)])
        stem = self._snapshot.shard(shard).stem
        for number in range(self._snapshot.manifest.snapshot, 0, -1):
            with suppress(DatasetError):
                other = Snapshot.open(self._snapshot.root, number)
                if shard < len(other.index) and other.shard(shard).stem == stem:
                    return arrangement_of(other.manifest.layout, other.read_shard(shard))
        raise DataError("tokenmill 0.2 replaced one of its files, and no snapshot has an intact version of it")

    @cached_property
    def _main(self) -> Snapshot:
        return self._snapshot.main()


def _as_it_was(assets: Assets, job: Job) -> bytes:
    for key, value in assets.identity.items():
        if key not in KEPT_RULES and job.identity.get(key) != value:
            raise UsageError(f"Rows cannot be made again, as {key} has changed. Put back the file that made them.")
    return assets.content


def _in_main(block: StoredBlock) -> StoredBlock:
    if block.main.manifest.split:
        raise DataError("its drops are listed in its main dataset, from whose folder it has been moved")
    return block._replace(split=block.main)
