"""How each language is judged: as FineWeb 2 does, by the figures in `fineweb2.tsv`.

Where it has several scripts for a language, as for Serbian, the text's own script decides. Some rules are left out:

- Those on word length, in scripts without spaces and in Korean, even if the user gives a threshold.
- `max_short_lines`, but for languages such as Khmer, in which no other rule would drop a menu.
- Any that FineWeb 2 turns off, such as `min_punctuated_lines` in Thai and German.
- Those on word length, letters, stop words and punctuation, in a language that FineWeb 2 lacks.

`usage.rules_left_out` in `inspect --json` counts the records by language and rule.

Malayalam, Quechua and Telugu need no stop word, and a few other languages need only one. Outside English, stop words
count in any case, a hyphen does not part words, and blank lines are not newlines. A text in no language is judged as
English, so that junk escapes no rule. So is one that has English's stop words and none of its own language's.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import regex

from beam_jobs.curation.language.codes import ENGLISH, UNDETERMINED, code_of, table_rows
from beam_jobs.curation.language.detector import sample_of
from beam_jobs.curation.quality.rules import ENGLISH_THRESHOLDS, Thresholds

_OUTSIDE_ENGLISH = ENGLISH_THRESHOLDS | {"max_short_lines": None, "max_duplicate_line_characters": 0.1}
_WORD_LENGTH = {"min_word_length": None, "max_word_length": None}
_NEEDS_A_TABLE = _WORD_LENGTH | dict.fromkeys(["min_stop_words", "min_words_with_letters", "min_punctuated_lines"])
_SYLLABIC = ("Hani", "Jpan", "Hang")  # Korean has spaces, but FineWeb 2 cuts between them too
_UNSPACED = (*_SYLLABIC, "Thai", "Laoo", "Tibt", "Mymr", "Khmr")
_NEWLINES_OF_A_MENU = 0.2  # for each word. Where no other rule would drop one, that on short lines stays.
# A hundred words of plain prose in these seldom have two of FineWeb 2's stop words, or even one.
_FEWER_STOP_WORDS = dict.fromkeys(["crh", "gn", "sn", "ta", "tt", "zu"], 1) | dict.fromkeys(["ml", "qu", "te"])
_LATIN, _WEIGHT_OF_LATIN = "Latn", 0.25  # names, addresses and code are in it on pages in any script


@dataclass(frozen=True, eq=False)
class Norms:
    """What is usual in one language and script."""

    language: str
    thresholds: Thresholds
    stop_words: tuple[str, ...] | None = None  # None for English's
    script: str = _LATIN

    @property
    def is_unspaced(self) -> bool:
        return self.script in _UNSPACED

    @property
    def unknown_measures(self) -> list[str]:
        return ["word_length"] * self.is_unspaced + ["stop_words"] * (self.stop_words == ())


IN_ENGLISH = Norms(ENGLISH, ENGLISH_THRESHOLDS)


def norms_of(language: str, text: str = "") -> Norms:
    """The text decides between a language's scripts. One in no language is held to English's rules."""
    scripts = _in_each_script(language)
    if len(scripts) == 1:
        return scripts[0]
    sample = sample_of(text, 48)
    return max(scripts, key=lambda norms: _share_in(norms.script, sample))


def has_norms(code: str) -> bool:
    return code == ENGLISH or any(row[0] == code for row in _table())


def _share_in(script: str, text: str) -> float:
    return sum(map(len, _letters_of(script).findall(text))) * (_WEIGHT_OF_LATIN if script == _LATIN else 1)


@cache
def _letters_of(script: str) -> regex.Pattern[str]:
    return regex.compile(rf"\p{{Script={script}}}+")


@lru_cache(4096)
def _in_each_script(language: str) -> list[Norms]:
    code = code_of(language)
    if code in (ENGLISH, UNDETERMINED, ""):
        return [IN_ENGLISH]
    (_, _, *rules, _), *rows = _table()
    found = []
    for _, script, *limits, stop_words in (row for row in rows if row[0] == code):
        own = {rule: float(limit) if limit else None for rule, limit in zip(rules, limits, strict=True)}
        thresholds = _OUTSIDE_ENGLISH | own | (_WORD_LENGTH if script in _UNSPACED else {})
        thresholds["min_stop_words"] = _FEWER_STOP_WORDS.get(code, thresholds["min_stop_words"])
        if not own["min_punctuated_lines"] and (own["max_newlines_per_word"] or 1) >= _NEWLINES_OF_A_MENU:
            thresholds["max_short_lines"] = None if script in _SYLLABIC else ENGLISH_THRESHOLDS["max_short_lines"]
        # An elided word, as French's l', is cut before its apostrophe.
        found.append(Norms(code, thresholds, tuple(word.rstrip("'’") for word in stop_words.split()), script))
    return found or [Norms(code, _OUTSIDE_ENGLISH | _NEEDS_A_TABLE, ())]


@cache
def _table() -> list[list[str]]:
    return table_rows(__package__, "fineweb2.tsv")
