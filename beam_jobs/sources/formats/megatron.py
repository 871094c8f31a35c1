"""Megatron's pairs of files. The `.bin` holds the tokens and is the piece; the `.idx` beside it is read as needed.

A pair is refused if its index is damaged or does not account for every token. Another pair's index of exactly the same
size cannot be told from the right one, and shows only in the warning about examples with no EOS.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from beam_jobs.bad_records import too_large
from beam_jobs.sources.io.compression import codec
from beam_jobs.sources.io.streams import open_stored
from beam_jobs.sources.io.versions import is_at_version, stat
from beam_jobs.sources.reading import Range, Reading, Records, even_ranges
from shard_format import DataError, UsageError, megatron
from shard_format.arithmetic import Array
from shard_format.io import storage
from shard_format.tables.inputs import Piece

TOKENS_SUFFIX, INDEX_SUFFIX = ".bin", ".idx"
_OLDER_MAGIC = b"TNTIDX"
_DOCUMENTS_AT_ONCE = 1 << 16
_BYTES_AT_ONCE = 1 << 20


def index_of(path: str) -> str:
    return path.removesuffix(TOKENS_SUFFIX) + INDEX_SUFFIX


def tokens_of(path: str) -> str:
    """Returns the `.bin` of the pair that a file belongs to, or refuses half a pair."""
    if codec(path) or not path.endswith((TOKENS_SUFFIX, INDEX_SUFFIX)):
        raise UsageError(f"{path} cannot be read as Megatron's, whose files are an uncompressed .bin and .idx.")
    tokens = path.rpartition(".")[0] + TOKENS_SUFFIX
    if not storage.is_file(tokens):
        raise UsageError(f"{path} is half of a Megatron pair: {tokens} is missing.")
    if not storage.is_file(index_of(tokens)):
        raise UsageError(
            f"{path} is half of a Megatron pair: {index_of(tokens)} is missing. If it holds bare token ids, give "
            "--format tokens, and for nanoGPT's also --token-dtype uint16. Or leave it out of --input."
        )
    return tokens


def ranges(piece: Piece, reading: Reading, target: int) -> list[Range]:
    index = _MegatronIndex(piece)
    even = even_ranges(index.documents, piece.size, target)
    with ThreadPoolExecutor(16) as pool:
        edges = [0, *pool.map(index.bytes_before, [each.start for each in even[1:]]), piece.size]
    index.check(edges == sorted(edges), "its offsets are out of order")
    return [Range(each.start, each.stop, b - a, (a, b)) for each, (a, b) in zip(even, pairwise(edges), strict=True)]


def read(piece: Piece, reading: Reading) -> Records:
    """Yields each document, with its sequences joined."""
    index = _MegatronIndex(piece)
    stop = index.documents if piece.stop is None else piece.stop
    with open_stored(piece, likely_stop=piece.hashed_bytes[1]) as file:
        file.seek(index.bytes_before(piece.start))
        for position, spans in enumerate(index.spans(piece.start, stop), piece.start):
            if sum(size for _, size in spans) > reading.max_record_bytes:
                file.seek(sum(spans[-1]))
                yield position, too_large(reading.max_record_bytes)
                continue
            content = b"".join([_read_span(file, index, *span) for span in spans])
            yield position, {reading.text_column: np.frombuffer(content, index.dtype)}
    index.check_unchanged()


def _read_span(file: Any, index: "_MegatronIndex", start: int, size: int) -> bytes:
    """Reads one sequence. Only zeros may lie between it and the one before, as any token there would be lost."""
    index.check(start >= file.tell(), f"two sequences overlap at byte {start:,}")
    while gap := min(start - file.tell(), _BYTES_AT_ONCE):
        index.check(file.read(gap) == bytes(gap), f"no sequence holds the tokens before byte {start:,}")
    return bytes(file.read(size))


class _MegatronIndex:
    """Reads parts of an `.idx`, which may be too large to hold. Opening it checks its size and both its ends."""

    def __init__(self, piece: Piece) -> None:
        self._piece = piece
        self._path = index_of(piece.url)
        self.check_unchanged()
        size = stat(self._path).size
        self.check(size >= megatron.HEADER_BYTES, "the index is cut short")
        header = megatron.Header.unpack(storage.read_range(self._path, 0, megatron.HEADER_BYTES))
        if header.magic.startswith(_OLDER_MAGIC):
            raise DataError(
                f"{index_of(piece.path)} is a `lazy` or `cached` index of early Megatron or fairseq, which is not "
                f"supported. If EOS ends each document, give {piece.path} with --format tokens and its --token-dtype."
            )
        self.check(header.magic == megatron.MAGIC, "the index does not start with MMIDIDX")
        self.check(header.version == megatron.VERSION, f"the index has version {header.version}")
        self.check(header.dtype_code in megatron.DTYPES, f"the type {header.dtype_code} is not one of token ids")
        self.dtype = np.dtype(megatron.DTYPES[header.dtype_code])
        self._sequences = header.sequences
        self._offsets_at = megatron.HEADER_BYTES + 4 * header.sequences
        self._edges_at = self._offsets_at + 8 * header.sequences
        edge_count, odd_bytes = divmod(size - self._edges_at, 8)
        fits = odd_bytes == 0 and edge_count > 0 and edge_count - header.document_edges in (0, 1)
        self.check(fits, "the index's size does not fit its header, so it is cut short, or is multimodal")
        self.documents = edge_count - 1
        ends = (self._edges(0, 1)[0], self._edges(self.documents, edge_count)[0])
        self.check(ends == (0, header.sequences), "its documents do not cover its sequences")
        end = self.bytes_before(self.documents)
        self.check(end == piece.size, f"the index ends at byte {end:,}, and the tokens at {piece.size:,}")

    def check(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise DataError(
                f"{self._piece.path} and {index_of(self._piece.path)} are damaged, or are not a pair: {otherwise}. "
                "Fetch both again, or leave them out of --input."
            )

    def check_unchanged(self) -> None:
        if self._piece.index_version and not is_at_version(self._path, self._piece.index_version):
            raise DataError(f"The index of {self._piece.path} has changed since it was listed. Run the command again.")

    def bytes_before(self, document: int) -> int:
        """Returns where the sequences of the documents before this one end."""
        sequence = int(self._edges(document, document + 1)[0])
        return sum(self._spans(sequence - 1, sequence)[0]) if sequence else 0

    def spans(self, first: int, stop: int) -> Iterator[list[tuple[int, int]]]:
        """Yields the offset and size in bytes of each sequence, a document at a time."""
        for start in range(first, stop, _DOCUMENTS_AT_ONCE):
            edges = self._edges(start, min(start + _DOCUMENTS_AT_ONCE, stop) + 1)
            spans = self._spans(int(edges[0]), int(edges[-1]))
            yield from (spans[a:b] for a, b in pairwise((edges - edges[0]).tolist()))

    def _edges(self, first: int, stop: int) -> Array:
        edges = self._table(self._edges_at, "<i8", first, stop)
        in_order = edges[0] >= 0 and edges[-1] <= self._sequences and (np.diff(edges) >= 0).all()
        self.check(bool(in_order), "its documents are out of order")
        return edges

    def _spans(self, first: int, stop: int) -> list[tuple[int, int]]:
        sizes = self._table(megatron.HEADER_BYTES, "<i4", first, stop).astype(np.int64) * self.dtype.itemsize
        offsets = self._table(self._offsets_at, "<i8", first, stop)
        is_inside = (sizes >= 0) & (offsets >= 0) & (offsets <= self._piece.size - sizes)
        self.check(bool(is_inside.all()), f"a sequence lies outside the {self._piece.size:,} bytes of tokens")
        return list(zip(offsets.tolist(), sizes.tolist(), strict=True))

    def _table(self, table_start: int, dtype: str, first: int, stop: int) -> Array:
        width = np.dtype(dtype).itemsize
        span = (table_start + first * width, table_start + stop * width)
        return np.frombuffer(storage.read_range(self._path, *span) if stop > first else b"", dtype)
