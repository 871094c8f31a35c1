"""The rules of C4 (Raffel et al., 2020), Gopher (Rae et al., 2021) and FineWeb (Penedo et al., 2024).

Each is `min_` or `max_` and the name of a measure, with datatrove's threshold for English. A rule's name is stored in
each drop's reason, so never change one.

Most measures are what their names say. Of the others:

- `words` counts those that are not only punctuation, but in `words_with_letters` a mark counts as a word.
- `stop_words` is how many of the language's it has: in English the, be, to, of, and, that, have and with.
- `sentences` takes each line for at least one. With the default `c4_lines`, a page of ten times as many words as
  `min_sentences` passes with fewer.
- `short_lines` have 30 characters or fewer, and `ellipsis_lines` end in `...`.
- `top_N_gram` is the share of characters in the commonest run of N words, and `repeated_N_grams` the share in runs that
  came before.
"""

from collections.abc import Mapping
from enum import StrEnum


class RuleSet(StrEnum):
    C4 = "c4"
    GOPHER = "gopher"
    REPETITION = "repetition"
    FINEWEB = "fineweb"


class LineRule(StrEnum):
    """Which lines `c4` removes."""

    MENUS = "menus"
    ORIGINAL = "original"
    FINEWEB = "fineweb"


RULES: dict[RuleSet, dict[str, float]] = {
    RuleSet.C4: {"max_lorem_ipsum": 0, "max_curly_brackets": 0, "min_sentences": 5},
    RuleSet.GOPHER: {
        "min_words": 50,
        "max_words": 100_000,
        "min_word_length": 3,
        "max_word_length": 10,
        "max_hashes_per_word": 0.1,
        "max_ellipses_per_word": 0.1,
        "max_bullet_lines": 0.9,
        "max_ellipsis_lines": 0.3,
        "min_words_with_letters": 0.8,
        "min_stop_words": 2,
    },
    RuleSet.REPETITION: {
        "max_repeated_paragraphs": 0.3,
        "max_repeated_paragraph_characters": 0.2,
        "max_repeated_lines": 0.3,
        "max_repeated_line_characters": 0.2,
        **{f"max_top_{n}_gram": limit for n, limit in enumerate([0.2, 0.18, 0.16], 2)},
        **{f"max_repeated_{n}_grams": limit for n, limit in enumerate([0.15, 0.14, 0.13, 0.12, 0.11, 0.1], 5)},
    },
    RuleSet.FINEWEB: {
        "min_punctuated_lines": 0.12,
        "max_short_lines": 0.67,
        "max_duplicate_line_characters": 0.01,
        "max_newlines_per_word": 0.3,
    },
}
Thresholds = Mapping[str, float | None]  # by the rule. None turns it off.
ENGLISH_THRESHOLDS = {rule: limit for rules in RULES.values() for rule, limit in rules.items()}

# What --quality-thresholds may say about `c4`, beside its rules.
LINE_RULE, MENU_LINES = "c4_lines", "max_menu_lines"

REMOVED_SHARE = "boilerplate"  # the one measure that no rule tests
_COUNTS = ("words", "stop_words", "sentences", "curly_brackets", "lorem_ipsum")


def measure_of(rule: str) -> str:
    return rule.partition("_")[2]


def is_a_minimum(rule: str) -> bool:
    return rule.startswith("min_")


MEASURES = {name: int if name in _COUNTS else float for name in [*map(measure_of, ENGLISH_THRESHOLDS), REMOVED_SHARE]}
