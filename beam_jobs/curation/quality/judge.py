"""Applies the quality rules to a block's documents, those of one language at a time.

A document is counted under the first rule that it breaks. A chat is judged by its turns, without the system turn. A
dataset that began with 0.2 goes on judging everything as English.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from beam_jobs.bad_records import Dropped
from beam_jobs.curation.characters import CHARACTERS_AT_ONCE
from beam_jobs.curation.language.detector import note_languages
from beam_jobs.curation.quality import measures
from beam_jobs.curation.quality.boilerplate import MAX_MENU_LINES, WORDS_OF_PROSE, lorem_ipsums, without_boilerplate
from beam_jobs.curation.quality.languages import IN_ENGLISH, Norms, norms_of
from beam_jobs.curation.quality.rules import (
    ENGLISH_THRESHOLDS,
    LINE_RULE,
    MEASURES,
    MENU_LINES,
    REMOVED_SHARE,
    RULES,
    LineRule,
    RuleSet,
    is_a_minimum,
    measure_of,
)
from beam_jobs.document import LANGUAGE, Document
from shard_format.arithmetic import Array, groups
from shard_format.tally import Group, Tally

_CHARACTERS_JUDGED = 1 << 21  # of a text, to bound the memory
_NAMES = (*measures.NAMES, "lorem_ipsum", REMOVED_SHARE)
_COLUMN = {name: number for number, name in enumerate(_NAMES)}


class Standard(NamedTuple):
    """The rules that are on for one language, in the order in which they are tried."""

    rules: list[tuple[RuleSet, str, float]]
    left_out: list[str]
    line_rule: LineRule
    max_menu_lines: float | None

    @classmethod
    def of(cls, norms: Norms, rule_sets: Sequence[RuleSet], given: Mapping[str, Any]) -> "Standard":
        """`given` are the user's thresholds."""
        given = {**given, **given.get(norms.language, {})}
        rules, left_out = [], []
        for rule_set, rule in [(each, rule) for each in rule_sets for rule in RULES[each]]:
            limit = given.get(rule, norms.thresholds[rule])
            if limit is not None and measure_of(rule) not in norms.unknown_measures:
                rules.append((rule_set, rule, limit))
            elif limit is not None or rule not in given:
                left_out.append(rule)
        line_rule = LineRule(given.get(LINE_RULE, LineRule.MENUS))
        return cls(rules, left_out, line_rule, given.get(MENU_LINES, MAX_MENU_LINES))


class _Page(NamedTuple):
    document: Document
    text: str  # what is judged
    removed_share: float


class Judge:
    def __init__(
        self, standard_of: Callable[[Norms], Standard], wanted: Sequence[str], *, cleans: bool, by_language: bool
    ) -> None:
        self._standard_of = lru_cache(4096)(standard_of)
        self._wanted, self._cleans, self._by_language = wanted, cleans, by_language

    def __call__(self, documents: list[Document]) -> Tally:
        if self._by_language:
            note_languages(documents)
        by_norms: dict[Norms, list[Document]] = defaultdict(list)
        for each in documents:
            by_norms[norms_of(each.measures[LANGUAGE], each.text) if self._by_language else IN_ENGLISH].append(each)
        tally, english = Tally(), self._pages(by_norms.pop(IN_ENGLISH, []), IN_ENGLISH)
        for norms, own in by_norms.items():
            english += self._judge(self._pages(own, norms), norms, tally)
        self._judge(english, IN_ENGLISH, tally)
        return tally

    def _pages(self, documents: list[Document], norms: Norms) -> list[_Page]:
        texts = cleaned = [document.text for document in documents]
        if self._cleans or REMOVED_SHARE in self._wanted:
            standard = self._standard_of(norms)
            cleaned = without_boilerplate(texts, standard.line_rule, standard.max_menu_lines)
        pages = []
        for document, text, left in zip(documents, texts, cleaned, strict=True):
            removed_share = 1 - len(left) / len(text) if text else 0.0
            if self._cleans and left != text:
                document.text = text = left
            pages.append(_Page(document, text[:_CHARACTERS_JUDGED], removed_share))
        return pages

    def _judge(self, pages: list[_Page], norms: Norms, tally: Tally) -> list[_Page]:
        """Leaves, and returns, those that have English's stop words and not their own: they were mistaken."""
        if not pages:
            return []
        values, standard = self._measured(pages, norms), self._standard_of(norms)
        enough = ENGLISH_THRESHOLDS["min_stop_words"]
        is_english = (values[:, _COLUMN["stop_words"]] < enough) & (values[:, _COLUMN["english_stop_words"]] >= enough)
        english = [pages[number] for number in np.flatnonzero(is_english)]
        documents = [pages[number].document for number in np.flatnonzero(~is_english).tolist()]
        values = values[~is_english]
        if self._wanted:
            self._note(documents, values)
        _drop(documents, values, standard)
        if standard.left_out and documents:
            tally.add(Group.RULES_LEFT_OUT, f"{norms.language}: {', '.join(standard.left_out)}", len(documents))
        return english

    def _measured(self, pages: list[_Page], norms: Norms) -> Array:
        texts, vocabulary = [page.text for page in pages], _vocabulary_of(norms.stop_words)
        values = np.zeros((len(pages), len(_NAMES)))
        parts = [measures.measured(group, vocabulary) for group in groups(texts, CHARACTERS_AT_ONCE)]
        values[:, : len(measures.NAMES)] = np.concatenate(parts)
        values[:, _COLUMN[REMOVED_SHARE]] = [page.removed_share for page in pages]
        if self._cleans or "lorem_ipsum" in self._wanted:
            values[:, _COLUMN["lorem_ipsum"]] = lorem_ipsums(texts)
        if norms.is_unspaced:
            values[:, _COLUMN["stop_words"]] = [sum(map(text.__contains__, norms.stop_words or ())) for text in texts]
        values[:, [_COLUMN[name] for name in norms.unknown_measures]] = np.nan  # which breaks no rule
        return values

    def _note(self, documents: list[Document], values: Array) -> None:
        columns = []
        for name in self._wanted:
            own = values[:, _COLUMN[name]]
            columns.append([None] * len(own) if np.isnan(own).any() else own.astype(MEASURES[name]).tolist())
        for document, row in zip(documents, zip(*columns, strict=True), strict=True):
            document.measure(dict(zip(self._wanted, row, strict=True)))


_vocabulary_of = lru_cache(256)(measures.Vocabulary.of)


def _drop(documents: list[Document], values: Array, standard: Standard) -> None:
    """Drops each document under the first rule that it breaks."""
    is_left = np.ones(len(documents), bool)
    for rule_set, rule, limit in standard.rules:
        own = values[:, _COLUMN[measure_of(rule)]]
        is_broken = is_left & (own < limit if is_a_minimum(rule) else own > limit)
        if rule == "min_sentences" and standard.line_rule is LineRule.MENUS:  # sentences may be long, or have no ends
            is_broken &= values[:, _COLUMN["words"]] < limit * WORDS_OF_PROSE
        for number in np.flatnonzero(is_broken).tolist():
            detail = f"{round(own[number].item(), 3):g}, and the limit is {limit:g}"
            documents[number].problem = Dropped(f"{rule_set} {rule}", detail)
        is_left &= ~is_broken
