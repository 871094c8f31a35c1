"""What has been removed from a dataset on request, so that no append brings it back. It holds no text."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

from beam_jobs.snapshots.search.record_tokens import Content, content_of, tokens_by_record
from beam_jobs.snapshots.tables import save_table
from shard_format.io import storage, stored_json
from shard_format.manifest import Manifest
from shard_format.rows.layout import Layout
from shard_format.rows.places import Place
from shard_format.rows.segments import Chunks
from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import RecordId
from shard_format.tables.inputs import Piece

if TYPE_CHECKING:
    from beam_jobs.job import Job


@dataclass(frozen=True)
class Removals:
    ids: frozenset[str] = frozenset()  # those that the user named, which stay out of every file
    contents: frozenset[Content] = frozenset()
    texts: frozenset[int] = frozenset()  # as `Hashes` has them. They do not depend on the tokenizer.
    ids_in_files: frozenset[tuple[str, str]] = frozenset()  # a `Piece.id_scope` and an id, which other files may use
    records: frozenset[tuple[str, int, int]] = frozenset()  # a unit and a place, to read them again for another recipe
    text_keys: frozenset[int] = frozenset()  # of records that no snapshot has, to know them in a corrected file
    lost_shards: frozenset[str] = frozenset()  # gone when a purge came for them. A repair must not bring them back.
    excluded: frozenset[str] = frozenset()  # the tables of other datasets that --exclude-removed has brought in
    excluded_records: frozenset[str] = frozenset()  # where those datasets read theirs, as JSON for each piece
    images: frozenset[str] = frozenset()  # the hashes of those that the user named, which no record may have
    followed: frozenset[tuple[str, str, int, str]] = frozenset()  # what --exclude-removed has named: see `Followed`

    @classmethod
    def of(cls, snapshot: Snapshot | None) -> "Removals":
        if snapshot is None or snapshot.manifest.removals is None:
            return cls()
        return stored_json.decode(snapshot.read_table(snapshot.manifest.removals), cls)

    @property
    def _sets(self) -> dict[str, frozenset[Any]]:
        """Unlike `vars`, it has those that a stored table has left out."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    def __bool__(self) -> bool:
        return any(self._sets.values())

    def __or__(self, other: "Removals") -> "Removals":
        return Removals(**{name: own | getattr(other, name) for name, own in self._sets.items()})

    def __sub__(self, other: "Removals") -> "Removals":
        return Removals(**{name: own - getattr(other, name) for name, own in self._sets.items()})

    def encode(self) -> bytes:
        if_any = ("images", "followed")
        return stored_json.encode({name: sorted(own) for name, own in self._sets.items() if own or name not in if_any})

    def with_ids(self, ids: Mapping[Place, RecordId]) -> set[Place]:
        return {place for place, its_id in ids.items() if str(its_id) in self.ids} if self.ids else set()

    def with_ids_in(self, pieces: Sequence[Piece], ids: Mapping[Place, RecordId]) -> set[Place]:
        """Returns the records that have the id of one that was removed from their own file."""
        if not self.ids_in_files:
            return set()
        removed = self.ids_in_files
        return {at for at, its_id in ids.items() if (pieces[at.piece].id_scope(at.record), str(its_id)) in removed}

    def with_tokens(self, chunks: Chunks, layout: Layout) -> set[Place]:
        """Returns the records that have a removed one's tokens, or a removed image. Only likely ones are hashed."""
        lengths = {length for length, _ in self.contents}
        if not lengths and not self.images:
            return set()
        return {
            place
            for place, parts in tokens_by_record(chunks)
            if not self.images.isdisjoint(parts.images)
            or (sum(map(len, parts)) in lengths and content_of(parts, layout) in self.contents)
        }


@dataclass(frozen=True)
class JobRemovals:
    """What a job leaves out. The launch saves it for the workers."""

    known: Removals = Removals()
    added: Removals = Removals()  # the part of those that its commit adds to the dataset's own

    @classmethod
    def load(cls, job: "Job") -> Self:
        if not job.has_removals:
            return cls()
        return stored_json.decode(storage.read_dataset_file(job.run_file("removals")), cls)

    def save(self, job: "Job") -> None:
        if job.has_removals:
            storage.write(job.run_file("removals"), stored_json.encode(self))


def with_removals(manifest: Manifest, root: str, removals: Removals) -> Manifest:
    """Saves the table, and returns the manifest with it."""
    if not removals:
        return manifest
    return replace(manifest, removals=save_table(root, "tables/removals-{}.json", removals.encode()))


def places_by_unit(records: Iterable[tuple[str, int, int]]) -> dict[str, set[Place]]:
    places = defaultdict(set)
    for unit, piece, record in records:
        places[unit].add(Place.unpacked(piece, record))
    return places
