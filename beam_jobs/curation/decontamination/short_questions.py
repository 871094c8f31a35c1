"""Finds a short question by the choices or answers that stand next to it, in any order and with any labels."""

from collections import defaultdict
from collections.abc import Iterator

from ahocorasick_rs import BytesAhoCorasick

from beam_jobs.curation.decontamination.evidence import Item, ShortQuestion
from shard_format.tables.attachments import Hit

_GAP = 16  # letters between two of an item's texts, such as `Answer choices: A.`
_GAP_AFTER_A_QUESTION_MARK = 32
_GAP_BEFORE_CHOICES = 64  # of which two must then follow


class ShortQuestionFinder:
    def __init__(self, items: list[Item]) -> None:
        by_anchor = defaultdict(list)
        for item in items:
            for question in item.short_questions:
                for anchor in question.anchors:
                    by_anchor[anchor].append((question, item.hit))
        self._questions = list(by_anchor.values())
        self._anchors = BytesAhoCorasick(list(by_anchor)) if by_anchor else None

    def hits(self, letters: bytes) -> Iterator[Hit]:
        for anchor, start, stop in self._anchors.find_matches_as_indexes(letters, True) if self._anchors else ():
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
    after = _in_a_row(
        letters[stop : stop + reach], question.neighbours, _GAP_AFTER_A_QUESTION_MARK if question.is_asked else _GAP
    )
    if len(choices := _in_a_row(letters[stop : stop + reach], question.neighbours, _GAP_BEFORE_CHOICES)) > 1:
        after = choices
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
