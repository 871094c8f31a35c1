"""Reads an archive as the folder that it would unpack to. Its records are numbered through all its members.

Of two members with one name the later counts, unless they are from archives that were joined. A member with several
names is read once, and links to folders are not followed. Up to 32 MiB of one member is in memory, beside the
decompressor's window, though a zip's bzip2 or LZMA member may be expanded whole.
"""

import errno
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain, starmap
from typing import IO, Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.settings.base_recipe import NO_IMAGES
from beam_jobs.settings.choices import ARCHIVES, TOKEN_FILES, Format
from beam_jobs.sources.discovery.file_choice import SPLIT_OF_0_2, FileChoice, refuse_unclear_splits, split_given_for
from beam_jobs.sources.discovery.file_names import format_of, is_bookkeeping, split_name, split_of
from beam_jobs.sources.formats import webdataset
from beam_jobs.sources.io.archive_entries import Allowance, ArchiveEntry, past_a_limit
from beam_jobs.sources.io.streams import ArchiveMember, ShareHash, open_bytes, remarks_of
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError
from shard_format.io.array_records import ReadRange
from shard_format.tables.inputs import Piece
from shard_format.tally import Group

_IN_MEMORY = 32 << 20
_DEEPEST = 3
_READ_OUT_OF_ORDER = (Format.PARQUET, Format.ARROW, Format.ARRAY_RECORD, *ARCHIVES)

ListEntries = Callable[[IO[bytes], Allowance], list[ArchiveEntry]]
ReadMember = Callable[[ArchiveMember, Reading], Records]


def read(read_member: ReadMember, list_entries: ListEntries, piece: Piece, reading: Reading) -> Records:
    allowance = piece.allowance if isinstance(piece, ArchiveMember) else Allowance(piece.size)
    depth = piece.depth if isinstance(piece, ArchiveMember) else 0
    if depth == _DEEPEST:
        raise past_a_limit(f"it is inside {_DEEPEST} other archives")

    def records_of(entry: ArchiveEntry, name: str, its_format: Format) -> Iterator[Any]:
        with _range_reader(entry, its_format) as read_range:
            member = ArchiveMember(
                f"{piece.path}/{entry.name}",
                its_format.value,
                entry.size,
                "",
                address="member://",
                settings=piece.settings if not split_of(name) else "",
                name=name,
                has_siblings=not split_of(name),
                read_range=read_range,
                allowance=allowance,
                depth=depth + 1,
                hash=ShareHash(0, 0),
                remarks=remarks_of(piece),
            )
            has_a_record = False
            for position, record in read_member(member, replace(reading, positions=None)):
                if isinstance(record, BadRecord):
                    record.cause = f"in {entry.name}, at {position + 1}: {record.cause}"
                if record is not None:
                    has_a_record = True
                    yield record
        if not has_a_record:
            member.remarks.add(Group.NO_RECORD, member.path)

    with open_bytes(piece) as stream:
        entries = list_entries(stream, allowance)
        may_have_images = not reading.task.row_kind.holds_documents and reading.image_policy != NO_IMAGES
        if may_have_images and webdataset.is_webdataset([entry.name for entry in entries]):
            yield from enumerate(webdataset.samples(entries, _content_of, reading))
            return
        chosen = _data_among(entries, piece, reading)
        yield from enumerate(chain.from_iterable(starmap(records_of, chosen)))


