"""Finds the test items that texts hold: by their passages, or by a short question.

A short question is found by the choices or answers that stand next to it, in any order and with any labels.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from beam_jobs.curation.decontamination.anchors import Anchors
from beam_jobs.curation.decontamination.evidence import Item, ShortQuestion, without_markup
from beam_jobs.curation.decontamination.letters import letters_of
from beam_jobs.curation.decontamination.passages import PassageFinder
from shard_format.arithmetic import groups
from shard_format.tables.attachments import Hit

_CHARACTERS_AT_ONCE = 1 << 20
_GAP = 16  # letters between two of an item's texts, such as `Answer choices: A.`
_GAP_AFTER_A_QUESTION_MARK = 32
_GAP_BEFORE_CHOICES = 64  # of which two must then follow


class Detector:
    def __init__(self, items: list[Item], threshold: float) -> None:
        has_passages = any(item.questions or item.passages for item in items)
        self._passages = PassageFinder(items, threshold) if has_passages else None
        by_anchor = defaultdict(list)
        for item in items:
            for question in item.short_questions:
                for anchor in question.anchors:
                    by_anchor[anchor].append((question, item.hit))
        self._questions = list(by_anchor.values())
        self._anchors = Anchors(list(by_anchor)) if by_anchor else None

    def hits(self, texts: Sequence[str]) -> dict[int, tuple[Hit, ...]]:
        """Returns the items that each contaminated text holds, by the text's number."""
        found = {}
        done = 0
        for group in groups(texts, _CHARACTERS_AT_ONCE):
            letters = letters_of(list(map(without_markup, group)))
            by_passages = self._passages.hits(letters) if self._passages else {}
            for number, own in enumerate(letters):
                if hits := {*by_passages.get(number, ()), *self._by_short_questions(own)}:
                    found[done + number] = tuple(sorted(hits))
            done += len(group)
        return found

    def _by_short_questions(self, letters: bytes) -> Iterator[Hit]:
        if not self._anchors:
            return
        for anchor, start, stop in self._anchors.find(letters):
            for question, hit in self._questions[anchor]:
                is_the_question = question.letters in question.anchors
                reach = 0 if is_the_question else len(question.letters) + _reach(question)
                place = letters.find(question.letters, max(0, start - reach), stop + reach)
                while place >= 0 and not _has_its_neighbours(letters, place, question):
                    place = letters.find(question.letters, place + 1, stop + reach)
                if place >= 0:
                    yield hit


def _reach(question: ShortQuestion) -> int:
    return _GAP_BEFORE_CHOICES + sum(len(each) + _GAP for each in question.neighbours)


def _has_its_neighbours(letters: bytes, place: int, question: ShortQuestion) -> bool:
    """An instruction or a passage may come before it, which is the same search backwards."""
    stop, reach = place + len(question.letters), _reach(question)
    following = letters[stop : stop + reach]
    after = _in_a_row(following, question.neighbours, _GAP_BEFORE_CHOICES)
    if len(after) < 2:
        after = _in_a_row(following, question.neighbours, _GAP_AFTER_A_QUESTION_MARK if question.is_asked else _GAP)
    others = [each[::-1] for each in question.neighbours if each not in after]
    before = _in_a_row(letters[max(0, place - reach) : place][::-1], others, _GAP)
    return sum(map(len, after + before)) >= question.needed


def _in_a_row(letters: bytes, wanted: list[bytes], first_gap: int) -> list[bytes]:
    """Returns those that follow each other from the start. Of two in one place it takes the first, which is longer."""
    found: list[bytes] = []
    place, gap = 0, first_gap
    while True:
        starts = ((letters.find(each, place, place + gap + len(each)), each) for each in wanted if each not in found)
        nearest = min((each for each in starts if each[0] >= 0), key=lambda each: each[0], default=None)
        if nearest is None:
            return found
        found.append(nearest[1])
        place, gap = nearest[0] + len(nearest[1]), _GAP
