"""The quality rules. `make bench ROWS=quality` measures their agreement with datatrove on real text."""

import random
from collections import Counter

import pytest

from beam_jobs.curation.quality.english_words import EnglishWords
from beam_jobs.curation.quality.measures import repeated_characters
from beam_jobs.curation.quality.stage import RULES, Quality
from shard_format import UsageError
from tests.curation.helpers import drops, kept_ids, numbered, prose, verdicts
from tests.fixtures import chat, summary, write_jsonl

LINES = [prose(seed, 16) for seed in range(10)]
BREAKS = {
    "min_words": prose(0, 48),
    "max_words": prose(0, 100_008),
    "min_word_length": "to be " * 40,
    "max_word_length": prose(0).replace(" ", "extraordinarily "),
    "max_hashes_per_word": prose(0) + " #tag" * 15,
    "max_ellipses_per_word": prose(0).replace(".", "...") + " so… and",
    "max_bullet_lines": "\n".join(f"  • {line}" for line in LINES),
    "max_ellipsis_lines": "\n".join(LINES[:6] + [f"{line}.. " for line in LINES[6:]]),
    "min_words_with_letters": prose(0) + " 1234" * 12,
    "min_stop_words": prose(0).replace(" the ", " The "),
    "max_repeated_paragraphs": "\n\n".join([prose(0), "Hi", "Hi"]),
    "max_repeated_paragraph_characters": "\n\n".join([*LINES[:3], prose(20), prose(20)]),
    "max_repeated_lines": "\n".join([prose(0), "Hi", "Hi"]),
    "max_repeated_line_characters": "\n".join([*LINES[:3], prose(20), prose(20)]),
    "max_top_2_gram": prose(0) + "".join(f" water wheel {n}" for n in range(20)),
    "max_repeated_5_grams": f"{prose(0)} {prose(1, 32)} And {prose(1, 32)}",
    "min_punctuated_lines": "\n".join(line[:-1] for line in LINES),
    "max_short_lines": "\n".join([prose(0), "One.", "Two.", "Three."]),
    "max_duplicate_line_characters": "\n".join([*LINES, LINES[0]]),
    "max_newlines_per_word": ("\n" * 8).join(LINES),
}


def good(seed):
    return prose(seed) + " That is the end."


@pytest.mark.parametrize("name", BREAKS)
def test_each_rule_drops_what_it_is_for_unless_it_is_turned_off(name):
    (rule_set,) = (key for key, rules in RULES.items() if name in [rule.name for rule in rules])
    texts = [good(0), BREAKS[name], good(1).replace(". ", ".\r\n")]
    assert verdicts(Quality(quality=[rule_set]), texts) == [None, f"{rule_set} {name}", None]
    assert f"{rule_set} {name}" not in verdicts(Quality(quality=[rule_set], quality_thresholds={name: None}), texts)


def test_words_are_cut_as_the_rules_expect():
    expected = ["It", "'s", "(", "well", "-", "known", ")", "...", "3.14", ",", "https://a.org/b-c", "--", "x"]
    found = EnglishWords(["", "It's (well-known)... 3.14, https://a.org/b-c -- x"])
    assert found.bounds.tolist() == [0, 0, len(expected)]
    assert found.lengths.tolist() == list(map(len, expected))


def test_the_commonest_grams_are_those_that_a_counter_finds():
    rng = random.Random(0)
    texts = [rng.choices(["a", "bb", "ccc", "dddd"], k=rng.randrange(40)) for _ in range(200)]
    found = repeated_characters(EnglishWords([" ".join(text) for text in texts]))
    for size in (2, 3, 4):
        grams = [Counter(" ".join(text[at : at + size]) for at in range(len(text) - size + 1)) for text in texts]
        assert found[size].tolist() == [sum(len(gram) * n for gram, n in each.most_common(1)) for each in grams]


def test_a_job_counts_each_rule_takes_thresholds_and_names_a_file_that_is_not_english(mill, tmp_path):
    write_jsonl(
        tmp_path / "en.jsonl",
        numbered([*map(good, range(30)), "That is the shortest of them.", BREAKS["max_short_lines"]]),
    )
    write_jsonl(tmp_path / "zh.jsonl", numbered(f"水车转动，第{n}次。" * 30 for n in range(8)))
    figures = summary(mill(tmp_path, quality="fineweb,gopher", block_bytes=2000))
    assert figures["dropped"] == {"quality: gopher min_words": 9, "quality: fineweb max_short_lines": 1}
    (warning,) = figures["warnings"]
    assert "zh.jsonl" in warning and "en.jsonl" not in warning and "English" in warning
    dataset = mill(tmp_path / "en.jsonl", quality="gopher", quality_thresholds='{"min_words": 5}', id_column="id")
    assert kept_ids(dataset) == list(range(32))


def test_a_chat_is_judged_without_its_system_turn(mill):
    system = {"role": "system", "content": good(0)}
    chats = [{"messages": [system, *chat("Why?", answer)["messages"]]} for answer in ("So.", good(1))]
    dataset = mill(numbered(chats), task="sft", quality="gopher", max_target_length=2048)
    assert [(drop["record"], drop["detail"]) for drop in drops(dataset)] == [(1, "2, and the limit is 50")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quality": "c4"}, "'gopher', 'repetition' or 'fineweb'"),
        ({"quality": "gopher", "quality_thresholds": {"min_word": 3}}, "Did you mean `min_words`"),
        ({"quality": "gopher", "quality_thresholds": {"max_short_lines": 1}}, "no chosen rule"),
        ({"quality_thresholds": {"min_words": 3}}, "needs --quality"),
        ({"dedup": "exact", "dedup_threshold": 0.9}, "needs --dedup near"),
    ],
)
def test_bad_settings_are_refused(mill, settings, message):
    with pytest.raises(UsageError, match=message):
        mill(["mill"], **settings)


@pytest.mark.parametrize("between", ["\n \n", "\r\n\r\n", "\n\t\n \n"])
def test_blank_lines_are_no_repeats(between):
    paragraphs = [prose(seed, 24) for seed in range(8)]
    distinct, repeated = verdicts(Quality(quality="repetition"), map(between.join, (paragraphs, paragraphs[:2] * 4)))
    assert distinct is None and repeated
