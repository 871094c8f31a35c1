"""Reads the pieces of one work unit, and vouches for each block that is made of them."""

from collections.abc import Iterable, Iterator

from beam_jobs.block import Block, Unit
from beam_jobs.sources.formats.table import check_unchanged, read_piece
from beam_jobs.sources.reading import ReadingOf, Records
from shard_format.rows.places import Place
from shard_format.tally import Tally


class UnitReader:
    def __init__(self, unit: Unit, reading_of: ReadingOf, only: Iterable[Place] | None = None) -> None:
        """With `only`, every other record is given as a blank line, and a piece with none of those is not opened."""
        self._wanted = None if only is None else {place.in_file for place in only}
        self._opened = range(len(unit.pieces)) if self._wanted is None else {place.piece for place in self._wanted}
        self._pieces = unit.pieces
        self._reading_of = reading_of
        self._remarks = Tally()
        self._contents: list[str | None] = []  # the hash of each piece that has been read to its end

    def pieces(self) -> Iterator[Records]:
        """Yields each piece's records."""
        return map(self._records if self._wanted is None else self._wanted_records, range(len(self._pieces)))

    def vouch_for(self, block: Block) -> None:
        """Gives a block the hashes of the pieces that end in it. Raises if the file that is being read has changed.

        Without that check, the block would get a receipt, which a later run would take for the listed file's.
        """
        block.contents = {piece: content for piece in block.positions if (content := self._contents[piece])}
        block.tally.update(self._remarks)
        self._remarks.clear()
        if len(self._contents) in self._opened:
            check_unchanged(self._pieces[len(self._contents)])

    def _records(self, number: int) -> Records:
        piece = self._pieces[number]
        records = read_piece(piece, self._reading_of(piece), self._remarks) if number in self._opened else ()
        self._contents.append((yield from records))

    def _wanted_records(self, number: int) -> Records:
        for position, record in self._records(number):
            yield position, record if Place(number, position) in (self._wanted or ()) else None
