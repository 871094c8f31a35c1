"""Finds the input files that a dataset was made from, and reads single records of them again."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import chain, takewhile
from typing import Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.columns import record_id
from beam_jobs.curation.mask_pii.stage import masked
from beam_jobs.curation.stages import stages_of
from beam_jobs.job import ROWS_OF_0_2, Job, began_with_0_2
from beam_jobs.plan.append.aliases import Alias, load_aliases
from beam_jobs.recipe import Recipe
from beam_jobs.settings.base_recipe import NO_IMAGES
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.removal.takedown import Evidence
from beam_jobs.snapshots.search import record_tokens
from beam_jobs.sources.discovery.file_choice import ALL_SPLITS, chosen_as_by_0_2
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.table import check_unchanged, content_of, read_piece
from beam_jobs.sources.io.versions import stat
from beam_jobs.steps import Steps
from shard_format import DataError, DatasetError
from shard_format.arithmetic import Array
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.drop_lists import InputRecord
from shard_format.tables.inputs import OWN_RECORDS, InputEntry, Piece


def job_of(snapshot: Snapshot) -> Job:
    """Returns the job that committed a snapshot, as far as it decides rows."""
    manifest = snapshot.manifest
    settings = {name: value for name, value in manifest.recipe.items() if name != "holdout_rule"}  # `rules` has it
    if "image_policy" not in settings and not manifest.layout.row_kind.holds_documents:  # as 0.2 knew no images
        settings["image_policy"] = NO_IMAGES
    recipe = Recipe(**{"csv_quotes": True} | settings | {"output": snapshot.root})  # they were trusted then
    return Job(
        recipe,
        manifest.tokenizer,
        manifest.layout,
        manifest.identity,
        run_id="",
        started=0,
        stages=stages_of(recipe, manifest.rules.measured, manifest.rules.where_after),
        formatter_dependencies=manifest.formatter_dependencies,
        began_with_0_2=began_with_0_2(snapshot),
    )


class StoredSources:
    """A dataset is data, so this never runs its formatter or its stages."""

    def __init__(
        self, snapshot: Snapshot, aliases: Iterable[Alias] = (), others: Sequence[Piece] = (), **settings: Any
    ) -> None:
        """`aliases` are findings that are not saved yet, and `others` are more files among which to look.

        `settings` take the place of the dataset's own.
        """
        self._settings = settings
        self._snapshot = snapshot
        self._unsaved = list(aliases)
        self._others = others

    def located(self, line: InputEntry) -> Piece:
        """Finds a piece's bytes: where they were, touched or not, or where a run has since seen them."""
        if line.piece.format == OWN_RECORDS:
            raise DataError("its records came from a PCollection, so there are no files to read again")
        piece = replace(line.piece, index_version=None)  # an index may have been touched; the rows will tell
        if line.algorithms <= ROWS_OF_0_2:
            piece = chosen_as_by_0_2(piece)
        try:
            check_unchanged(piece)
        except StorageError:
            raise
        except DataError:
            aliases = self._aliases.get(piece.key, {})
            same_size = (other.url for other in self._others if other.size == piece.size)
            for path in filter(storage.is_file, dict.fromkeys([piece.url, *aliases, *same_size])):
                found = stat(path)
                moved = replace(piece, path=path, address=None, version=found.version)
                is_known = path in aliases and aliases[path].version == found.version
                if is_known or (line.content and found.size == piece.size and content_of(moved) == line.content):
                    return moved
            if storage.exists(piece.url):
                raise DataError(f"{piece.path} has changed since it was read") from None
            raise DataError(f"{piece.path} is gone. If it has moved, first run `prepare` on its new place") from None
        return piece

    def read(self, wanted: Iterable[InputRecord]) -> Iterator[tuple[InputRecord, Any]]:
        """Yields each record with what its file holds there, or with the `DataError` that says why it cannot."""
        by_line = defaultdict(list)
        for record in wanted:
            by_line[record.line].append(record)
        for line, records in by_line.items():
            try:
                found = self._at(self.located(line), {record.position for record in records})
            except StorageError:
                raise
            except (DataError, DatasetError) as error:
                yield from ((record, error) for record in records)
                continue
            for record in records:
                own = found[record.position] or [DataError(f"{line.piece.path} no longer has this record")]
                yield record, own[min(record.part, len(own) - 1)]  # only a dataset has several in one place

    def texts(self, wanted: Iterable[InputRecord]) -> Iterator[tuple[InputRecord, str | Exception]]:
        """Like `read`, but gives what the task reads of each record, or else all of it as JSON.

        The text is for showing, so it is masked if the dataset's is.
        """
        shown = masked if self._snapshot.manifest.row_setting("mask_pii") else str
        for record, raw in self.read(wanted):
            if isinstance(raw, Exception):
                yield record, DataError(raw.cause) if isinstance(raw, BadRecord) else raw
            elif documents := self._steps.gather_some(record.line.piece, [(record.position, raw)]).documents:
                wording = documents[0].example.wording()
                yield record, shown("\n".join(filter(None, (wording.setting, wording.text))))
            else:
                yield record, shown(json.dumps(raw, ensure_ascii=False, default=str))

    def keys_of(self, records: Iterable[InputRecord]) -> Evidence:
        """Returns what their files still tell of records, as they are before any formatter."""
        job, readable, failures, ids = job_of(self._snapshot), [], [], set()
        for record, raw in self.read(records):
            if isinstance(raw, Exception):
                failures.append((record, raw.cause if isinstance(raw, BadRecord) else str(raw)))
                continue
            readable.append((record, raw))
            if not self._steps.gather_some(record.line.piece, [(record.position, raw)]).documents:
                failures.append((record, "the task can read no text in it"))
            column = job.recipe.id_column if record.id is None else None  # a rejected record's id was not stored
            if column and isinstance(raw, dict) and (its_id := record_id(raw, column)) is not None:
                ids.add(record._replace(id=its_id).id_in_file)
        evidence = keys_under(self._steps, readable, by_parts=False)
        keys = replace(evidence.keys, ids_in_files=frozenset(ids))
        if job.edits_records:  # which may make distinct examples of records that have one text
            hasher = cache(Steps(job).raw_hasher)
            wholes = (hasher(job.settings_of(record.line.piece))(raw)[:1] for record, raw in readable)
            keys = replace(keys, texts=frozenset(chain.from_iterable(wholes)))
        return Evidence(keys, evidence.tokens, failures)

    def _at(self, piece: Piece, positions: set[int]) -> dict[int, list[Any]]:
        found, last = defaultdict(list), max(positions)
        reading = replace(self._steps.reading_of(piece), reads_only_wanted=False, positions=positions)
        records: Iterable[tuple[int, Any]] = read_piece(piece, reading)
        if piece.format != prepared.FORMAT:  # a dataset's documents come in another order
            records = takewhile(lambda numbered: numbered[0] <= last, records)
        for position, raw in records:
            if position in positions and raw is not None:
                found[position].append(raw)
        return found

    @cached_property
    def _steps(self) -> Steps:
        job = replace(job_of(self._snapshot), stages=())
        return Steps.for_looking(job, Engine.REFERENCE, formatter=None, where=None, split=ALL_SPLITS, **self._settings)

    @cached_property
    def versions(self) -> set[tuple[str, str]]:
        """The paths and versions of the files that the snapshot is known to have read, there or elsewhere."""
        own = {line.piece.key for line in self._snapshot.inputs if not line.is_replaced}
        return own | {(alias.path, alias.version) for key in own for alias in self._aliases.get(key, {}).values()}

    @cached_property
    def _aliases(self) -> dict[tuple[str, str], dict[str, Alias]]:
        by_original: dict[tuple[str, str], dict[str, Alias]] = defaultdict(dict)
        for alias in (*load_aliases(self._snapshot.main_root).values(), *self._unsaved):
            if alias.same_as:
                by_original[alias.same_as][alias.path] = alias
        return by_original


def keys_under(steps: Steps, records: Iterable[tuple[InputRecord, Any]], *, by_parts: bool) -> Evidence:
    """Returns the hashes that these steps give raw records. `by_parts` takes only each one's own part."""
    texts, tokens = set[int](), list[list[Array]]()
    for record, raw in records:
        block = steps.curate(steps.gather_some(record.line.piece, [(record.position, raw)]))
        if by_parts and type(raw) is not prepared.StoredDocument:
            block = block.copy(documents=[each for each in block.documents if each.place.part == record.part])
        if block.documents:
            tokenized = steps.tokenize(block)
            texts.update(tokenized.hashes.at(block.places()).values() if tokenized.hashes else ())
            tokens += [parts for _, parts in record_tokens.tokens_by_record(tokenized.chunks)]
    contents = frozenset(record_tokens.content_of(parts, steps.job.layout) for parts in tokens)
    return Evidence(Removals(texts=frozenset(texts), contents=contents), tokens)
