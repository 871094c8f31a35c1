"""Checks one shard against the index, the rules of the format and, if asked, its sources."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from beam_jobs.corpus.data_folder import data_files
from beam_jobs.maintain.findings import CodeNotNamed, Shards
from beam_jobs.output.shard_files import as_read_back, rows_in
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.access import changing
from beam_jobs.snapshots.commit import is_in_data_folder
from shard_format import TokenmillError
from shard_format.errors import StorageError
from shard_format.images.families.table import family_of
from shard_format.images.files import images_in, images_path, read_in_order
from shard_format.io import storage
from shard_format.manifest import Operation, load_manifest
from shard_format.rows.codec import decode_rows
from shard_format.rows.layout import Layout
from shard_format.rows.payloads.images import IMAGES, Images, digest_of
from shard_format.rows.payloads.table import as_columns, decoded_payloads
from shard_format.rows.places import pieces_of_records
from shard_format.rows.segments import NO_TOKEN, TOKENS, TRAINED, Rows
from shard_format.snapshot import Snapshot
from shard_format.tally import Count, Tally

if TYPE_CHECKING:
    from beam_jobs.maintain.rebuild import Rebuilder

_TOKENS_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class ShardChecker:
    snapshot: Snapshot
    deep: range  # the shards that are also made again with the reference tokenizer
    repair: bool
    trusted: Collection[str]

    def check(self, shard: int, counts: Tally) -> str | None:
        """Adds the shard's counts to these, and returns its first problem if it has one."""
        try:
            content, problem = self._read(shard)
            if problem:
                counts[Shards.DAMAGED] += 1
            if problem and self.repair:
                self._rebuilder.repair(shard)
                counts[Shards.REPAIRED] += 1
                self._show(shard)
                content, problem = self._read(shard)
            problem = problem or self._copy_problem(shard, content, counts)
            problem = problem or self._content_problem(shard, content, counts)
        except (StorageError, CodeNotNamed):  # these say nothing about the shard
            raise
        except (TokenmillError, RuntimeError, ValueError) as error:
            problem = f"cannot be checked or rebuilt: {str(error).rstrip('.')}"
        counts[Shards.CHECKED] += 1
        if not problem:
            return None
        counts[Shards.BAD] += 1
        return f"{self.snapshot.shard_path(shard)} {problem}."

    @cached_property
    def _rebuilder(self) -> "Rebuilder":
        from beam_jobs.maintain.rebuild import Rebuilder  # the tokenizers, which a plain check does without

        return Rebuilder(self.snapshot, Engine.REFERENCE if self.deep else Engine.AUTO, self.trusted)

    def _read(self, shard: int) -> tuple[bytes, str | None]:
        """Reads the file, once. Returns it, and how its size or checksum differs from the index, if one does."""
        expected = self.snapshot.shard(shard)
        try:
            content = storage.read(self.snapshot.shard_path(shard))
        except FileNotFoundError:
            return b"", "is missing"
        if len(content) != expected.bytes:
            return content, f"has a size of {len(content):,} bytes, not {expected.bytes:,}"
        if hashlib.sha256(content).hexdigest() != expected.sha256:
            return content, "has the wrong checksum"
        return content, self._images_problem(shard, content) if self.snapshot.manifest.layout.images else None

    def _images_problem(self, shard: int, content: bytes) -> str | None:
        layout, path = self.snapshot.manifest.layout, images_path(self.snapshot.shard_path(shard))
        images, name = images_in(layout, rows_in(content, layout)), path.rpartition("/")[2]
        if not storage.exists(path):
            return f"lacks its images, in {name}"
        if storage.info(path)["size"] != sum(image.bytes for image in images):
            return f"has images, in {name}, of the wrong size"
        if not all(digest_of(own) == image.digest for image, own in read_in_order(path, images)):
            return f"has an image, in {name}, with the wrong checksum"
        return None

    def _copy_problem(self, shard: int, content: bytes, counts: Tally) -> str | None:
        """Compares a corpus's shard with its file in `data/`."""
        path = self._data_files[shard] if self._data_files else None
        if path is None or (storage.exists(path) and storage.read(path) == content):
            return None
        counts[Shards.DAMAGED] += 1
        if not self.repair:
            return f"should also be at {path}, which is missing or differs"
        self._show(shard)
        counts[Shards.REPAIRED] += 1
        return None

    def _show(self, shard: int) -> None:
        if self._data_files:
            with changing(self.snapshot.root, Operation.REPAIR):
                if load_manifest(self.snapshot.root) == self.snapshot.manifest:
                    storage.copy(self.snapshot.shard_path(shard), self._data_files[shard])

    @cached_property
    def _data_files(self) -> list[str]:
        return list(data_files(self.snapshot)) if is_in_data_folder(self.snapshot) else []

    def _content_problem(self, shard: int, content: bytes, counts: Tally) -> str | None:
        expected_rows = self.snapshot.shard(shard).rows
        records = rows_in(content, self.snapshot.manifest.layout)
        if len(records) != expected_rows:
            return f"has {len(records):,} rows, not {expected_rows:,}"
        problem = self._row_problem(records, counts)
        if problem is None and shard in self.deep:
            return self._difference_from_sources(shard, records, counts)
        return problem

    def _row_problem(self, records: list[bytes], counts: Tally) -> str | None:
        """Decodes and counts the rows, a few at a time, and names the first that breaks a rule."""
        manifest = self.snapshot.manifest
        rows_at_once = max(1, _TOKENS_AT_ONCE // (manifest.layout.capacity or max(map(len, records))))
        segments = []
        for start in range(0, len(records), rows_at_once):
            try:
                rows = decode_rows(manifest.layout, records[start : start + rows_at_once])
                payloads = decoded_payloads(manifest.layout, rows.payloads)
                as_columns(manifest.layout, payloads, len(rows.segments))
            except ValueError as error:
                return f"has a row, from {start} on, that cannot be decoded: {error}"
            is_excused = (rows.segment_counts == 0) & (manifest.counts[Count.RECORDS_REMOVED] > 0)
            for rule, is_broken in _broken_rules(rows, manifest.layout, manifest.row_setting("max_segments_per_seq")):
                is_broken = is_broken & ~is_excused  # a removal may have left nothing in a row
                if is_broken.any():
                    return f"row {start + int(is_broken.argmax())}: {rule}"
            counts[Count.IMAGES] += sum(map(len, payloads.get(IMAGES, ())))
            counts[Count.ROWS] += len(rows.lengths)
            counts[Count.SEGMENTS] += len(rows.segments)
            counts[Count.TOKENS] += int(rows.lengths.sum())
            segments.append(rows.segments)
        counts[Count.RECORDS_KEPT] += len(pieces_of_records(np.concatenate(segments)))
        return None

    def _difference_from_sources(self, shard: int, records: list[bytes], counts: Tally) -> str | None:
        manifest = self.snapshot.manifest
        rebuilt = as_read_back(self._rebuilder.records(shard), manifest.layout, manifest.rules)
        if rebuilt != records and self._rebuilder.other_version(shard):
            counts[Shards.OF_ANOTHER_VERSION] += 1
            return None
        counts[Shards.COMPARED] += 1
        if rebuilt == records:
            return None
        differing = (row for row, (new, old) in enumerate(zip(rebuilt, records, strict=False)) if new != old)
        if manifest.layout.images:
            return f"differs at row {next(differing, len(rebuilt))} from its sources, where an image may have changed"
        return (
            f"differs at row {next(differing, len(rebuilt))} from what the reference tokenizer makes of its sources. "
            "Prepare the dataset anew, with --engine reference"
        )


def _broken_rules(rows: Rows, layout: Layout, max_segments: int | None) -> Iterator[tuple[str, Any]]:
    """Yields each way in which a row can be wrong, with a flag for each row that is."""
    segments = rows.segments
    yield "it is empty", rows.segment_counts == 0
    yield "a segment is empty", rows.by_row(segments["length"] == 0) > 0
    yield "its segments do not add up to its length", rows.by_row(segments["length"]) != rows.lengths
    is_outside = rows.values[TOKENS] >= layout.vocab_size
    if policy := layout.images:
        is_feature, family = rows.values[TOKENS] == policy.token_id, family_of(policy)
        is_outside &= ~is_feature
        images = Images(layout).values_of(rows.payloads[IMAGES])
        features = [sum(sum(family.runs(image.size)) for image in own) for own in images]
        yield "its images do not fit its tokens", rows.by_row(np.array(features)) != is_feature.sum(axis=1)
        yield "it has too many images", rows.by_row(np.array(list(map(len, images)))) > policy.most_in_a_row
    yield "a token is outside the vocabulary", is_outside.any(axis=1)
    is_bad_next = (segments["next"] >= layout.vocab_size) & (segments["next"] != NO_TOKEN)
    yield "a next token is outside the vocabulary", rows.by_row(is_bad_next) > 0
    if max_segments and not layout.row_kind.roles:
        yield f"it has more than {max_segments} segments", rows.segment_counts > max_segments
    if layout.has_loss_mask:
        yield "a mask is neither 0 nor 1", (rows.values[TRAINED] > 1).any(axis=1)
    yield from layout.row_kind.broken_rules(rows)
