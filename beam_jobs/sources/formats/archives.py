"""Reads an archive as the folder that it would unpack to. Its records are numbered through all its members."""

import errno
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import IO, Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.recipe.choices import ARCHIVES, TOKEN_FILES, Format
from beam_jobs.sources.discovery.file_choice import SPLIT_OF_0_2, FileChoice, refuse_unclear_splits
from beam_jobs.sources.discovery.file_names import format_of, is_bookkeeping, split_name, split_of
from beam_jobs.sources.io.archive_entries import Allowance, Entry, past_a_limit
from beam_jobs.sources.io.content import ShareHash, remarks_of
from beam_jobs.sources.io.streams import Member, open_bytes
from beam_jobs.sources.reading import Reading, Records
from shard_format import DataError
from shard_format.io.array_records import ReadRange
from shard_format.tables.inputs import Piece
from shard_format.tally import Group

_IN_MEMORY = 32 << 20
_READ_OUT_OF_ORDER = (Format.PARQUET, Format.ARROW, Format.ARRAY_RECORD, *ARCHIVES)

ListEntries = Callable[[IO[bytes], Allowance], list[Entry]]
ReadMember = Callable[[Member, Reading], Records]


def read(list_entries: ListEntries, read_member: ReadMember, piece: Piece, reading: Reading) -> Records:
    allowance = piece.allowance.inside() if isinstance(piece, Member) else Allowance.of(piece.size)
    with open_bytes(piece) as stream:
        chosen = _chosen(list_entries(stream, allowance), piece, reading)
        records = (_records(read_member, *each, piece, allowance, reading) for each in chosen)
        yield from enumerate(record for own in records for record in own)


def _chosen(entries: list[Entry], piece: Piece, reading: Reading) -> list[tuple[Entry, str, Format]]:
    """Returns the members that are data, each once, in the archive's order, with their names below its top folder."""
    remarks = remarks_of(piece)
    split = json.loads(piece.settings or "{}").get("split")
    files = []
    for entry in entries:
        if entry.open is None or (entry.is_link and split == SPLIT_OF_0_2):
            remarks.add(Group.BOOKKEEPING, f"{piece.path}/{entry.name}")
        elif entry.is_superseded and split != SPLIT_OF_0_2:
            remarks.add(Group.SUPERSEDED, f"{piece.path}/{entry.name}")
        else:
            files.append(entry)
    top = _top_folder([entry.name for entry in files], as_by_0_2=split == SPLIT_OF_0_2)
    sizes = {entry.name.removeprefix(top): entry.size for entry in files}
    given_format = None if reading.format in ARCHIVES else reading.format
    choice = FileChoice(f"{piece.path}/{top}".rstrip("/"), given_format, split, remarks, piece.has_siblings)
    choice = choice.with_code_if_a_project(list(sizes), sizes.__getitem__, reading.task)
    names = set(choice.choose(list(sizes)))
    refuse_unclear_splits(remarks)
    by_place: dict[int, Entry] = {}
    for entry in files:
        if entry.name.removeprefix(top) in names and by_place.setdefault(entry.place, entry) is not entry:
            remarks.add(Group.BOOKKEEPING, f"{piece.path}/{entry.name}")
    return [
        (entry, entry.name.removeprefix(top), _format_of(entry, choice.format, reading))
        for _, entry in sorted(by_place.items())
    ]


def _top_folder(names: list[str], *, as_by_0_2: bool) -> str:
    """Most archives have one folder around all else. One that is named for a split is part of its files' names."""
    own = names if as_by_0_2 else [name for name in names if not is_bookkeeping(name)]
    top = own[0].partition("/")[0] + "/" if own else ""
    is_a_split = not as_by_0_2 and (found := split_name(top)) is not None and not found.other_words
    return top if all(name.startswith(top) for name in own) and not is_a_split else ""


def _format_of(entry: Entry, given: Format | None, reading: Reading) -> Format:
    found = format_of(entry.name, given) or reading.format  # which may say that a member is an archive too
    if found is None or found in TOKEN_FILES:
        raise DataError(f"its member {entry.name} has no format that can be read there. Give --format, or unpack it.")
    return found


def _records(
    read_member: ReadMember,
    entry: Entry,
    name: str,
    its_format: Format,
    archive: Piece,
    allowance: Allowance,
    reading: Reading,
) -> Iterator[Any]:
    assert entry.open is not None
    has_a_record = False
    with entry.open() as packed, _access(entry, its_format)(packed, entry.size) as read_range:
        member = Member(
            f"{archive.path}/{entry.name}",
            its_format.value,
            entry.size,
            "",
            address="member://",
            settings=archive.settings if not split_of(name) else "",
            name=name,
            has_siblings=not split_of(name),
            read_range=read_range,
            allowance=allowance,
            hash=ShareHash(0, 0),
            remarks=remarks_of(archive),
        )
        for position, record in read_member(member, reading):
            if isinstance(record, BadRecord):
                record.cause = f"in {entry.name}, at {position + 1}: {record.cause}"
            if record is not None:
                has_a_record = True
                yield record
    if not has_a_record:
        member.remarks.add(Group.NO_RECORD, member.path)


def _access(entry: Entry, its_format: Format) -> Callable[[IO[bytes], int], AbstractContextManager[ReadRange]]:
    """Going back in a compressed archive means starting again, so a large member that needs to is unpacked."""
    return _unpacked if entry.size > _IN_MEMORY and its_format in _READ_OUT_OF_ORDER else _in_place


@contextmanager
def _in_place(packed: IO[bytes], size: int) -> Iterator[ReadRange]:
    """The start is kept, as a format may look at it before it reads."""
    head = _exactly(packed, min(size, _IN_MEMORY))

    def read_range(start: int, stop: int) -> bytes:
        if stop <= len(head):
            return head[start:stop]
        if packed.tell() != (rest := max(start, len(head))):
            packed.seek(rest)
        return head[start:] + _exactly(packed, stop - rest)

    yield read_range


@contextmanager
def _unpacked(packed: IO[bytes], size: int) -> Iterator[ReadRange]:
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

        def read_range(start: int, stop: int) -> bytes:
            file.seek(start)
            return _exactly(file, stop - start)

        yield read_range


def _exactly(file: IO[bytes], count: int) -> bytes:
    try:
        data = file.read(count)
    except MemoryError:  # zipfile expands all that it reads of a bzip2 or LZMA member
        raise past_a_limit("a member expands to more than the memory holds") from None
    if len(data) < count:
        raise EOFError("a member is shorter than its header says")
    return data
