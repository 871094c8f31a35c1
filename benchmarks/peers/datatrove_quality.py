"""Prints which texts each of datatrove's quality rules keeps, alone, under our name for it.

It takes a file of texts and, but for English, a file with one language's line of FineWeb 2's settings.
"""

import json
import math
import sys
from functools import cache
from pathlib import Path

from datatrove.data import Document
from datatrove.pipeline.filters import (
    C4QualityFilter,
    FineWebQualityFilter,
    GopherQualityFilter,
    GopherRepetitionFilter,
    fineweb_quality_filter,
    gopher_quality_filter,
    gopher_repetition_filter,
)
from datatrove.utils.text import split_into_words

# For each filter: our name, its attribute, and the value that turns that off.
_GOPHER = [
    ("min_words", "min_doc_words", None),
    ("max_words", "max_doc_words", None),
    ("min_word_length", "min_avg_word_length", None),
    ("max_word_length", "max_avg_word_length", None),
    ("max_hashes_per_word,max_ellipses_per_word", "max_symbol_word_ratio", None),
    ("max_bullet_lines", "max_bullet_lines_ratio", None),
    ("max_ellipsis_lines", "max_ellipsis_lines_ratio", None),
    ("min_words_with_letters", "max_non_alpha_words_ratio", None),
    ("min_stop_words", "min_stop_words", None),
]
_REPETITION = [
    ("max_repeated_paragraphs", "dup_para_frac", None),
    ("max_repeated_paragraph_characters", "dup_para_char_frac", None),
    ("max_repeated_lines", "dup_line_frac", None),
    ("max_repeated_line_characters", "dup_line_char_frac", None),
    ("max_top_{}_gram", "top_n_grams", ()),
    ("max_repeated_{}_grams", "dup_n_grams", ()),
]
_FINEWEB = [
    ("min_punctuated_lines", "line_punct_thr", 0),
    ("max_short_lines", "short_line_threshold", math.inf),
    ("max_duplicate_line_characters", "char_duplicates_ratio", math.inf),
    ("max_newlines_per_word", "new_line_ratio", math.inf),
]
_C4 = [
    ("max_lorem_ipsum", "filter_lorem_ipsum", False),
    ("max_curly_brackets", "filter_curly_bracket", False),
    ("min_sentences", "min_num_sentences", -1),
]


def _in_english() -> dict[str, tuple]:
    return {
        "gopher": (GopherQualityFilter(), _GOPHER),
        "repetition": (GopherRepetitionFilter(), _REPETITION),
        "fineweb": (FineWebQualityFilter(), _FINEWEB),
        "c4": (C4QualityFilter(filter_no_terminal_punct=False), _C4),
    }


def _as_in_fineweb_2(own: dict) -> dict[str, tuple]:
    def named(*keys: str) -> dict:
        return {key: own[key] for key in ("language", *keys)}

    words = named("max_avg_word_length", "min_avg_word_length", "max_non_alpha_words_ratio")
    repeats = named("dup_line_frac", "top_n_grams", "dup_n_grams")
    repeats |= dict.fromkeys(["dup_para_frac", "dup_line_char_frac", "dup_para_char_frac"], 0)
    lines = named("line_punct_thr", "new_line_ratio") | {"short_line_thr": 999, "char_duplicates_ratio": 0.1}
    return {
        "gopher": (GopherQualityFilter(stop_words=own["stopwords"], **words), _GOPHER),
        "repetition": (GopherRepetitionFilter(**repeats), _REPETITION),
        "fineweb": (FineWebQualityFilter(**lines), _FINEWEB),
    }


def main(file: str, settings: str = "") -> None:
    cached = cache(split_into_words)
    for module in (fineweb_quality_filter, gopher_quality_filter, gopher_repetition_filter):
        module.split_into_words = cached
    texts = [json.loads(line)["text"] for line in Path(file).read_text().splitlines()]

    def kept(rule: object) -> list[bool]:
        return [rule.filter(Document(text, "")) is True for text in texts]

    found: dict[str, dict] = {"sets": {}, "rules": {}, "lines": {}}
    filters = _as_in_fineweb_2(json.loads(Path(settings).read_text())) if settings else _in_english()
    for rule_set, (whole, rules) in filters.items():
        found["sets"][rule_set], given = kept(whole), dict(vars(whole))
        for name, attribute, _ in rules:
            value = given[attribute]
            parts = {name.format(each[0]): [each] for each in value} if "{}" in name else {name: value}
            for own_name, own_value in parts.items() if value else ():
                vars(whole).update({other: off for _, other, off in rules} | {attribute: own_value})
                found["rules"][f"{rule_set} {own_name}"] = kept(whole)
    for name, needs_an_end in {} if settings else {"original": True, "fineweb": False}.items():
        only_lines = {attribute: off for _, attribute, off in _C4}
        cleaner = C4QualityFilter(filter_no_terminal_punct=needs_an_end, **only_lines)
        documents = [Document(text, "") for text in texts]
        found["lines"][name] = [each.text for each in documents if cleaner.filter(each)]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
