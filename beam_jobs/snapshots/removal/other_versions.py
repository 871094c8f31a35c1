"""Finds what a record was in the other versions of its file, which a correction has replaced or an undo taken back."""

from collections.abc import Iterator, Sequence

from beam_jobs.snapshots.removal.takedown import tokens_of
from beam_jobs.snapshots.search.lookup import Located, Lookup, StoredBlock, present_pieces
from beam_jobs.snapshots.search.record_tokens import text_key_in
from shard_format.snapshot import Snapshot


def other_versions(named: list[Located], base: Snapshot, searched: Sequence[Lookup]) -> Iterator[Located]:
    """They have its text, whatever the case and spacing, or else its id and a text that the file no longer has."""
    paths = {each.record.line.piece.path for each in named}
    lines = [line for lookup in searched for line in lookup.snapshot.inputs if line.piece.path in paths]
    if all((line.unit, line.piece.key) in present_pieces(base) for line in lines):
        return
    units = {line.unit for line in lines}
    blocks = [block for lookup in searched for block in lookup.blocks() if block.unit in units]
    texts = {text_key_in(base, parts) for _, parts in tokens_of(named, blocks)}
    ids = {(each.record.line.piece.path, each.id) for each in named if each.id is not None}
    going, staying, found = {each.key for each in named}, set(), []
    for record, text in (each for block in blocks for each in _with_text_keys(block, paths)):
        if record.key in going:
            continue
        if record.is_present_in(base):
            staying.add(text)
        elif text in texts or (record.record.line.piece.path, record.id) in ids:
            found.append((record, text))
    yield from (record for record, text in found if text not in staying)


def _with_text_keys(block: StoredBlock, paths: set[str]) -> Iterator[tuple[Located, int]]:
    ids = block.ids()
    for place, parts in block.records():
        if (record := Located(block, place, ids.get(place))).record.line.piece.path in paths:
            yield record, text_key_in(block.main, parts)
