"""The files that a dataset holds, and the ways to tell whether another file is one of them."""

import os
import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

from beam_jobs.settings.choices import Format
from beam_jobs.sources.formats import megatron, prepared
from beam_jobs.sources.formats.table import content_of, errors_naming_file
from beam_jobs.sources.io.compression import codec
from beam_jobs.sources.io.streams import open_bytes
from beam_jobs.sources.io.versions import has_stamps_from_bytes, is_a_checksum
from shard_format.snapshot import Snapshot
from shard_format.tables.inputs import Piece

HEAD_BYTES = 1 << 16
_HELD_UNSEEN = 10_000
_EDGE_BYTES = 1 << 10
_Shares = tuple[tuple[int, int] | None, ...]  # how a file was cut into pieces, each of which has a hash
_WHOLE = (None,)


class Held(NamedTuple):
    file: Piece  # its first piece
    shares: _Shares
    content: str | None  # its pieces' hashes, and that of any index, joined

    @property
    def tag(self) -> int:
        """A number that its copies in the dataset have too."""
        return hash(self.content or self.file.path)


def held_files(dataset: Snapshot) -> Iterator[Held]:
    present = (line for line in dataset.read_inputs() if not line.is_replaced and not line.is_second_reading)
    for _, group in groupby(present, key=lambda line: (line.piece.path, line.piece.version, line.piece.changed_at)):
        lines = list(group)
        file = lines[0].piece
        hashes = [line.content for line in lines if line.content]
        content = "".join(hashes) if len(hashes) == len(lines) and file.format != prepared.FORMAT else None
        shares = tuple(line.piece.share for line in lines)
        yield Held(file, shares, content and content + (file.index_content or ""))


class SameSize:
    """The dataset's files of one size, among which some inputs of that size are to be looked for."""

    def __init__(self, inputs: list[Piece]) -> None:
        self._inputs = inputs
        self._input_versions = {file.version for file in inputs}
        self._input_paths = {file.path for file in inputs}
        self._by_path: dict[str, Held] = {}  # those that were where an input is
        self._input_contents: dict[_Shares, set[str]] = {}
        self._by_content: dict[_Shares, dict[str, Held]] = defaultdict(dict)
        self._by_checksum: dict[tuple[str | None, ...], Held] = {}  # by versions, and by name if a read could tell
        self._originals: list[tuple[Held, Piece]] = []  # they have no hash, but are still among the inputs
        self._by_looks: dict[str, Held] = {}  # the others with no hash, by their names and by their versions
        self._read_in_part: list[Held] = []  # those of them whose unread columns were not fetched for a hash

    def add(self, held: Held, original: Piece | None, vouched_content: str | None) -> None:
        name = os.path.basename(held.file.path)
        is_shard = held.file.format == prepared.FORMAT
        if (is_shard or has_stamps_from_bytes(held.file.path)) and held.file.version in self._input_versions:
            self._by_checksum[held.file.version, held.file.index_version, name if held.content else None] = held
        if held.file.path in self._input_paths:
            self._by_path[held.file.path] = held
        if held.content:
            if self._may_be_an_input(held):
                self._by_content[held.shares][held.content] = held
        elif vouched_content:
            self._by_content[_WHOLE][vouched_content] = held
        elif original and not is_shard:
            self._originals.append((held, original))
        elif not is_shard:
            self._by_looks |= {name: held, held.file.version: held}
            if held.file.format == Format.PARQUET:  # two of one size are rare
                self._read_in_part.append(held)

    def same_as(self, file: Piece) -> Held | None:
        """Returns the file of the dataset that has this one's bytes. It may read the file."""
        same, own = self._any_same_as(file), self._by_path.get(file.path)
        return own if same and own and own.tag == same.tag else same  # the dataset may have those bytes twice

    def _any_same_as(self, file: Piece) -> Held | None:
        for name in (os.path.basename(file.path), None):
            if same := self._by_checksum.get((file.version, file.index_version, name)):
                return same
        if file.format == prepared.FORMAT:
            return None
        for shares, by_content in self._by_content.items():
            for content in _contents(file, shares):
                if same := by_content.get(content):
                    return same
        if not self._originals:
            return None
        for held, original in self._originals_by_head.get(head_hash(file), ()):
            if content_hash(file) == content_hash(original):
                return held
        return None

    def looks_like(self, file: Piece) -> Held | None:
        """Returns a file that cannot be compared with this one, but has its name or its stamp, or is Parquet too."""
        doubtful = (held for held in self._read_in_part if _may_be_the_same(held.file, file))
        named = self._by_looks.get(file.version) or self._by_looks.get(os.path.basename(file.path))
        return named or next(doubtful, None)

    def _may_be_an_input(self, held: Held) -> bool:
        """Where a great many files have the size of a few inputs, hashing those first spares holding them all."""
        if len(self._by_content[held.shares]) < _HELD_UNSEEN + len(self._inputs):
            return True
        if held.shares not in self._input_contents:
            self._input_contents[held.shares] = {each for file in self._inputs for each in _contents(file, held.shares)}
        return held.content in self._input_contents[held.shares]

    @cached_property
    def _originals_by_head(self) -> dict[str, list[tuple[Held, Piece]]]:
        by_head = defaultdict(list)
        for held, original in self._originals:
            by_head[head_hash(original)].append((held, original))
        return by_head


