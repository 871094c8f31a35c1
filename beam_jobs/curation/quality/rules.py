"""The quality rules of Gopher (Rae et al., 2021) and FineWeb (Penedo et al., 2024), at datatrove's thresholds."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from beam_jobs.curation.quality.measures import Measures
from beam_jobs.curation.text.characters import CHARACTERS_AT_ONCE
from beam_jobs.recipe.choices import RuleSet
from beam_jobs.tokenizer.reference import groups
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.reasons import Stage

_CHARACTERS_JUDGED = 1 << 21  # of a text, to bound the memory


@dataclass(frozen=True)
class Rule:
    name: str  # it starts with min_ or max_. It is stored in each drop's reason, so never change one.
    limit: float
    measure: Callable[[Measures], Array]

    def is_broken(self, values: Array) -> Array:
        return values < self.limit if self.name.startswith("min_") else values > self.limit


def _gram_rules(name: str, limits: dict[int, float]) -> list[Rule]:
    return [Rule(name.format(n), limit, partial(Measures.repeated_grams, size=n)) for n, limit in limits.items()]


RULES = {
    RuleSet.GOPHER: [
        Rule("min_words", 50, Measures.words),
        Rule("max_words", 100_000, Measures.words),
        Rule("min_word_length", 3, Measures.word_length),
        Rule("max_word_length", 10, Measures.word_length),
        Rule("max_hashes_per_word", 0.1, Measures.hashes_per_word),
        Rule("max_ellipses_per_word", 0.1, Measures.ellipses_per_word),
        Rule("max_bullet_lines", 0.9, Measures.bullet_lines),
        Rule("max_ellipsis_lines", 0.3, Measures.ellipsis_lines),
        Rule("min_words_with_letters", 0.8, Measures.words_with_letters),
        Rule("min_stop_words", 2, Measures.stop_words),
    ],
    RuleSet.REPETITION: [
        Rule("max_repeated_paragraphs", 0.3, Measures.repeated_paragraphs),
        Rule("max_repeated_paragraph_characters", 0.2, Measures.repeated_paragraph_characters),
        Rule("max_repeated_lines", 0.3, Measures.repeated_lines),
        Rule("max_repeated_line_characters", 0.2, Measures.repeated_line_characters),
        *_gram_rules("max_top_{}_gram", {2: 0.2, 3: 0.18, 4: 0.16}),
        *_gram_rules("max_repeated_{}_grams", {5: 0.15, 6: 0.14, 7: 0.13, 8: 0.12, 9: 0.11, 10: 0.1}),
    ],
    RuleSet.FINEWEB: [
        Rule("min_punctuated_lines", 0.12, Measures.punctuated_lines),
        Rule("max_short_lines", 0.67, Measures.short_lines),
        Rule("max_duplicate_line_characters", 0.01, Measures.repeated_text_line_characters),
        Rule("max_newlines_per_word", 0.3, Measures.newlines_per_word),
    ],
}


class Failure(NamedTuple):
    reason: str
    detail: str


class QualityRules:
    def __init__(self, rule_sets: Sequence[RuleSet], thresholds: Mapping[str, float | None]) -> None:
        """A threshold of None turns its rule off. Raises `UsageError` for one that no chosen rule has."""
        _check_names(thresholds, [rule.name for name in rule_sets for rule in RULES[name]])
        self._rules: dict[RuleSet, list[Rule]] = {name: [] for name in rule_sets}
        for name, rules in self._rules.items():
            for rule in RULES[name]:
                if (limit := thresholds.get(rule.name, rule.limit)) is not None:
                    rules.append(replace(rule, limit=limit))

    def failures(self, texts: Sequence[str]) -> dict[int, Failure]:
        """Returns the first rule that each failing text breaks, by the text's number."""
        found: dict[int, Failure] = {}
        for rule_set in self._rules:
            left = [number for number in range(len(texts)) if number not in found]
            done = 0
            for group in groups([texts[number][:_CHARACTERS_JUDGED] for number in left], CHARACTERS_AT_ONCE):
                found |= {left[done + place]: failure for place, failure in self._judge(rule_set, group).items()}
                done += len(group)
        return found

    def _judge(self, rule_set: RuleSet, texts: list[str]) -> dict[int, Failure]:
        measures = Measures(texts)
        found = {}
        is_left = np.ones(len(texts), bool)
        for rule in self._rules[rule_set]:
            if not is_left.any():
                break
            values = rule.measure(measures)
            failing = np.flatnonzero(rule.is_broken(values) & is_left)
            is_left[failing] = False
            reason = Stage.QUALITY.reason(f"{rule_set} {rule.name}")
            for place, value in zip(failing.tolist(), values[failing].tolist(), strict=True):
                found[place] = Failure(reason, f"{round(value, 3):g}, and the limit is {rule.limit:g}")
        return found


def _check_names(thresholds: Mapping[str, object], known: list[str]) -> None:
    for name in sorted(thresholds.keys() - set(known)):
        similar = difflib.get_close_matches(name, known, 1)
        hint = f" Did you mean `{similar[0]}`?" if similar else ""
        raise UsageError(
            f"--quality-thresholds: no chosen rule is called `{name}`.{hint} They are: {', '.join(known)}."
        )
