"""--exclude-removed where a corpus stands between the raw files and a dataset. Its stages may have changed any text."""

from collections.abc import Iterable, Iterator, Sequence, Set
from os.path import basename

from beam_jobs.corpus.data_folder import corpora_of, is_a_corpus, root_by_name
from beam_jobs.hashes import as_raw
from beam_jobs.plan.append.raw_files import names_in
from beam_jobs.snapshots.removal.removals import Removals
from beam_jobs.snapshots.search.history import undone_snapshots
from beam_jobs.snapshots.search.lookup import Key, Located, Lookup, by_block
from shard_format import UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece


def refuse_other_corpora(theirs: Snapshot, name: str, files: Sequence[Piece]) -> None:
    """One may hold a removed record with other text, unless it has taken in the removals that have this name."""
    for root in corpora_of(file.path for file in unknown_to(theirs, files)):
        if name not in Removals.of(Snapshot.open(root)).excluded:
            raise UsageError(
                f"--exclude-removed: {theirs.root} was not made from the corpus {root}, which may hold its removed "
                "records with other text. Give the flag to that corpus's `tokenmill curate --append` instead."
            )


def unknown_to(theirs: Snapshot, files: Sequence[Piece]) -> list[Piece]:
    """Leaves out the files that it has read, and all those of a corpus that it has read from, even if that moved."""
    read = [line.piece for line in theirs.inputs]
    marks = {(basename(file.path), file.size) for file in read}
    known = [file for file in files if (basename(file.path), file.size) in marks]
    roots = {theirs.root, *(root_by_name(file.path) for file in (*read, *known))} - {None}
    paths = {file.path for file in known}
    return [file for file in files if file.path not in paths and root_by_name(file.path) not in roots]


def hashes_of(records: Iterable[Located]) -> dict[Key, set[int]]:
    """Returns each one's hashes from before and after any edits, in the forms of jobs with and without edits."""
    found: dict[Key, set[int]] = {}
    for block, own in by_block(records).items():
        for attachment in filter(None, dict.fromkeys([block.hashes, block.signatures])):
            for place, value in block.load_hashes(attachment).all_at({each.place for each in own}):
                found.setdefault((block.unit, place), set()).update((value, as_raw(value)))
    return found


def in_corpora(paths: Iterable[str], hashes: Set[int]) -> Iterator[tuple[Snapshot, list[Located]]]:
    """Yields the corpora of these files, each with its records that have one of the hashes. They outlast a purge."""
    for root in corpora_of(paths):
        for corpus in (Snapshot.open(root), *undone_snapshots(root)):
            hashed = ((block, block.load_hashes(block.hashes)) for block in Lookup(corpus).blocks() if block.hashes)
            yield corpus, [Located(block, place, None) for block, own in hashed for place in own.places_with(hashes)]


def ids_before(corpus: Snapshot, known: Removals) -> Removals:
    """Returns the removed ids as a job that reads the corpus's own inputs would know them."""
    pieces = (line.piece for line in corpus.inputs if known.ids_in_files and not line.is_replaced)
    scopes = {name: piece.id_scope(record) for piece in pieces for record, name in names_in(corpus, piece)}
    in_files = frozenset((scopes[name], its_id) for name, its_id in known.ids_in_files if name in scopes)
    return Removals(ids=known.ids, ids_in_files=in_files)


def refuse_if_from_a_corpus(theirs: Snapshot, record: Located) -> None:
    """It is one that no corpus was found to have."""
    if (root := root_by_name(record.path)) and (is_a_corpus(root) or not storage.exists(record.path)):
        raise UsageError(
            f"--exclude-removed: record {record.source[1]} of {record.path} was removed from {theirs.root}. Only "
            f"the corpus {root} can tell its raw text, and that is gone or no longer has it. Put the corpus back, "
            "or remove the record there and name the corpus instead."
        )
