"""--exclude-removed: what was removed from another dataset, in the terms of this job's recipe.

Ids and hashes carry over as they are only between recipes that take the same examples from a record. For any other, the
removed records are read again from their files, and hashed as this job would. If a file is gone or has changed, and no
id or hash can tell, the job stops, unless the other dataset has already searched every file of the job for copies. The
removals then serve only for these files.

A dataset remembers those that the flag has named, and every later run consults them again. One that is gone is needed
only if its removals served only for some files.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec

from beam_jobs.curation.stages import stages_of
from beam_jobs.hashes import as_raw
from beam_jobs.job import Job
from beam_jobs.plan.append import through_corpora
from beam_jobs.plan.append.carried_ids import OurFiles
from beam_jobs.plan.append.stored_sources import StoredSources, job_of, keys_under
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.corrections.old_versions import keys_of_removed
from beam_jobs.snapshots.removal.removals import Removals, places_by_unit
from beam_jobs.snapshots.removal.takedown import distinct, dropped_for, unused_ids
from beam_jobs.snapshots.search.history import undone_snapshots
from beam_jobs.snapshots.search.lookup import Located, Lookup, StoredBlock, by_block, texts_of
from beam_jobs.sources.formats import prepared
from beam_jobs.sources.formats.prepared import StoredDocument
from beam_jobs.stage import Stage
from beam_jobs.steps import Steps
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format import DataError, DatasetError, UsageError
from shard_format.io import stored_json
from shard_format.io.stored_json import digest
from shard_format.rows.kinds import Task
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, RecordId
from shard_format.tables.drop_lists import InputRecord
from shard_format.tables.inputs import ORIGIN_BITS, InputEntry, Piece

_DECIDE_AN_EXAMPLE = (
    *("columns", "token_columns", "system", "prompt_template", "completion_template"),
    *("reasoning_separator", "template_strings", "extractor"),
)


def _removed_records(dataset: Snapshot, removals: Removals) -> list[Located]:
    """Returns those that went on request, those that came again, and the duplicates that were dropped for them."""
    found = list(Lookup(dataset).removed())  # format 2 has no other trace of their places
    found += list(dropped_for(found, [dataset]))
    places = places_by_unit(removals.records)
    for snapshot in (dataset, *undone_snapshots(dataset.root)):
        listed = (each for block in Lookup(snapshot, places).blocks() for each in block.listed())
        found += (each for each in listed if each.place in places[each.block.unit])
        for first, lines in snapshot.units():  # a rejected one is in no list
            block = StoredBlock(snapshot, snapshot, first, 0)
            found += (Located(block, place, None) for place in sorted(places.get(lines[0].unit, ())))
    return distinct(found)


def _encoded(records: Iterable[InputRecord]) -> frozenset[str]:
    """Returns them as `Removals.excluded_records` has them: each line with the rest of its `InputRecord`s."""
    by_line = defaultdict(list)
    for line, *place in records:
        by_line[line].append(place)
    pieces = ((msgspec.structs.replace(line, attachments=()), places) for line, places in by_line.items())
    return frozenset(stored_json.encode(each).decode() for each in pieces)


def _decoded(pieces: Iterable[str]) -> Iterator[InputRecord]:
    for each in sorted(pieces):
        line, places = stored_json.decode(each.encode(), tuple[InputEntry, list[tuple[int, int, RecordId | None]]])
        yield from (InputRecord(line, *place) for place in places)


def _read_again(
    dataset: Snapshot, records: Iterable[InputRecord], job: Job, files: Sequence[Piece]
) -> Iterator[tuple[InputRecord, Any]]:
    """Like `StoredSources.read`. For a job of text, it follows a re-chunked record back through its source dataset."""
    by_source = defaultdict(list)
    for record in records:
        is_followed = not job.rules.reads_ids and record.line.piece.format == prepared.FORMAT
        by_source[prepared.root_of(record.line.piece) if is_followed else None].append(record)
    yield from StoredSources(dataset, others=files, extractor=job.recipe.extractor).read(by_source.pop(None, []))
    for root, own in by_source.items():
        try:
            source = Snapshot.open(str(root)).main()
            found = {record: _in_source(source, record) for record in own}
        except DatasetError:
            yield from ((record, DataError(f"its source dataset {root} is gone or damaged")) for record in own)
            continue
        yield from ((record, DataError(f"{root} no longer has it")) for record in own if not found[record])
        earlier = (each.record for located in found.values() for each in located)
        yield from _read_again(source, earlier, job, files)


def _in_source(source: Snapshot, record: InputRecord) -> list[Located]:
    """Finds a re-chunked record by its unit and its position, as another file may have had the same path."""

    def position(each: Located) -> int:  # as `prepared.read` gives it
        earlier = source.inputs[each.block.first_line : each.block.first_line + each.place.piece]
        return (sum(len(line.first_sources) for line in earlier) << ORIGIN_BITS) + each.place.record

    named = Lookup(source, {record.line.piece.made_by}).by_record(*record.source[:2])
    return [each for each in named if position(each) == record.position]


class Followed(NamedTuple):
    """A dataset that the flag has named, as a run found it."""

    id: str
    root: str
    snapshot: int
    table: str  # the name of its removals, if it had any. `Removals.excluded` has it if they serve for any file.


def _followed(removals: Removals) -> dict[tuple[str, str], Followed]:
    """Returns the latest of each, by its id and its folder."""
    return {each[:2]: Followed(*each) for each in sorted(removals.followed)}


def _still_needed(removals: Removals) -> list[Followed]:
    return [each for each in _followed(removals).values() if each.table and each.table not in removals.excluded]


def _datasets_to_follow(job: Job, known: Removals) -> list[Snapshot]:
    """Opens those that the recipe names, those that earlier runs named, and those that any of them still needs."""
    try:
        named = [(Snapshot.newest(root) or Snapshot.open(root)).main() for root in job.recipe.exclude_removed]
        found = {each.root: each for each in named}
        needed = [each for removals in (known, *map(Removals.of, named)) for each in _still_needed(removals)]
        for each in (*_followed(known).values(), *needed):
            theirs = None if each.root in (job.root, *found) else Snapshot.newest(each.root)
            if theirs and theirs.manifest.id == each.id:
                found[each.root] = theirs
    except DatasetError as error:
        raise UsageError(f"--exclude-removed: {error}") from None
    ids = {theirs.manifest.id for theirs in found.values()}
    if lost := next((each for each in needed if each.id not in ids), None):
        raise UsageError(
            f"Only the dataset that was in {lost.root} can tell whether these files hold a record that was removed "
            "from it, and it is no longer there. Give its present place to --exclude-removed."
        )
    for gone in {each.root for each in _followed(known).values() if each.id not in ids}:
        remedy = "If it has moved, give its place to --exclude-removed."
        logging.getLogger("tokenmill").warning("%s is gone, so its later removals are not followed. %s", gone, remedy)
    return list(found.values())


def excluded_removals(
    job: Job,
    tokenizer: SavedTokenizer,
    assets: dict[str, bytes],
    files: Sequence[Piece],
    ours: OurFiles,
    known: Removals,
) -> Removals:
    """Returns the removals of each dataset that the job follows, unless `known` has brought them in already."""
    found, before = Removals(), _followed(known)
    for theirs in _datasets_to_follow(job, known):
        its_id, table = theirs.manifest.id, theirs.manifest.removals
        has_any = replace(Removals.of(theirs), followed=frozenset())
        name = digest([its_id, table.path]) if table and has_any else ""
        if (seen := before.get((its_id, theirs.root))) is None or seen.table != name:
            found |= Removals(followed=frozenset([(its_id, theirs.root, theirs.manifest.snapshot, name)]))
        if name and name not in known.excluded:
            through_corpora.refuse_other_corpora(theirs, name, files)
            editing = replace(job, stages=tuple(_editors_of(job)))
            steps = Steps.for_looking(editing, Engine.REFERENCE, tokenizer, assets, where=None)
            removals, is_for_good = _translated(theirs, job, steps, files, ours)
            found |= replace(removals, excluded=frozenset([name] if is_for_good else []))
    return found


def _translated(
    theirs: Snapshot, job: Job, steps: Steps, files: Sequence[Piece], ours: OurFiles
) -> tuple[Removals, bool]:
    """Also returns whether they serve for any later file, and not only for these."""
    old, stored = job_of(theirs), Removals.of(theirs)
    if old.recipe.text_unit != job.recipe.text_unit:
        raise UsageError(
            f"--exclude-removed: {theirs.root} was made with --text-unit {old.recipe.text_unit}, so its removed "
            "records are not records of this job. Give the same, or take their text out of the files."
        )
    located = _removed_records(theirs, stored)
    hashed = texts_of(located)
    hashes = {each.record: hashed.get(each.key) for each in located}
    has_same_ids = job.recipe.id_column in (old.recipe.id_column, None)  # a dataset that is read again brings its own
    removals = Removals(  # what carries over with no file being read
        ids=stored.ids if has_same_ids else frozenset(),
        ids_in_files=ours.carried(unused_ids(stored.ids_in_files, theirs), theirs) if has_same_ids else frozenset(),
        contents=stored.contents,
        images=stored.images,
        texts=stored.texts | set(filter(None, hashes.values())),
        text_keys=stored.text_keys | keys_of_removed(theirs),
        excluded_records=stored.excluded_records | _encoded(hashes),
    )
    are_all_hashed = all(block.hashes for block in Lookup(theirs).blocks())
    own, inherited = list(hashes), list(_decoded(stored.excluded_records))
    if _has_same_examples(old, job) and are_all_hashed:
        own, inherited = [record for record in own if hashes[record] is None], []

    unread: dict[InputRecord, str] = {}
    paths = {record.line.piece.path for record in _decoded(removals.excluded_records)}
    for records, by_parts in ((own, _edits_of(old) == _edits_of(job)), (inherited, False)):
        readable, failed = _read(theirs, records, job, files)
        removals |= keys_under(steps, readable, by_parts=by_parts).keys
        unread |= failed
        paths.update(record.line.piece.path for record, _ in readable)  # a re-chunked one's is further back
    removals |= _through_their_corpora(theirs, located, paths, removals, job, steps, files, ours)
    read = {hashes[record] for record in hashes.keys() - unread.keys()} - {None}
    unread = {record: cause for record, cause in unread.items() if hashes.get(record) not in read}
    if _reading_of(old) == _reading_of(job) and are_all_hashed:
        raw_hashes, known = _across_formatters(old, job, removals, [each for each in located if each.record in unread])
        removals |= Removals(texts=raw_hashes)
        unread = {record: cause for record, cause in unread.items() if not known(record)}
    if not unread or _tokens_can_tell(old, job):
        return removals, True
    sees_as_much = old.recipe.where in (None, job.recipe.where)
    if files and sees_as_much and {file.key for file in files} <= StoredSources(theirs).versions:
        return removals, False  # the other dataset has met every copy in these files
    _refuse_unless_known_by_ids(theirs, unread, has_ids=has_same_ids and bool(job.recipe.id_column))
    ids = unused_ids({record.id_in_file for record in unread}, theirs)
    return removals | Removals(ids_in_files=ours.carried(ids, theirs)), True


def _through_their_corpora(
    theirs: Snapshot,
    located: list[Located],
    paths: set[str],
    known: Removals,
    job: Job,
    steps: Steps,
    files: Sequence[Piece],
    ours: OurFiles,
) -> Removals:
    """Hashes the raw records behind those that came from a corpus, which may have edited them."""
    own, found, inputs = through_corpora.hashes_of(located), Removals(), {file.path for file in files}
    for corpus, raw in through_corpora.in_corpora(paths, known.texts.union(*own.values())):
        readable, unread = _read(corpus, [each.record for each in raw], job, files)
        found |= Removals(texts=frozenset().union(*through_corpora.hashes_of(raw).values()))
        found |= keys_under(steps, readable, by_parts=False).keys
        earlier = through_corpora.ids_before(corpus, known)
        found |= replace(earlier, ids_in_files=ours.carried(earlier.ids_in_files, corpus))
        found |= _through_their_corpora(corpus, raw, {each.path for each in raw}, earlier, job, steps, files, ours)
        to_be_read = {record: cause for record, cause in unread.items() if record.line.piece.path in inputs}
        _refuse_unless_known_by_ids(corpus, to_be_read, has_ids=False)
    if through_corpora.unknown_to(theirs, files):
        ids = known.ids if job.recipe.id_column else ()
        for each in located:
            if str(each.id) not in ids and found.texts.isdisjoint(own.get(each.key, known.texts)):
                through_corpora.refuse_if_from_a_corpus(theirs, each)
    return found


def _across_formatters(
    old: Job, job: Job, removals: Removals, unread: list[Located]
) -> tuple[frozenset[int], Callable[[InputRecord], bool]]:
    """Returns the hashes that need no file, and a test of which records they serve for.

    A job with a formatter or an editing stage also hashes each record as one without would.
    """
    if not old.edits_records:
        return frozenset(map(as_raw, removals.texts if job.edits_records else ())), lambda _: True
    found, hashed = set[int](), set[InputRecord]()
    for block, records in by_block(unread).items():
        by_place = {each.place: each.record for each in records}
        for attachment in block.attached(Kind.HASHES):
            for place, value in block.load_hashes(attachment).all_at(by_place):
                found.add(value if job.edits_records else as_raw(value))
                hashed.add(by_place[place])
    return frozenset(found), lambda record: record in hashed and not job.edits_records


def _read(
    theirs: Snapshot, records: list[InputRecord], job: Job, files: Sequence[Piece]
) -> tuple[list[tuple[InputRecord, Any]], dict[InputRecord, str]]:
    """Returns the records that this job can use with what their files hold, and the others with why it cannot."""
    readable, unread, own_settings = [], {}, {file.path: file.settings for file in files}
    of_token_ids = {line.unit for line in theirs.inputs} if job_of(theirs).rules.reads_ids else set()
    for record, raw in _read_again(theirs, records, job, files):
        if isinstance(raw, DatasetError | DataError):
            unread[record] = str(raw)
        elif job.rules.reads_ids != (type(raw) is StoredDocument or record.line.unit in of_token_ids):
            unread[record] = "only one of the two jobs reads token ids"
        else:
            piece = replace(record.line.piece, settings=own_settings.get(record.line.piece.path, ""))
            readable.append((record._replace(line=msgspec.structs.replace(record.line, piece=piece)), raw))
    return readable, unread


def _tokens_can_tell(old: Job, job: Job) -> bool:
    has_same_edges = (old.bos_id, old.eos_id) == (job.bos_id, job.eos_id)
    return old.tokenizer == job.tokenizer and (job.rules.reads_ids or (has_same_edges and _has_same_examples(old, job)))


def _refuse_unless_known_by_ids(theirs: Snapshot, unread: dict[InputRecord, str], *, has_ids: bool) -> None:
    """The id of a replaced version says nothing of where its text is now."""
    for record, cause in unread.items():
        if not has_ids or record.id is None or record.line.is_replaced:
            file, number, *_ = record.source
            remedy = "Put the file back, or give that dataset's --id-column"
            if record.line.is_replaced:
                remedy = "First --append these files to that dataset, and give its --where"
            raise UsageError(
                f"--exclude-removed: record {number} of {file} went into {theirs.root} and was later removed, "
                f"but with other settings it can be recognised only from its file: {cause.rstrip('.')}. {remedy}, or "
                "else give its tokenizer, columns and formatter."
            )


def _has_same_examples(old: Job, job: Job) -> bool:
    return _reading_of(old) == _reading_of(job) and _edits_of(old) == _edits_of(job)


def _reading_of(job: Job) -> list[object]:
    """Returns all that decides which example a record gives, but for the formatter and the stages."""
    settings = [job.identity["settings"].get(name) for name in _DECIDE_AN_EXAMPLE]
    task = Task.PRETRAIN if job.layout.is_a_corpus else job.recipe.task
    return [task, *settings, job.rules.reads_ids, {own for _, own in job.recipe.inputs()} - {""}]


def _editors_of(job: Job) -> list[Stage]:
    return [stage for stage in stages_of(job.recipe, job.rules.measured) if stage.edits]


def _edits_of(job: Job) -> list[object]:
    stages = _editors_of(job)
    stages_code = job.formatter_dependencies if stages else None
    return [job.recipe.formatter, job.recipe.formatter_args, job.identity["formatter_code"], stages, stages_code]
