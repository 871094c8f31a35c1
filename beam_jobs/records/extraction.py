"""What one file's records get on their way to the tokenizer: an id, hashes, an example, a side, and payloads."""

from collections.abc import Callable, Collection, Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from beam_jobs.bad_records import BadRecord, Dropped, too_large
from beam_jobs.columns import Record, address_of, record_id, spelled
from beam_jobs.corpus.columns import CorpusRecord
from beam_jobs.corpus.survey import start_survey
from beam_jobs.document import LANGUAGE, LANGUAGE_SCORE, Document, Extractor
from beam_jobs.hashes import as_raw, hash_of
from beam_jobs.records.holdout import Holdout
from beam_jobs.records.kept_columns import kept_value
from beam_jobs.sources.formats.prepared import StoredDocument
from beam_jobs.sources.marked_records import is_for_evaluation
from shard_format.reasons import Drop, Note, Rejection
from shard_format.rows.payloads.payload import Payload
from shard_format.tally import Count, Tally

_LONGEST_LABEL = 16
_NO_COLUMNS: Record = {}


@dataclass(frozen=True)
class RawHasher:
    extractor: Extractor  # as the task would take it with no formatter
    id_column: str | None
    tested_columns: Collection[str]  # by --where

    def __call__(self, record: Any) -> tuple[int, ...]:
        """Returns the hash of the whole record, and then that of its example if the task can read one.

        Copies may differ in their ids, and in the scores and labels for which --where drops one and keeps another.
        """
        if not isinstance(record, dict):
            return ()
        content = b""
        with suppress(BadRecord, Dropped):
            content = self.extractor(record)[0].content()
        whole = hash_of(content + spelled(self._rest(record, "")))
        return (whole, as_raw(hash_of(content))) if content else (whole,)

    def _rest(self, record: Record, prefix: str) -> Record:
        rest = {}
        for key, value in record.items():
            name = f"{prefix}{key}"
            is_a_label = isinstance(value, int | float) or (isinstance(value, str) and len(value) <= _LONGEST_LABEL)
            if value is not None and name != self.id_column and not (is_a_label and name in self.tested_columns):
                rest[key] = self._rest(value, f"{name}.") if isinstance(value, dict) else value
        return rest


