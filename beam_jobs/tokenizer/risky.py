"""Finds, before they are encoded, the texts on which a fast engine may differ from the reference.

A sample cannot find a rare character. So each character is judged when it is first seen, by the known causes of a
difference, and then by trying it. Nothing here knows a tokenizer or an engine, so it holds for new ones too.
"""

import unicodedata
from collections.abc import Callable, Sequence
from itertools import compress

from beam_jobs.utf8 import ASCII, CharacterSearch, batches_of

SPACE_MARKER = "\u2581"  # SentencePiece writes a space as this, so an engine cannot tell the two apart
_OLD_UNICODE = unicodedata.ucd_3_2_0  # no library's tables are older, and normalisation is stable from here on

# Each shows whether a character is taken for a letter, a digit, a space or a mark, or has another case.
_CONTEXTS = ("{0}", "a{0}b A{0}Bc", "{0}'s '{0}e 'l{0}", "12{0}34 {0}.b", "  {0}  {0}{0}\n{0}\n", "e\u0301{0}\u0323")


def has_known_risk(character: str, *, is_normalised: bool) -> bool:
    """Returns whether two libraries may treat a character differently, although no trial shows it."""
    category = unicodedata.category(character)
    if character == SPACE_MARKER or category == "Cn":  # a newer Unicode may have made it a letter, a digit or a mark
        return True
    is_recent = _OLD_UNICODE.category(character) == "Cn"
    is_changed_by_normalising = category.startswith("M") or bool(unicodedata.decomposition(character))
    return is_normalised and is_recent and is_changed_by_normalising


def _needs_a_trial(character: str) -> bool:
    """Spares the trial for letters that have no case and have never changed: most of Chinese, Japanese and Korean."""
    is_plain_letter = unicodedata.category(character) == _OLD_UNICODE.category(character) == "Lo"
    return not is_plain_letter or unicodedata.decomposition(character) != ""


class RiskyCharacters:
    def __init__(self, agree: Callable[[list[str]], list[bool]], *, is_normalised: bool) -> None:
        """`agree` says, for each text, whether the engine and the reference give the same tokens."""
        self._agree = agree
        self._is_normalised = is_normalised
        self._search = CharacterSearch(self._are_risky)
        plain = list(map(chr, range(ASCII)))
        self._risky_ascii = list(compress(plain, self._are_risky(plain)))

    def texts_with_any(self, texts: Sequence[str]) -> set[int]:
        """Returns the numbers of the texts that hold a risky character."""
        found = {number for risky in self._risky_ascii for number, text in enumerate(texts) if risky in text}
        numbers = [number for number, text in enumerate(texts) if not text.isascii()]
        for batch in batches_of([texts[number] for number in numbers]):
            found.update(numbers[each] for each in self._search.texts_in(batch))
        return found

    def _are_risky(self, characters: list[str]) -> list[bool]:
        risky = {each for each in characters if has_known_risk(each, is_normalised=self._is_normalised)}
        tried = [each for each in characters if each not in risky and _needs_a_trial(each)]
        agreed = self._agree([context.format(character) for character in tried for context in _CONTEXTS])
        risky.update(tried[trial // len(_CONTEXTS)] for trial, agrees in enumerate(agreed) if not agrees)
        return [each in risky for each in characters]
