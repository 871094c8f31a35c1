"""Two files with the same bytes may name other images, as the `metadata.jsonl` of two folders do."""

from collections import defaultdict
from dataclasses import replace
from itertools import islice

import xxhash

from beam_jobs.job import Job
from beam_jobs.settings.choices import Engine
from beam_jobs.snapshots.search.lookup import Lookup
from beam_jobs.snapshots.search.record_tokens import images_among
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.steps import Steps
from beam_jobs.tokenizer.saved import SavedTokenizer
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

_RECORDS_COMPARED = 200


def names_the_same_images(job: Job, dataset: Snapshot, file: Piece) -> bool:
    """Returns whether its first records have the images that the dataset holds for some file of its size."""
    if not job.layout.images or job.has_inline_images:
        return True
    steps = Steps.for_looking(replace(job, stages=()), Engine.REFERENCE, where=None)
    ours = defaultdict[int, set[str]](set)
    records = islice(read_piece(file, steps.reading_of(file)), _RECORDS_COMPARED)
    for document in steps.gather_some(file, records).documents:
        ours[document.place.record].update(image.checked().digest.hex() for image in document.example.images())
    for _, lines in dataset.units():
        for piece, line in enumerate(lines):
            if line.piece.size == file.size and line.piece.start == 0 and not line.is_replaced:
                stored = _first_images(dataset, line.unit, piece)
                if all(ours[record].issuperset(images) for record, images in stored if record in ours):
                    return True
    return False


def images_hash(job: Job, tokenizer: SavedTokenizer, file: Piece, *, is_whole: bool) -> str:
    """Hashes the images of a file's records, or only those of its first."""
    steps = Steps.for_looking(replace(job, stages=()), Engine.REFERENCE, tokenizer, where=None)
    records, found = iter(read_piece(file, steps.reading_of(file))), xxhash.xxh3_128()
    while some := list(islice(records, _RECORDS_COMPARED)):
        for document in steps.gather_some(file, some).documents:
            digests = [image.checked().digest for image in document.example.images()]
            found.update(repr((document.place, digests)).encode())
        if not is_whole:
            break
    return found.hexdigest()


def _first_images(dataset: Snapshot, unit: str, piece: int) -> list[tuple[int, tuple[str, ...]]]:
    """Returns the records of the first shard that has any of a piece, each with its images."""
    for block in Lookup(dataset, {unit}).blocks():
        if found := [(place.record, images_among(parts)) for place, parts in block.records() if place.piece == piece]:
            return found
    return []