@dataclass(frozen=True)
class Extraction:
    extractor: Extractor
    holdout: Holdout
    encoders: Mapping[str, Callable[[Document, Tally], bytes]]  # of the payloads that come from the record, by name
    text_column: str | None  # if the example is the text of one
    id_column: str | None
    max_record_bytes: int
    wants_only_training: bool  # whether a record that is marked for evaluation is dropped
    side_columns: Collection[str]  # all that are read beside the example
    tested_columns: Container[str]  # by --where, in lower case
    raw_hasher: RawHasher | None  # if a formatter or a stage may change the record
    extractor_of_0_2: Extractor | None  # a dataset of 0.2 knows a chat's side, and whether it was removed, by that
    waits_for_stages: bool  # whether `finish` must, as one may edit
    surveyed_columns: Sequence[str]  # those with the text, for a corpus, whose report counts it
    keeps_language: bool  # that a corpus has found. A formatter may put another text in the record.
    side_waits_for_images: bool = False  # which are read once the whole block has been gathered
    block_urls: Sequence[str] = ()
    named_split: str | None = None  # the one in the file's name
    is_from_a_holdout: bool = False

    def before_formatting(self, document: Document) -> None:
        record = document.raw
        if type(record) is StoredDocument:
            document.id = record.id
        elif self.id_column:
            document.id = record_id(record, self.id_column)
        if type(record) is CorpusRecord and self.keeps_language and record.get(LANGUAGE):
            document.measure({name: record.get(name) for name in (LANGUAGE, LANGUAGE_SCORE)})
        if self.surveyed_columns:
            start_survey(document, self.surveyed_columns)
        if document.problem:
            return
        if self.wants_only_training and is_for_evaluation(record, self.tested_columns, self.named_split):
            document.problem = Dropped(Drop.OTHER_SPLIT)
        elif self.raw_hasher:
            document.other_hashes = self.raw_hasher(record)
            try:
                document.lot = self.holdout.before_formatting(record)
            except BadRecord as bad:
                document.problem = bad.with_traceback(None)

    def take_id(self, document: Document) -> None:
        """A formatter or a stage may give a record another."""
        if self.id_column and (found := record_id(document.columns, self.id_column)) is not None:
            document.id = found

    def extract(self, document: Document, tally: Tally) -> int:
        """Gives a document its example. Returns its size in the block, or raises `Dropped` or `BadRecord`."""
        record = document.columns
        document.example, measured, other_bytes = self.extractor(record)
        if len(measured) > self.max_record_bytes:
            raise too_large(self.max_record_bytes)
        size = len(measured) + other_bytes
        if self.block_urls:
            document.address = address_of(record) or address_of(document.raw) or _as_address(document.id)
        if self.surveyed_columns and record is not document.raw:
            start_survey(document, self.surveyed_columns)
        if type(record) is StoredDocument and record.essence and not self.raw_hasher:
            document.known_essence = record.essence
        if self.extractor_of_0_2:
            measured = _read_as_0_2_did(document, self.extractor_of_0_2) or measured
        if self.is_from_a_holdout:
            document.is_held_out, document.lot = True, None
            tally[Count.RECORDS_FROM_A_HOLDOUT] += 1
        elif self.holdout.is_by_earlier_rule and document.lot is None:
            document.lot = self.holdout.by_earlier_rule(document.as_read_by_0_2 or document.example, measured)
        if not self.waits_for_stages:
            return size + self.finish(document, tally)
        raw = b"" if document.is_added or record is document.raw else spelled(document.raw)
        return max(size, len(spelled(record)) + len(raw))  # it holds all its columns until then

    def finish(self, document: Document, tally: Tally) -> int:
        """Takes all else from its final text and columns, which it then loses. Returns the bytes that this adds."""
        if not self.side_waits_for_images:
            self.choose_side(document)
        size = 0
        if self.encoders:
            stored = document.raw.payloads.items() if type(document.raw) is StoredDocument else ()
            encoded = ((name, encode(document, tally)) for name, encode in self.encoders.items())
            document.payloads = tuple(stored or encoded)
            size = sum([len(part) for _, part in document.payloads])
        if self.id_column and document.id is None:
            tally.note(Note.NO_ID)
        document.columns = document.raw = _NO_COLUMNS
        return size

    def choose_side(self, document: Document) -> None:
        if self.holdout.holdout_fraction and not document.is_held_out:
            document.lot = self.holdout.lot_of(document)
            document.is_held_out = self.holdout.holds(document.lot)


def _as_address(its_id: object) -> str | None:
    return its_id if isinstance(its_id, str) and its_id.lower().startswith(("http://", "https://", "www.")) else None


def encoded_column(payload: Payload, document: Document, tally: Tally) -> bytes:
    """Returns a document's part of a payload that is made of one column, or raises `BadRecord`."""
    try:
        part = payload.part_of(kept_value(payload.column or "", document.raw, document.columns))
    except (ValueError, TypeError) as error:
        raise BadRecord(Rejection.BAD_PAYLOAD, f"`{payload.column}`: {error}") from None
    if payload.most_in_a_row is not None and payload.cost(*payload.values_of([part])) > payload.most_in_a_row:
        raise BadRecord(Rejection.BAD_PAYLOAD, f"a row holds at most {payload.most_in_a_row} {payload.name}")
    return part


def _read_as_0_2_did(document: Document, extractor: Extractor) -> str | bytes | None:
    """If that gives another example, notes it and its hash, and returns what was measured of it."""
    with suppress(BadRecord, Dropped):
        earlier, measured, _ = extractor(document.columns)
        if earlier != document.example:
            document.as_read_by_0_2 = earlier
            document.other_hashes += (hash_of(earlier.content()),)
            return measured
    return None
