"""Checks a snapshot's manifest against its tables, its other files and what its shards hold."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from shard_format import DatasetError, TokenmillError
from shard_format.errors import StorageError
from shard_format.io import storage
from shard_format.manifest import committed_snapshots, load_manifest
from shard_format.snapshot import Snapshot
from shard_format.tables import attachments
from shard_format.tally import Count, Group, Tally
from shard_format.tokenizer_files import read_tokenizer

_FILES_AT_ONCE = 4


def accounting_problems(snapshot: Snapshot, in_shards: Tally | None) -> Iterator[str]:
    """Yields a sentence for each problem. `in_shards` is what the shards hold, or None if some could not be read."""
    manifest = snapshot.manifest
    tally = manifest.counts
    rejected = tally.sum_of(Group.REJECTED)
    rejects_listed = rejected  # if the files cannot be read, that is the problem to report
    try:
        read_tokenizer(snapshot.root, manifest.tokenizer)
        for number in committed_snapshots(snapshot.root):
            stored = load_manifest(snapshot.root, number)  # raises for any that is damaged
            if number == manifest.snapshot and stored != manifest:
                yield f"The manifest of {snapshot.root} is not that of its snapshot {number}."
        rejects_listed = sum(storage.read(f"{snapshot.root}/{name}").count(b"\n") for name in manifest.rejects)
    except StorageError:
        raise
    except (TokenmillError, FileNotFoundError) as error:
        yield str(error)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        attached = [each for line in snapshot.read_inputs() for each in line.attachments]
        yield from filter(None, pool.map(partial(_attachment_problem, snapshot.root), attached))

    # What is counted, the manifest's count, where else it can be counted, and the count there.
    sums = [
        ("records read", tally[Count.RECORDS_READ], "kept, dropped and rejected", tally.records_accounted_for),
        ("rejected records", rejected, "the rejects files", rejects_listed),
        ("shards", manifest.shards, "the index", len(snapshot.index)),
        ("tokens", manifest.tokens, "the inputs table", sum(row.tokens for row in snapshot.read_inputs())),
    ]
    if in_shards is not None:
        for count in (Count.SEGMENTS, Count.TOKENS, Count.RECORDS_KEPT):
            sums.append((count.replace("_", " "), tally[count], "the shards", in_shards[count]))
    for what, claimed, where, found in sums:
        if claimed != found:
            yield f"The manifest of {snapshot.root} counts {claimed:,} {what}, but {where} give {found:,}."


def _attachment_problem(root: str, attachment: attachments.Attachment) -> str | None:
    try:
        attachments.load(root, attachment)
    except DatasetError as error:
        return str(error)
    return None
