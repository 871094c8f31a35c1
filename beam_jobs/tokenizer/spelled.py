"""Special tokens that a document spells. A trusted one becomes that token; any other stays text, and is counted."""

from collections import Counter
from itertools import chain

from ahocorasick_rs import AhoCorasick, MatchKind

from beam_jobs.tokenizer.reference import Reference, alias
from shard_format.tally import Group, Tally


class SpelledTokens:
    def __init__(self, reference: Reference, trust_tokens: tuple[str, ...]) -> None:
        self._trusted = {text: alias(reference.markers[text]) for text in reference.trusted(trust_tokens)}
        self._finder = AhoCorasick(list(reference.markers), MatchKind.LeftmostLongest, store_patterns=True)

    def resolve(self, texts: list[str], tally: Tally) -> list[str]:
        """Returns the texts with the trusted tokens as their aliases."""
        found = Counter(chain.from_iterable(map(self._finder.find_matches_as_strings, texts)))
        for token in found.keys() - self._trusted.keys():
            tally.add(Group.AS_TEXT, token, found[token])
        return texts if found.keys().isdisjoint(self._trusted) else self.with_aliases(texts)

    def with_aliases(self, texts: list[str]) -> list[str]:
        """As `resolve`, for parts of texts that have been counted."""
        return list(map(self._with_aliases, texts)) if self._trusted else texts

    def _with_aliases(self, text: str) -> str:
        parts: list[str] = []
        place = 0
        for _, start, stop in self._finder.find_matches_as_indexes(text):
            parts += (text[place:start], self._trusted.get(text[start:stop], text[start:stop]))
            place = stop
        return "".join(parts) + text[place:]


class WholeTokens:
    """Tokens that a text may spell, and that no cut may fall inside."""

    def __init__(self, tokens: list[str]) -> None:
        self._finder = AhoCorasick(tokens, MatchKind.LeftmostLongest)
        self._longest = max(map(len, tokens), default=0)

    def snap(self, text: str, places: list[int]) -> list[int]:
        """Moves each place that is inside a token to that token's start."""
        return [self._snapped(text, place) for place in places]

    def _snapped(self, text: str, place: int) -> int:
        first = max(0, place - self._longest)
        around = text[first : place + self._longest]
        for _, start, stop in self._finder.find_matches_as_indexes(around):
            if start < place - first < stop:
                return first + start
        return place
