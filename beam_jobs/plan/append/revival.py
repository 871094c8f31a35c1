"""Plans the second reading of the duplicates whose kept record has gone with a replaced file."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from beam_jobs.block import Revival, Unit
from beam_jobs.job import Job
from beam_jobs.plan.append.stored_sources import StoredSources
from beam_jobs.snapshots.corrections.orphans import Orphans
from beam_jobs.snapshots.search.lookup import Located
from shard_format import DataError
from shard_format.errors import StorageError
from shard_format.io.stored_json import digest
from shard_format.tables import attachments
from shard_format.tables.attachments import Kind
from shard_format.tables.inputs import Piece


@dataclass(frozen=True)
class Revivals:
    by_unit: dict[int, list[Located]]  # by the first line of their earlier unit
    pieces: dict[tuple[int, int], Piece]  # where each of those units' pieces is now
    stranded: Counter[str]  # the orphans of files that are gone. They wait for a run that is given those files.

    @classmethod
    def of(cls, orphans: Orphans, sources: StoredSources) -> "Revivals":
        found: dict[tuple[int, int], Piece | None] = {}
        by_unit, stranded = defaultdict(list), Counter[str]()
        for orphan in orphans.records:
            key = (orphan.block.first_line, orphan.place.piece)
            if key not in found:
                try:
                    found[key] = sources.located(orphan.record.line)
                except StorageError:
                    raise
                except DataError:
                    found[key] = None
            if found[key]:
                by_unit[orphan.block.first_line].append(orphan)
            else:
                stranded[orphan.path] += 1
        return cls(dict(by_unit), {key: piece for key, piece in found.items() if piece}, stranded)

    def units(self, job: Job) -> Iterator[Unit]:
        """Saves the list of each unit's records."""
        for first, orphans in self.by_unit.items():
            numbers = {old: new for new, old in enumerate(sorted({each.place.piece for each in orphans}))}
            renumbered = (msgspec.structs.replace(each.place, piece=numbers[each.place.piece]) for each in orphans)
            places = sorted(place.packed for place in renumbered)
            key = digest([job.fingerprint, job.unit_salt, orphans[0].block.unit, list(numbers), places])
            revival = Revival(first, tuple(numbers), attachments.save(job.root, key, 0, Kind.REVIVED, places))
            pieces = tuple(self.pieces[first, old] for old in numbers)
            yield Unit(key, pieces, orphans[0].record.line.limits, revival=revival)
