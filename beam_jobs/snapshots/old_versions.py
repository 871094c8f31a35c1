"""What a corrected file's records were before, so that each keeps its side of the holdout.

A record is known by its text, whatever its case and spacing, or else by its id. The text comes first, as ids may only
be line numbers, which shift when a line is deleted.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from beam_jobs.job import Job
from beam_jobs.snapshots.editing import replaced_pieces
from beam_jobs.snapshots.lookup import Lookup
from beam_jobs.snapshots.record_tokens import decoded, tokens_by_record
from shard_format import storage
from shard_format.arithmetic import Array, as_npy, from_npy
from shard_format.attachments import Place, RecordId
from shard_format.rows import PARTS, Chunks
from shard_format.snapshot import Snapshot
from shard_format.tokenizer_models import TokenizerModel

_TRAINED, _HELD_OUT = 1, 2
_ENTRY = np.dtype([("key", "<u8"), ("sides", "u1")])


@dataclass(frozen=True)
class OldVersions:
    keys: Array  # sorted
    sides: Array  # those that each key was on, as bits

    @classmethod
    def of(cls, job: Job, base: Snapshot) -> Self:
        """Decodes the old versions' rows."""
        parts, choice = [np.empty(0, _ENTRY)], replaced_pieces(base, job.replaced)
        for block in Lookup(base, choice).blocks():
            if chunks := block.chunks():
                old = chunks.take(
                    np.flatnonzero(np.isin(chunks.segments["piece"] % PARTS, list(choice[block.unit].pieces)))
                )
                ids, keys = block.ids(), []
                for place, text_key in text_keys(old, base.model, job):
                    path = job.replaced[base.inputs[block.first_line + place[0] % PARTS].piece.key]
                    keys += [text_key, _id_key(path, ids[place])] if place in ids else [text_key]
                side = _HELD_OUT if block.split.manifest.split else _TRAINED
                parts.append(np.array([(key, side) for key in keys], _ENTRY))
        entries = np.concatenate(parts)
        distinct, numbers = np.unique(entries["key"], return_inverse=True)
        sides = np.zeros(len(distinct), np.uint8)
        np.bitwise_or.at(sides, numbers, entries["sides"])
        return cls(distinct, sides)

    @classmethod
    def load(cls, job: Job) -> Self:
        entries = from_npy(storage.read_dataset_file(job.run_file("versions")))
        return cls(np.ascontiguousarray(entries["key"]), entries["sides"])

    def save(self, job: Job) -> None:
        storage.write(job.run_file("versions"), as_npy(np.rec.fromarrays([self.keys, self.sides], dtype=_ENTRY)))

    def has_text(self, text_key: int) -> bool:
        return self._sides_of(text_key) != 0

    def was_held_out(self, text_key: int, path: str, its_id: RecordId | None) -> bool | None:
        """Returns None for a record that is new, or whose text or id was on both sides."""
        sides = self._sides_of(text_key) or (0 if its_id is None else self._sides_of(_id_key(path, its_id)))
        return {_TRAINED: False, _HELD_OUT: True}.get(sides)

    def _sides_of(self, key: int) -> int:
        place = int(self.keys.searchsorted(np.uint64(key)))
        return int(self.sides[place]) if place < len(self.keys) and self.keys[place] == key else 0


def text_keys(chunks: Chunks, model: TokenizerModel, job: Job) -> Iterator[tuple[Place, int]]:
    """It works from tokens, as they are all that a dataset has of an old version."""
    for place, parts in tokens_by_record(chunks):
        wholes = [parts] if job.layout.row_kind.holds_documents else [[part] for part in parts]
        texts = (decoded(each, model, bos_every_chunk=job.recipe.bos_every_chunk) for each in wholes)
        yield place, _hash("".join(sorted("".join(text.casefold().split()) for text in texts)))


def _id_key(path: str, its_id: RecordId) -> int:
    return _hash(f"{path} {its_id}")  # no text's key has a space


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass"))
