"""tar and zip archives. Each is read as a folder would be, and its records are numbered through all its members."""

import json
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from typing import IO, Any

from beam_jobs.bad_records import BadRecord
from beam_jobs.recipe_choices import ARCHIVES, TOKEN_FILES, Format
from beam_jobs.sources.content import ShareHash, remarks_of
from beam_jobs.sources.file_choice import FileChoice, refuse_unclear_splits
from beam_jobs.sources.file_names import format_of
from beam_jobs.sources.reading import Reading, Records
from beam_jobs.sources.streams import Member, open_bytes
from shard_format import DataError
from shard_format.inputs import Piece
from shard_format.tally import Group

_IN_MEMORY = 32 << 20  # a larger member is unpacked into the temporary folder

ReadMember = Callable[[Member, Reading], Records]


def read_tar(read_member: ReadMember, piece: Piece, reading: Reading) -> Records:
    with open_bytes(piece) as stream:
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            entries = [entry for entry in archive if not entry.isdir()]
            end = archive.offset
            for link in (entry for entry in entries if not entry.isfile()):
                remarks_of(piece).add(Group.BOOKKEEPING, f"{piece.path}/{link.name}")
            files = [(entry.name.removeprefix("./"), entry) for entry in entries if entry.isfile()]
            yield from enumerate(_records(read_member, piece, reading, files, archive.extractfile))
        stream.seek(end)
        if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes any bad header for the end
            raise EOFError("it has no end mark")
        while stream.read(1 << 20):  # to a compressed file's checksum
            pass


def read_zip(read_member: ReadMember, piece: Piece, reading: Reading) -> Records:
    with open_bytes(piece) as stream, zipfile.ZipFile(stream) as archive:
        files = [(entry.filename, entry) for entry in archive.infolist() if not entry.is_dir()]
        try:
            yield from enumerate(_records(read_member, piece, reading, files, archive.open))
        except (RuntimeError, NotImplementedError) as error:  # a password, or a rare compression
            raise zipfile.BadZipFile(str(error)) from None


def _records(
    read_member: ReadMember,
    piece: Piece,
    reading: Reading,
    files: list[tuple[str, Any]],
    open_entry: Callable[[Any], Any],
) -> Iterator[Any]:
    """Yields the records of the members that are data, in the archive's order."""
    remarks = remarks_of(piece)
    given_format = None if reading.format in ARCHIVES else reading.format
    split = json.loads(piece.settings or "{}").get("split")
    names = [name for name, _ in files]
    top = names[0].partition("/")[0] + "/" if names else ""
    if not all(name.startswith(top) for name in names):  # most archives have one folder around all else
        top = ""
    choice = FileChoice(f"{piece.path}/{top}".rstrip("/"), given_format, split, remarks)
    chosen = set(choice.choose([name.removeprefix(top) for name in names]))
    refuse_unclear_splits(remarks)
    for name, entry in files:
        if name.removeprefix(top) not in chosen:
            continue
        member_format = format_of(name, given_format)
        if member_format is None or member_format in (*ARCHIVES, *TOKEN_FILES):
            raise DataError(f"its member {name} has no format that can be read there. Give --format, or unpack it.")
        with open_entry(entry) as packed, tempfile.SpooledTemporaryFile(_IN_MEMORY) as unpacked:
            shutil.copyfileobj(packed, unpacked)
            member = _member(f"{piece.path}/{name}", member_format, unpacked, piece)
            has_a_record = False
            for position, record in read_member(member, reading):
                if isinstance(record, BadRecord):
                    record.cause = f"in {name}, at {position + 1}: {record.cause}"
                if record is not None:
                    has_a_record = True
                    yield record
            if not has_a_record:
                remarks.add(Group.NO_RECORD, member.path)


def _member(path: str, member_format: Format, unpacked: IO[bytes], archive: Piece) -> Member:
    def read_range(start: int, stop: int) -> bytes:
        unpacked.seek(start)
        return unpacked.read(stop - start)

    return Member(
        path,
        member_format.value,
        unpacked.tell(),
        "",
        address="member://",
        read_range=read_range,
        hash=ShareHash(0, 0),
        remarks=remarks_of(archive),
    )