def _data_among(entries: list[ArchiveEntry], piece: Piece, reading: Reading) -> list[tuple[ArchiveEntry, str, Format]]:
    """Returns the members that are data, each once, in the archive's order, with their names below its top folder."""
    remarks, split = remarks_of(piece), split_given_for(piece)
    as_by_0_2 = split == SPLIT_OF_0_2  # which read no links, and every version of a member
    files = []
    for entry in entries:
        if entry.open is None or (entry.is_link and as_by_0_2):
            remarks.add(Group.BOOKKEEPING, f"{piece.path}/{entry.name}")
        elif entry.is_superseded and not as_by_0_2:
            remarks.add(Group.SUPERSEDED, f"{piece.path}/{entry.name}")
        else:
            files.append(entry)
    top = (_shared_folder if as_by_0_2 else _top_folder)([entry.name for entry in files])
    sizes = {entry.name.removeprefix(top): entry.size for entry in files}
    given_format = None if reading.format in ARCHIVES else reading.format
    folder = f"{piece.path}/{top}".rstrip("/")
    choice = FileChoice(folder, given_format, split, remarks, piece.has_siblings, bool(piece.is_among_others))
    if not as_by_0_2:
        choice = choice.with_code_if_a_project(list(sizes), sizes.__getitem__, reading.task)
    names = set(choice.choose(list(sizes)))
    refuse_unclear_splits(remarks)
    by_place: dict[int, ArchiveEntry] = {}
    for entry in files:
        if entry.name.removeprefix(top) in names and by_place.setdefault(entry.place, entry) is not entry:
            remarks.add(Group.BOOKKEEPING, f"{piece.path}/{entry.name}")
    chosen = []
    for _, entry in sorted(by_place.items()):
        found = format_of(entry.name, choice.format) or reading.format  # which may say that a member is an archive too
        if found is None:
            raise DataError(f"the name of its member {entry.name} does not tell its format. Give --format.")
        if found in TOKEN_FILES:
            raise DataError(f"its member {entry.name} is a token file. Unpack the archive, and give its folder.")
        chosen.append((entry, entry.name.removeprefix(top), found))
    return chosen


def _top_folder(names: list[str]) -> str:
    """Most archives have one folder around all else. One that is named for a split is part of its files' names."""
    top = _shared_folder([name for name in names if not is_bookkeeping(name)])
    return "" if (found := split_name(top)) and not found.other_words else top


def _shared_folder(names: list[str]) -> str:
    top = names[0].partition("/")[0] + "/" if names else ""
    return top if all(name.startswith(top) for name in names) else ""


@contextmanager
def _range_reader(entry: ArchiveEntry, its_format: Format) -> Iterator[ReadRange]:
    """Going back in a compressed archive means starting again, so a large member that needs to is unpacked.

    Of any other, the start is kept, as a format may look at it before it reads.
    """
    assert entry.open is not None
    must_unpack = entry.size > _IN_MEMORY and its_format in _READ_OUT_OF_ORDER
    with entry.open() as packed, _unpacked(packed, entry.size) if must_unpack else nullcontext(packed) as file:
        head = b"" if must_unpack else _exactly(file, min(entry.size, _IN_MEMORY))

        def read_range(start: int, stop: int) -> bytes:
            if stop <= len(head):
                return head[start:stop]
            if file.tell() != (rest := max(start, len(head))):
                file.seek(rest)
            return head[start:] + _exactly(file, stop - rest)

        yield read_range


@contextmanager
def _unpacked(packed: IO[bytes], size: int) -> Iterator[IO[bytes]]:
    folder = tempfile.gettempdir()
    no_room = DataError(
        f"a member of {size:,} bytes must be unpacked, and {folder} has no room for it. "
        "Set TMPDIR to another folder, or unpack the archive and give its folder."
    )
    if size > shutil.disk_usage(folder).free // 2:
        raise no_room
    with tempfile.TemporaryFile() as file:
        try:
            shutil.copyfileobj(packed, file)
            file.flush()
        except OSError as error:
            raise no_room if error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT) else error from None
        yield file


def _content_of(entry: ArchiveEntry) -> bytes:
    assert entry.open is not None
    with entry.open() as file:
        return _exactly(file, entry.size)


def _exactly(file: IO[bytes], count: int) -> bytes:
    try:
        data = file.read(count)
    except MemoryError:  # zipfile expands all that it reads of a bzip2 or LZMA member
        raise past_a_limit("a member expands to more than the memory holds") from None
    if len(data) < count:
        raise EOFError("a member is shorter than its header says")
    return data