class Grown:
    """Inputs among which to look for a log that grew before it was rotated, as from `app.jsonl` to `app.1.jsonl`."""

    def __init__(self, inputs: Iterable[Piece]) -> None:
        self._by_path = {file.path: file for file in inputs}
        self._paths = sorted(self._by_path)

    def elsewhere(self, held: Held) -> Piece | None:
        """Returns the input that starts with a held file's bytes, unless the one at its own path is like that.

        It reads only those whose paths start like the held one's.
        """
        old = held.file
        stem = os.path.splitext(os.path.splitext(old.path)[0] if codec(old.path) else old.path)[0]
        alike = self._paths[bisect_left(self._paths, stem) : bisect_left(self._paths, stem + chr(sys.maxunicode))]
        shares = tuple(share or (0, old.size) for share in held.shares)

        def has_grown(path: str) -> bool:
            is_larger = path != old.path and self._by_path[path].size > old.size > 0
            return is_larger and content_hash(self._by_path[path], shares) == held.content

        rotated = (path for path in alike if held.content and not path.removeprefix(stem)[:1].isalpha())
        found, own = self._by_path.get(next(filter(has_grown, rotated), "")), self._by_path.get(old.path)
        return None if found and own and own.size and are_alike(found, own) else found


def _may_be_the_same(held: Piece, file: Piece) -> bool:
    return held.format == file.format and not _checksums_differ(held.path, held.version, file.url, file.version)


def _checksums_differ(url: str, version: str, other_url: str, other_version: str) -> bool:
    """Returns whether two stamps are checksums of one kind, and differ."""
    is_one_store = url.partition("://")[0] == other_url.partition("://")[0]
    are_checksums = is_a_checksum(url, version) and is_a_checksum(other_url, other_version)
    return is_one_store and are_checksums and len(version) == len(other_version) and version != other_version


def content_hash(file: Piece, shares: _Shares = _WHOLE) -> str:
    """Hashes a file as if it were cut into these pieces."""
    return "".join(content_of(replace(file, share=share)) or "" for share in shares)


def _contents(file: Piece, shares: _Shares) -> list[str]:
    """Returns what `Held.content` may be for a file. A dataset may have no hash of its index."""
    content = content_hash(file, shares)
    return [content + index_hash(file), content] if file.index_version else [content]


def index_hash(file: Piece) -> str:
    """Hashes the `.idx` of a Megatron pair. Any other file has none."""
    if not file.index_version:
        return ""
    path, address = megatron.index_of(file.path), file.address and megatron.index_of(file.address)
    return content_hash(Piece(path, file.format, _index_size(file), file.index_version, address=address))


def with_index_hashes(files: list[Piece]) -> list[Piece]:
    """No worker reads a whole index, so the launch hashes it, unless its store has done so."""
    pairs = [file for file in files if file.index_version and not is_a_checksum(file.url, file.index_version)]
    if not pairs:
        return files
    with ThreadPoolExecutor(16) as pool:
        hashes = dict(zip(pairs, pool.map(index_hash, pairs), strict=True))
    return [replace(file, index_content=hashes[file]) if file in hashes else file for file in files]


def has_same_index(file: Piece, held: Piece) -> bool | None:
    """Takes a file that `SameSize` has found to be the held one. Returns None if its index may have changed alone."""
    if not held.index_version or held.index_content or file.index_version == held.index_version:
        return True
    checksums = _checksums_differ(held.path, held.index_version, file.url, file.index_version or "")
    if checksums or _index_size(file) != _index_size(held):
        return False
    return None if file.key == held.key else True  # or else the two were copied or touched together


def _index_size(file: Piece) -> int:
    return int((file.index_version or "0").partition(":")[0])


def are_alike(first: Piece, second: Piece) -> bool:
    """Returns whether two files start or end with the same bytes, or share most of their first lines.

    A file does so after it has grown or been edited.
    """
    size = min(first.size, second.size, _EDGE_BYTES)

    def edge(file: Piece, start: int) -> str:
        return content_hash(file, ((start, start + size),))

    if edge(first, 0) == edge(second, 0) or edge(first, first.size - size) == edge(second, second.size - size):
        return True
    fewer, more = sorted(map(_first_lines, (first, second)), key=len)
    return len(fewer & more) > max(1, len(fewer) // 2)  # one may be a header


def _first_lines(file: Piece) -> set[bytes]:
    with errors_naming_file(file), open_bytes(file) as stream:
        return set(stream.read(HEAD_BYTES).splitlines())


def head_hash(file: Piece) -> str:
    return content_hash(file, ((0, min(file.size, HEAD_BYTES)),))
