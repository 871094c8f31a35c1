"""The stage. It masks the columns too, as a kept one, or any of a corpus, may hold a copy of the text.

Later stages, deduplication and the holdout see the masked text. `--where` tests the masked text too, but other columns
as they were read. The counts are of records whose text or turns were masked.
"""

import copy
import operator
import re
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar, cast

import msgspec

from beam_jobs.columns import Record, find, has_plainly, put
from beam_jobs.curation.mask_pii.emails import for_emails
from beam_jobs.curation.mask_pii.ip_addresses import FOR_IP_ADDRESSES
from beam_jobs.curation.mask_pii.replacing import INVISIBLE, replaced
from beam_jobs.document import Document, Text
from beam_jobs.records.kept_columns import name_and_type
from beam_jobs.settings.base_recipe import BaseRecipe
from beam_jobs.settings.fields import setting
from beam_jobs.stage import Assets, Curate, Stage
from shard_format import UsageError
from shard_format.reasons import Note
from shard_format.rules import Rules
from shard_format.tally import Tally

_SHORT = 100  # characters, for which one search is quicker than each mask's own
Value = TypeVar("Value")
_MAY_HAVE_ONE = re.compile(rf"[@＠]|%40|&#|&commat;|\\u0040|\.[0-9]+\.|::|:\w+:\w+:|{INVISIBLE}").search


class MaskPii(Stage):
    mask_pii: Annotated[bool, setting("curation", "Replace e-mail addresses and public IP addresses.")] = False

    edits_in_place = False

    @property
    def name(self) -> str:
        return "masking"

    def assets(self, recipe: BaseRecipe, remarks: Tally) -> Assets:
        """Names the columns that tell records apart, which stay. A key that is stored is masked all the same."""
        kept = {name_and_type(entry)[0].casefold() for entry in recipe.keep_columns}
        key = recipe.holdout_key or ""
        is_stored = not recipe.task.row_kind.is_tokenized or not kept.isdisjoint(_with_holders(key.casefold()))
        return Assets(msgspec.json.encode(list(filter(None, [recipe.id_column, None if is_stored else key]))))

    def load(self, assets: bytes, rules: Rules) -> Curate:
        if rules.reads_ids:
            raise UsageError("--mask-pii edits text, and these inputs are token ids. Prepare them from their text.")
        staying = msgspec.json.decode(assets, type=list[str])

        def curate(documents: list[Document]) -> Tally:
            counts = Tally()
            for document in documents:
                for what in _Masking().of_document(document, staying):
                    counts.note(what)
            return counts

        return curate


def _with_holders(name: str) -> list[str]:
    return [name.rsplit(".", count)[0] for count in range(name.count(".") + 1)]


@lru_cache(maxsize=256)
def _may_have_one(keys: tuple[Any, ...]) -> bool:
    return bool(_MAY_HAVE_ONE(" ".join(map(str, keys))))


def masked(value: Value) -> Value:
    """Takes a text, or a record."""
    return cast(Value, _Masking().of(value))


class _Masking:
    """Changes nothing in place, and gives back the very same object where there is nothing to mask."""

    __slots__ = ("found", "known")

    def __init__(self) -> None:
        self.found: set[Note] = set()
        self.known: dict[int, Any] = {}  # by their ids, as the example and the columns share their strings

    def of_document(self, document: Document, staying: Collection[str]) -> set[Note]:
        """Returns what was masked in its text or turns."""
        example = document.example
        if type(example) is Text:
            text = self.of(example.text)
            document.example = example if text is example.text else Text(text)
        else:
            document.example = example.with_each_part(self.of)
        in_example, columns = set(self.found), self._of_record(document.columns, staying)
        document.raw = columns if document.raw is document.columns else self._of_record(document.raw, staying)
        document.columns = columns
        return in_example

    def _of_record(self, record: Record, staying: Collection[str]) -> Record:
        if (new := self.of(record)) is record:
            return record
        own = copy.copy(record)  # its type may tell where it came from
        own.clear()
        own.update(copy.deepcopy(new) if any("." in name for name in staying) else new)
        for name in staying:
            if has_plainly(record, name):
                put(own, name, find(record, name))
        return own

    def of(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._of_text(value) if len(value) > _SHORT or _MAY_HAVE_ONE(value) else value
        if isinstance(value, dict):
            keys, values = tuple(value), list(map(self.of, value.values()))
            new_keys = self.of(keys) if _may_have_one(keys) else keys
            is_same = new_keys is keys and all(map(operator.is_, values, value.values()))
            return value if is_same else dict(zip(new_keys, values, strict=True))
        if isinstance(value, list | tuple):
            new = list(map(self.of, value))
            is_same = all(map(operator.is_, new, value))
            return value if is_same else new if isinstance(value, list) else tuple(new)
        if isinstance(value, bytes):  # a page's HTML, say
            with suppress(UnicodeDecodeError):
                return value if (new_text := self.of(text := value.decode())) is text else new_text.encode()
        return value

    def _of_text(self, given: str) -> str:
        if id(given) not in self.known:
            text, changing = replaced(given, [*for_emails(given), *FOR_IP_ADDRESSES])
            self.found.update(Note.IP_MASKED if each in FOR_IP_ADDRESSES else Note.EMAIL_MASKED for each in changing)
            self.known[id(given)] = (given, text)  # with the first, so that no other string gets its id
        return str(self.known[id(given)][1])
