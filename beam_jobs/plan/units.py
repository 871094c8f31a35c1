"""Cuts input files into work units. The result depends on the files and the recipe, never on the workers."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from beam_jobs.block import Unit
from beam_jobs.job import Job
from beam_jobs.sources.formats.table import FORMATS, data_bytes, errors_naming_file
from beam_jobs.sources.formats.text import PATH_COLUMN
from beam_jobs.sources.reading import Range, ReadingOf
from shard_format.arithmetic import ceil_div
from shard_format.io import stored_json
from shard_format.io.stored_json import digest
from shard_format.tables.inputs import BlockLimits, Piece

WORK_OF_A_PATH = 16  # a record that names an image file is about that many times the work of its own bytes
_MIB = 1 << 20
_SMALLEST_BLOCK = _MIB
_LARGEST_BLOCK = 256 * _MIB
_BLOCKS_OF_IMAGES = (32 * _MIB, 128 * _MIB)
_LARGEST_BLOCK_OF_PATHS = 8 * _MIB  # about 2,500 images, all of which a removal copies
_BLOCK_BYTES_FOR_EACH_TOKEN = 8192
_USUAL_ROW = 2048  # for a corpus, which has none
_SLACK = 1.25  # a unit may be this much over the block size
_MOST_PIECES = 4096  # in a unit: each costs an open, and on an object store that is most of a small file's time
_KEYED_FIELDS = ("path", "format", "size", "version", "start", "stop", "address", "selection")
_KEYED_IF_SET = ("changed_at", "settings", "index_version", "has_siblings", "image_root")

_SizedPiece = tuple[Piece, int]


@dataclass(frozen=True)
class Sizing:
    """The settings that decide how large units and blocks are."""

    max_target_length: int
    block_bytes: int | None
    max_record_bytes: int
    max_nesting: int
    has_images: bool = False
    has_inline_images: bool = False

    @classmethod
    def of(cls, job: Job) -> "Sizing":
        return job.recipe.select(cls, has_images=bool(job.layout.images), has_inline_images=job.has_inline_images)

    def limits(self, total_bytes: int) -> BlockLimits:
        """Returns the limits for a run over that much data."""
        size = _default_block_bytes(self.max_target_length or _USUAL_ROW, total_bytes)
        if self.has_inline_images:  # of which a row holds hundreds of times a text's bytes
            size = min(max(_BLOCKS_OF_IMAGES[0], ceil_div(total_bytes, 4)), _BLOCKS_OF_IMAGES[1])
        elif self.has_images:
            size = min(size, _LARGEST_BLOCK_OF_PATHS)
        return BlockLimits(self.block_bytes or size, self.max_record_bytes, self.max_nesting)


def _default_block_bytes(row_length: int, total_bytes: int) -> int:
    """Returns a block size that holds thousands of rows, as a block's last row may be partly empty.

    It is 16 MiB at length 2048. A small corpus gets smaller blocks so that workers share it evenly, and a huge one
    gets larger blocks so that it has fewer shards.
    """
    size = max(4 * _MIB, row_length * _BLOCK_BYTES_FOR_EACH_TOKEN)
    whole_blocks = total_bytes // size
    if whole_blocks < 16:
        even_count = max(4, whole_blocks - whole_blocks % 2)
        size = max(_SMALLEST_BLOCK, ceil_div(total_bytes, even_count))
    for_1024_shards_at_most = 1 << (total_bytes // 1024).bit_length()
    return min(max(size, for_1024_shards_at_most), _LARGEST_BLOCK)


def total_data_bytes(files: list[Piece]) -> int:
    return sum(map(data_bytes, files))


def plan_units(files: list[Piece], sizing: Sizing, reading_of: ReadingOf, fingerprint: str) -> list[Unit]:
    """Cuts large files into ranges, and groups small ones, into units of about one block each."""
    limits = sizing.limits(total_data_bytes(files))
    pieces = _sized_pieces(files, reading_of, limits.block_bytes)
    units = []
    for group in _groups(pieces, limits.block_bytes * _SLACK):
        key = digest(stored_json.to_plain([fingerprint, limits, [_keyed_fields(piece, reading_of) for piece in group]]))
        units.append(Unit(key, tuple(group), limits))
    return units


def _keyed_fields(piece: Piece, reading_of: ReadingOf) -> dict[str, object]:
    """Returns what a unit's key hashes of a piece. Any change here makes a rerun do an unfinished run's work again."""
    fields = {name: getattr(piece, name) for name in _KEYED_FIELDS}
    if piece.name and reading_of(piece).may_use(PATH_COLUMN):
        fields["name"] = piece.name
    return fields | {name: getattr(piece, name) for name in _KEYED_IF_SET if getattr(piece, name)}


def _share(file: Piece, ranges: list[Range], number: int) -> tuple[int, int]:
    """Returns the bytes of a file that one of its ranges hashes. Where it can, each gets those that it reads."""
    own = ranges[number]
    if FORMATS[file.format].ranges_are_bytes:
        return own.start, own.stop
    return own.share or (file.size * number // len(ranges), file.size * (number + 1) // len(ranges))


def _sized_pieces(files: list[Piece], reading_of: ReadingOf, block_bytes: int) -> Iterator[_SizedPiece]:
    """Yields each file, or the ranges of a large one that can be cut, with its bytes of data."""

    def cut(file: Piece) -> list[_SizedPiece]:
        with errors_naming_file(file):
            ranges = FORMATS[file.format].ranges(file, reading_of(file), block_bytes)
        return [
            (replace(file, start=each.start, stop=each.stop, share=_share(file, ranges, number)), each.data_bytes)
            for number, each in enumerate(ranges)
        ]

    large = [file for file in files if data_bytes(file) > block_bytes * _SLACK]
    with ThreadPoolExecutor(16) as pool:  # each needs a read of a footer or a first line
        ranges_of = dict(zip(large, pool.map(cut, large), strict=True))
    for file in files:
        yield from ranges_of.get(file) or [(file, data_bytes(file))]


def _groups(pieces: Iterable[_SizedPiece], most_bytes: float) -> Iterator[list[Piece]]:
    """Yields runs of consecutive pieces. Only a run of one piece may be over the size."""
    group: list[Piece] = []
    group_bytes = 0
    for piece, size in pieces:
        if group and (group_bytes + size > most_bytes or len(group) == _MOST_PIECES):
            yield group
            group, group_bytes = [], 0
        group.append(piece)
        group_bytes += size
    if group:
        yield group
