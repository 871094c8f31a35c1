"""Finds the test items that texts hold."""

from collections.abc import Sequence

from beam_jobs.curation.decontamination.evidence import Item, plain_letters
from beam_jobs.curation.decontamination.passages import PassageFinder
from beam_jobs.curation.decontamination.short_questions import ShortQuestionFinder
from shard_format.arithmetic import groups
from shard_format.tables.attachments import Hit

_CHARACTERS_AT_ONCE = 1 << 20


class Detector:
    def __init__(self, items: list[Item], threshold: float) -> None:
        has_passages = any(item.questions or item.passages for item in items)
        self._passages = PassageFinder(items, threshold) if has_passages else None
        self._short_questions = ShortQuestionFinder(items)

    def hits(self, texts: Sequence[str]) -> dict[int, tuple[Hit, ...]]:
        """Returns the items that each contaminated text holds, by the text's number."""
        found = {}
        done = 0
        for group in groups(texts, _CHARACTERS_AT_ONCE):
            letters = plain_letters(group)
            by_passages = self._passages.hits(letters) if self._passages else {}
            for number, own in enumerate(letters):
                if hits := {*by_passages.get(number, ()), *self._short_questions.hits(own)}:
                    found[done + number] = tuple(sorted(hits))
            done += len(group)
        return found
