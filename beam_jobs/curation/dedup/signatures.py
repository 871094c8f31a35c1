"""A signature is all that is kept of a record to find its duplicates. A block's signatures are one array.

A sketch cannot see one changed sign, so a signature also has exact sums of what lies between a text's words
(`details.py`), and hashes of what it is about (`subjects.py`). Similar records both stay if they differ in:

- a kept value, or a symbol between the same words;
- a value between the same words. From halfway between the threshold and 1, documents may differ in one for each 300
  words. Those of 50 words or more may differ in dates from 2010 to 2039;
- the code after a licence that is most of the file;
- any word of a chat's prompt, but for a greeting or thanks around it, and one mistyped letter in a long passage;
- a chat's last answer, or either of a pair's, if it is under half alike;
- the tools, which turns are trained, or the system turn, if both have one or it is longer than the rest.

A field that is `UNKNOWN` in either of two signatures does not tell them apart. So those of 0.2, which have only a
place, a hash and sketches, are compared by the same code, with no version to keep.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import xxhash

from beam_jobs.curation.characters import mixed
from beam_jobs.curation.dedup import details, subjects
from beam_jobs.curation.dedup.details import DETAILS, added_up, details_of
from beam_jobs.curation.dedup.sketches import BINS, band_keys, minima_of, similarity, sketch, sketch_from
from beam_jobs.curation.dedup.words import in_batches
from beam_jobs.document import Document, Wording
from beam_jobs.hashes import UNKNOWN, hash_of
from beam_jobs.settings.choices import Dedup
from shard_format.arithmetic import Array
from shard_format.rows.places import packed

if TYPE_CHECKING:  # a purge needs the rule, and none of a job's libraries
    from beam_jobs.job import Job

_KEY_PARTS_ALIKE = 0.5
_WORDS_FOR_A_CHANGED_VALUE = 300  # in a document, such as a page's count of visitors
_WORDS_FOR_A_TYPO = 100  # in the passage of a prompt, which may have one
_SKETCHES_AT_ONCE = 4096


@dataclass(frozen=True)
class DuplicateRule:
    """When two records are duplicates."""

    dedup: Dedup
    dedup_threshold: float
    answers: int  # that a record has: none in a document, one in a chat and two in a pair
    has_other_datasets: bool

    @classmethod
    def of(cls, job: "Job") -> Self:
        recipe = job.recipe
        return recipe.select(cls, answers=job.layout.row_kind.answers, has_other_datasets=bool(recipe.dedup_against))

    @property
    def is_near(self) -> bool:
        return self.dedup is Dedup.NEAR

    @property
    def keys_for_each(self) -> int:
        return self.keys(self.blank(0)).shape[1]

    def blank(self, count: int) -> Array:
        """Returns signatures of which nothing is known."""
        fields: list[Any] = [("piece", "<u4"), ("record", "<u8"), ("hash", "<u8", 2)]
        fields += [("values", "<u8"), ("essence", "<u8")]
        fields.append(("barred", "<u8"))  # an essence that no new record may have. Only another dataset's have one.
        if self.is_near and self.answers:
            fields.append(("sketches", "u1", (2 + self.answers, BINS)))  # of the whole, and of each key part
            fields.append(("details", DETAILS, (2,)))  # of the prompt, and of the answers
            fields.append(("subjects", "<u8", (2,)))  # its form, and its system turn
            fields += [("prompt", "<u8"), ("questions", "<u8"), ("letters", "i1", subjects.LETTERS)]
        elif self.is_near:
            fields += [("sketches", "u1", (1, BINS)), ("details", DETAILS, (1,)), ("subjects", "<u8", (1,))]
        return np.zeros(count, fields)

    def widened(self, stored: Array) -> Array:
        """Returns stored signatures with the fields of ours, as far as they have them."""
        if stored.dtype == self.blank(0).dtype:
            return stored
        signatures = self.blank(len(stored))
        for name in set(stored.dtype.names or ()) & set(signatures.dtype.names or ()):
            if stored.dtype[name] == signatures.dtype[name]:
                signatures[name] = stored[name]
        return signatures

    def sign(self, documents: Sequence[Document]) -> Array:
        """Returns their signatures, but for their kept values."""
        signatures = self.blank(len(documents))
        contents = (each.example.content() for each in documents)
        signatures["piece"], signatures["record"] = packed(each.place for each in documents).T
        signatures["hash"] = np.frombuffer(b"".join(map(xxhash.xxh3_128_digest, contents)), "<u8").reshape(-1, 2)
        if self.is_near:
            fill = _fill_for_chats if self.answers else _fill_for_documents
            fill(signatures, [each.example.wording() for each in documents])
        if self.has_other_datasets:
            signatures["essence"] = [each.essence() for each in documents]
        return signatures

    def keys(self, signatures: Array) -> Array:
        """Returns a row of keys for each signature. Only records that share a key, but not `UNKNOWN`, are compared.

        Many distinct records may be in the same buckets, as the questions on one passage are. So a few *narrow* keys
        also hash what sets those apart.
        """
        exact, values = signatures["hash"][:, 0], signatures["values"]
        columns = [exact, (exact ^ values) * (values != UNKNOWN)]
        if self.has_other_datasets:
            columns.append(np.where(signatures["barred"], signatures["barred"], signatures["essence"]))
        if self.is_near:
            starts = range(0, max(1, len(signatures)), _SKETCHES_AT_ONCE)
            sketches = (signatures["sketches"][start : start + _SKETCHES_AT_ONCE, 0] for start in starts)
            bands = np.concatenate([band_keys(some, self.dedup_threshold) for some in sketches])
            narrow = self._narrow_keys(signatures, bands)
            has_sketch = signatures["sketches"][:, 0].any(axis=1, keepdims=True)
            columns.append(np.hstack([bands, narrow]) * has_sketch)
        return np.column_stack(columns)

    def _narrow_keys(self, signatures: Array, bands: Array) -> Array:
        """Returns two for each. The second has more in it, which a small edit may change."""
        own = signatures["details"][:, 0]
        apart = signatures["values"] + own["sequence"] + signatures["subjects"][:, 0]
        if self.answers:
            apart += signatures["subjects"][:, 1]
            return mixed(np.column_stack([signatures["questions"], ~signatures["prompt"]]) + apart[:, None])
        both = np.column_stack([apart, apart + own["symbols"].sum(axis=1, dtype=np.uint64)])
        return mixed(bands[:, :2] + both) * (both != UNKNOWN)

    def similarity(self, later: Array, earlier: Array) -> Array:
        """Returns the similarity of each pair of signatures, or 0 if they are not duplicates."""
        is_barred = (later["essence"] == earlier["barred"]) & (earlier["barred"] != UNKNOWN)
        found = (is_barred | are_equal(later, earlier)).astype(np.float64)
        if not self.is_near:
            return found
        shares = similarity(later["sketches"], earlier["sketches"])
        are_alike = (shares[:, 0] >= self.dedup_threshold) & (shares[:, 1:] >= _KEY_PARTS_ALIKE).all(axis=1)
        are_alike &= _may_be_equal(later["values"], earlier["values"])
        are_alike &= self._say_the_same(later, earlier, shares[:, :1])
        return np.where(are_alike, shares[:, 0], found)

    def _say_the_same(self, first: Array, second: Array, shares: Array) -> Array:
        """Looks at all that a sketch is too coarse for."""
        ours, theirs = first["details"], second["details"]
        words = np.minimum(ours["words"], theirs["words"])
        is_very_close = shares >= (1 + self.dedup_threshold) / 2
        allowed = 0 if self.answers else words // _WORDS_FOR_A_CHANGED_VALUE * is_very_close
        differ = details.have_other_symbols(ours, theirs) | (details.changed_values(ours, theirs) > allowed)
        same_subjects = _may_be_equal(first["subjects"], second["subjects"]).all(axis=1)
        same = np.asarray(~differ.any(axis=1) & same_subjects)
        if not self.answers:
            return same
        has_a_typo = subjects.is_a_typo_apart(first["letters"], second["letters"])
        has_a_typo &= (words[:, 0] >= _WORDS_FOR_A_TYPO) & (first["questions"] == second["questions"])
        has_a_typo &= details.is_one_word_apart(ours[:, 0], theirs[:, 0])
        same_details = ours["sequence"][:, 0] == theirs["sequence"][:, 0]
        same_prompt = same_details & ((first["prompt"] == second["prompt"]) | has_a_typo)
        return same & (same_prompt | (second["prompt"] == UNKNOWN))


def are_equal(later: Array, earlier: Array) -> Array:
    equal = _may_be_equal(later["values"], earlier["values"]) & (later["hash"][:, 0] == earlier["hash"][:, 0])
    return equal & _may_be_equal(later["hash"][:, 1], earlier["hash"][:, 1])


def first_copies(signatures: Array) -> Array:
    """Returns the first row that each row is an exact copy of, which may be itself."""
    hashes = np.ascontiguousarray(np.column_stack([signatures["hash"], signatures["values"]])).view("V24").ravel()
    _, firsts, groups = np.unique(hashes, return_index=True, return_inverse=True)
    return firsts[groups]


def _may_be_equal(first: Array, second: Array) -> Array:
    return (first == second) | (first == UNKNOWN) | (second == UNKNOWN)


def _fill_for_documents(signatures: Array, wordings: Sequence[Wording]) -> None:
    texts = [each.text for each in wordings]
    done = 0
    for batch, windows in in_batches(texts):
        found = [(minima_of(words), details_of(words, is_a_chat=False)) for words in windows]
        rows = signatures[done : done + len(batch)]
        rows["sketches"][:, 0] = sketch_from(batch, [minima for minima, _ in found])
        rows["details"][:, 0] = added_up([own for _, own in found])
        done += len(batch)
    signatures["subjects"][:, 0] = list(map(subjects.code_hash, texts))


def _fill_for_chats(signatures: Array, wordings: Sequence[Wording]) -> None:
    for number, texts in enumerate(zip(*((each.text, *each.key_parts) for each in wordings), strict=True)):
        signatures["sketches"][:, number] = sketch(texts)
    for number, texts in enumerate(zip(*(("\n".join(each.prompt), each.answers) for each in wordings), strict=True)):
        in_windows = ([details_of(words, is_a_chat=True) for words in windows] for _, windows in in_batches(texts))
        signatures["details"][:, number] = np.concatenate(list(map(added_up, in_windows)))
    signatures["subjects"][:, 0] = [hash_of(each.form) for each in wordings]
    signatures["subjects"][:, 1] = [subjects.words_hash(each.setting) if each.setting else UNKNOWN for each in wordings]
    prompts = (subjects.of_prompt(each.prompt) for each in wordings)
    signatures["prompt"], signatures["questions"], signatures["letters"] = zip(*prompts, strict=True)
