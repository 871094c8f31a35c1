"""Decides which lots of the holdout a correction moves, so that its records keep their sides.

Equal texts count for more than ids: a lot stays if any record needs it where it is. As no worker sees all the records,
the plan reads the corrected files once itself. With removals, or with a holdout from 0.2, it also decodes the old
versions, and a correction then takes several times as long as an append.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from beam_jobs.block import Unit
from beam_jobs.job import Job
from beam_jobs.snapshots.corrections.old_versions import OldVersions, moved_lots
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.lookup import Lookup
from beam_jobs.snapshots.search.record_tokens import Content, content_of, text_key_in, tokens_by_record
from beam_jobs.steps import Steps
from shard_format.snapshot import Snapshot


class _Move(NamedTuple):
    """A record whose old version was on the other side."""

    lot: int
    text: int
    content: Content


def lots_to_move(job: Job, base: Snapshot, corrected: Iterable[Unit]) -> set[int]:
    """Returns those that have moved before too."""
    is_lot_of_text = job.rules.holds_out_by_essence
    old = OldVersions.of(base, job.replaced, Removals(), by_hashes=is_lot_of_text)
    moves, staying = list[_Move](), set[int]()
    steps = Steps.for_looking(replace(job, has_removals=False), job.recipe.engine)
    for read in (block for unit in corrected for block in steps.read(unit)):
        block = steps.curate(read) if job.has_editing_stages else read
        documents = {each.place: each for each in block.documents}
        lots = {each.place: each.lot for each in block.documents if each.lot is not None}
        keys, moving = lots, set()
        if not is_lot_of_text:
            records = tokens_by_record(steps.tokenize(block).chunks, lots)
            keys = {place: text_key_in(base, parts) for place, parts in records}
        for place, key in keys.items():
            scope = block.pieces[place.piece].id_scope(place.record)
            was_held_out = old.was_held_out(key, scope, documents[place].id)
            if was_held_out == documents[place].is_held_out:
                staying.add(lots[place])
            elif was_held_out is not None:
                moving.add(place)
        tokenized = steps.tokenize(block.copy(documents=[documents[place] for place in sorted(moving)]))
        texts = tokenized.hashes.at(moving) if tokenized.hashes else {}
        for place, parts in tokens_by_record(tokenized.chunks):
            moves.append(_Move(lots[place], texts[place], content_of(parts, job.layout)))
    return moved_lots(base) | ({move.lot for move in moves} - staying - set(_lots_in_other_files(moves, job, base)))


def _lots_in_other_files(moves: list[_Move], job: Job, base: Snapshot) -> Iterator[int]:
    """Yields the lots of the records that the dataset has elsewhere. Before format 3, only equal texts can tell."""
    if not moves:
        return
    by_hash, by_content = defaultdict[int, set[int]](set), defaultdict[Content, set[int]](set)
    for move in moves:
        for lots in (by_hash[move.lot], by_hash[move.text], by_content[move.content]):
            lots.add(move.lot)
    for block in Lookup(base).blocks():
        if block.hashes:
            found = [(place, by_hash[value]) for place, value in block.load_hashes(block.hashes).among(by_hash)]
        else:
            contents = ((place, content_of(parts, job.layout)) for place, parts in block.records())
            found = [(place, by_content[content]) for place, content in contents if content in by_content]
        kept = block.kept([place for place, _ in found])
        staying = {each.place for each in kept if each.record.line.piece.key not in job.replaced}
        yield from (lot for place, lots in found if place in staying for lot in lots)
