"""The document: one record on its way from its file to the tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec

from beam_jobs.bad_records import BadRecord, Dropped, too_large
from beam_jobs.columns import as_text
from beam_jobs.hashes import UNKNOWN, essence_of, essences_of
from beam_jobs.input_images import InputImage
from shard_format.rows.places import Place
from shard_format.tables.attachments import RecordId

Turn = dict[str, Any]
LANGUAGE, LANGUAGE_SCORE = "language", "language_score"  # the measures that a corpus passes on to later jobs


class Wording(NamedTuple):
    """What curation reads of an example."""

    text: str  # a document, or what the turns of a chat say
    key_parts: tuple[str, ...] = ()  # each must be half alike too, in a near duplicate: a chat's last answer, for one
    setting: str = ""  # the system turns, which many chats share. They are no part of `text`.
    prompt: tuple[str, ...] = ()  # the turns of the user and of tools
    answers: str = ""  # those of the assistant
    form: bytes = b""  # who speaks when, which turns are trained, the tools and the template's variables


class Example:
    """What a task takes from a record: a text, token ids, a chat or a pair. Only a stage's own copy ever changes."""

    __slots__ = ()

    def content(self) -> bytes:
        """Returns all that decides its tokens and mask. Its hash is part of the format."""
        raise NotImplementedError

    def wording(self) -> Wording:
        raise NotImplementedError

    def saved(self) -> bytes | None:
        """Returns what its task's `restored` takes, or None if that would not give the same."""
        return self.content()

    def tested_text(self) -> str:
        """Returns what a model would be tested on. Its hash is the essence."""
        return self.wording().text

    def second_rule_text(self, measured: str | bytes) -> str | bytes:
        """Returns what the holdout's second rule hashes: what is the same in any layout of its record."""
        return measured

    def turns(self) -> Sequence[Turn]:
        return ()

    def images(self) -> Sequence[InputImage]:
        return ()

    def with_turns(self, turns: Sequence[Turn]) -> "Example":
        raise TypeError("only a chat's turns can be replaced. Edit `document.text`, or a pair's turns in place")

    def with_each_part(self, change: Callable[[Any], Any]) -> "Example":
        """Returns a chat or a pair with its turns, tools and variables changed, or itself if they are the same."""
        return self

    def editable(self) -> "Example":
        """Returns a copy whose turns a stage may edit."""
        return self

    def edited(self, before: "Example", most_bytes: int) -> "Example":
        """Returns it as a stage has left it, or raises `BadRecord`."""
        return self


@dataclass(slots=True)
class Text(Example):
    text: str

    def content(self) -> bytes:
        return self.text.encode()

    def wording(self) -> Wording:
        return Wording(self.text)

    def tested_text(self) -> str:
        return self.text

    def edited(self, before: Example, most_bytes: int) -> "Text":
        if len(as_text(self.text, "text")) > most_bytes:
            raise too_large(most_bytes)
        return self


# record -> (example, what is measured of it, other bytes). The size limit applies to the second, which the holdout's
# first rule hashes. With the other bytes, such as those of per-token columns, it fills the block.
Extractor = Callable[[dict[str, Any]], tuple[Example, str | bytes, int]]


class Document(msgspec.Struct, eq=False, gc=False):
    """One record, as a stage gets it. The stage may change it in place.

    Attributes:
        columns: The record's columns, as the file or the formatter gave them. A stage may add or edit some.
        id: The value of its `id_column`, or None. To change it, set that column.

    Example:
        class Tidy:
            def __call__(self, documents):
                for document in documents:
                    document.text = document.text.strip()
                    document.columns["size"] = len(document.text)
                    if "lorem ipsum" in document.text:
                        document.drop("it is filler")
    """

    place: Place
    columns: dict[str, Any]
    raw: dict[str, Any]  # the record before any formatter or stage
    problem: Dropped | BadRecord | None = None  # why it is to be set aside
    id: RecordId | None = None
    example: Example = Example()
    is_added: bool = False  # whether the formatter gave it after another, for the same record
    is_held_out: bool = False
    lot: int | None = None  # the hash that decided that
    known_essence: int = UNKNOWN
    other_hashes: tuple[int, ...] = ()  # by which a removal can find it too, as from before the formatter
    as_read_by_0_2: Example | None = None  # if that was another example
    payloads: tuple[tuple[str, bytes], ...] = ()  # each one's name, and the document's part of it
    measures: dict[str, Any] = {}  # what the stages have found out about it. Copies share it: see `measure`.
    address: str | None = None  # its web address, only for --block-urls, which may see no columns
    text_bytes: int | None = None  # only for a corpus's report: as it was read, until the last stage has kept it

    @property
    def text(self) -> str:
        """Its text, which a stage may set. For token ids it is decoded, and for a chat it is what the turns say."""
        example = self.example
        return example.text if type(example) is Text else example.wording().text

    @text.setter
    def text(self, text: str) -> None:
        if type(self.example) is Text:
            self.example = Text(text)
        elif text != self.text:
            raise TypeError("the text of a chat or of token ids cannot be set. Edit a chat's `document.turns`")

    @property
    def turns(self) -> Sequence[Turn]:
        """A chat's messages, each a dict with `role` and `content`, which a stage may edit. A text has none.

        Those of a pair are its prompt's, then the chosen answer's, and then the rejected one's.
        """
        return self.example.turns()

    @turns.setter
    def turns(self, turns: Sequence[Turn]) -> None:
        self.example = self.example.with_turns(turns)

    def drop(self, reason: str) -> None:
        """Leaves it out of the dataset. No later stage sees it.

        Args:
            reason: What the summary and `tokenmill dropped` show. It is stored, so put none of the text in it.
        """
        self.problem = Dropped(reason)

    def measure(self, found: dict[str, Any]) -> None:
        self.measures = self.measures | found

    def essence(self) -> int:
        """Returns the hash of what a model would be tested on: see `hashes.py`."""
        if self.known_essence == UNKNOWN:
            self.known_essence = essence_of(self.example.tested_text())
        return self.known_essence

    def copy(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


def essences_in(documents: Sequence[Document]) -> list[int]:
    """Returns each one's `essence()`, which is quicker for many at once."""
    unknown = [each for each in documents if each.known_essence == UNKNOWN]
    for document, essence in zip(unknown, essences_of([each.example.tested_text() for each in unknown]), strict=True):
        document.known_essence = essence
    return [each.known_essence for each in documents]
