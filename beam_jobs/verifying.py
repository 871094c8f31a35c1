"""Checks one shard against the index, the rules of the format and, if asked, its sources."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from beam_jobs.recipe import Engine
from shard_format import TokenmillError, storage
from shard_format.manifest import Manifest, committed_snapshots, load_manifest
from shard_format.rows import NO_TOKEN, TOKENS, TRAINED, Array, Rows, decode_rows, distinct_records
from shard_format.shards import indexed_shard, open_array_record
from shard_format.snapshot import Snapshot
from shard_format.tokenizer_files import read_tokenizer

_TOKENS_AT_ONCE = 1 << 23


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)


class ShardChecker:
    """`deep` holds the shards that are also made again with the reference tokenizer."""

    def __init__(self, snapshot: Snapshot, deep: range, *, repair: bool) -> None:
        self._snapshot, self._deep, self._repair = snapshot, deep, repair

    def check(self, shard: int, findings: Findings) -> None:
        try:
            problem = self._file_problem(shard)
            if problem and self._repair:
                self._rebuilder.repair(shard)
                findings.counts["repaired"] += 1
                problem = self._file_problem(shard)
            problem = problem or self._content_problem(shard, findings.counts)
        except (TokenmillError, RuntimeError) as error:
            problem = f"cannot be checked or rebuilt: {str(error).rstrip('.')}"
        if problem:
            findings.problems.append(f"{self._snapshot.shard_path(shard)} {problem}.")

    @cached_property
    def _rebuilder(self) -> Any:
        from beam_jobs.rebuilding import Rebuilder  # the tokenizers, which a plain check does without

        return Rebuilder(self._snapshot, Engine.REFERENCE if self._deep else Engine.AUTO)

    def _file_problem(self, shard: int) -> str | None:
        path, expected = self._snapshot.shard_path(shard), indexed_shard(self._snapshot.index[shard])
        try:
            content = storage.read(path)
        except FileNotFoundError:
            return "is missing"
        if len(content) != expected.bytes:
            return f"has a size of {len(content):,} bytes, not {expected.bytes:,}"
        return None if hashlib.sha256(content).hexdigest() == expected.sha256 else "has the wrong checksum"

    def _content_problem(self, shard: int, counts: Counter[str]) -> str | None:
        manifest, expected = self._snapshot.manifest, int(self._snapshot.index["rows"][shard])
        records = open_array_record(self._snapshot.shard_path(shard)).read_all()
        if len(records) != expected:
            return f"has {len(records):,} rows, not {expected:,}"
        step, sources = max(1, _TOKENS_AT_ONCE // manifest.layout.capacity), []
        for start in range(0, len(records), step):
            try:
                rows = decode_rows(manifest.layout, records[start : start + step])
            except ValueError as error:
                return f"has a row, from {start} on, that cannot be decoded: {error}"
            for rule, broken in _broken_rules(rows, manifest):
                if broken.any():
                    return f"row {start + int(broken.argmax())}: {rule}"
            counts.update(rows=len(rows.lengths), segments=len(rows.segments), tokens=int(rows.lengths.sum()))
            sources.append(rows.segments)
        counts["records_kept"] += len(distinct_records(np.concatenate(sources)))
        if shard in self._deep:
            again = self._rebuilder.records(shard)
            counts["compared"] += 1
            if again != records:
                row = next((n for n, (a, b) in enumerate(zip(again, records, strict=False)) if a != b), len(again))
                return f"differs at row {row} from what the reference tokenizer makes of its sources"
        return None


def _broken_rules(rows: Rows, manifest: Manifest) -> Iterator[tuple[str, Any]]:
    layout, segments, owners = manifest.layout, rows.segments, rows.segment_rows()

    def by_row(values: Array) -> Array:
        return np.bincount(owners, values, len(rows.lengths))

    yield "it is empty", rows.segment_counts == 0
    yield "a segment is empty", by_row(segments["length"] == 0) > 0
    yield "its segments do not add up to its length", by_row(segments["length"]) != rows.lengths
    tails = np.array([len(tail) for tail in rows.completions])
    yield "its size does not fit its header", by_row(segments["completion"]) * layout.columns[0].width != tails
    yield "a token is outside the vocabulary", (rows.values[TOKENS] >= layout.vocab_size).any(axis=1)
    wrong_next = (segments["next"] >= layout.vocab_size) & (segments["next"] != NO_TOKEN)
    yield "a next token is outside the vocabulary", by_row(wrong_next) > 0
    if layout.task == "dpo":
        yield "it is not a prompt and two answers", rows.segment_counts != 3
    elif most := manifest.identity["settings"].get("max_segments_per_seq"):
        yield f"it has more than {most} segments", rows.segment_counts > most
    if TRAINED in rows.values:
        yield "a mask is neither 0 nor 1", (rows.values[TRAINED] > 1).any(axis=1)
    if layout.task == "sft":
        yield "nothing in it is trained", ~rows.values[TRAINED].any(axis=1)


def accounting_problems(snapshot: Snapshot, counts: Counter[str] | None) -> Iterator[str]:
    """`counts` are what the shards hold, or None if some could not be read."""
    manifest, tally = snapshot.manifest, Counter(snapshot.manifest.tally)
    lost = sum(manifest.group("dropped").values()), sum(manifest.group("rejected").values())
    try:
        read_tokenizer(snapshot.root, manifest.tokenizer)
        for number in committed_snapshots(snapshot.root):
            if load_manifest(snapshot.root, number) != manifest and number == manifest.snapshot:
                yield f"The manifest of {snapshot.root} is not that of its snapshot {number}."
        listed = sum(storage.read(f"{snapshot.root}/{name}").count(b"\n") for name in manifest.rejects)
    except (TokenmillError, FileNotFoundError) as error:
        listed = lost[1]
        yield str(error)
    sums = [
        ("records read", tally["records_read"], "kept, dropped and rejected", tally["records_kept"] + sum(lost)),
        ("rejected records", lost[1], "the rejects files", listed),
        ("shards", manifest.shards, "the index", len(snapshot.index)),
        ("rows", manifest.rows, "the index", int(snapshot.index["rows"].sum())),
        ("tokens", manifest.tokens, "the inputs table", sum(row.tokens for row in snapshot.inputs)),
    ]
    if counts is not None:
        sums += [
            (n.replace("_", " "), tally[n], "the shards", counts[n]) for n in ("segments", "tokens", "records_kept")
        ]
    for what, claimed, where, found in sums:
        if claimed != found:
            yield f"The manifest of {snapshot.root} counts {claimed:,} {what}, but {where} give {found:,}."
