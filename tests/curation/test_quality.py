"""The quality rules. `make bench ROWS=quality` measures their agreement with datatrove on real text."""

import pytest

from beam_jobs.curation.quality.rules import MEASURES, RULES
from beam_jobs.curation.quality.stage import Quality
from beam_jobs.document import LANGUAGE, Text
from beam_jobs.stage import Limits
from shard_format import UsageError
from shard_format.rules import QUALITY_BY_LANGUAGE, Rules
from shard_format.snapshot import Snapshot
from tests.curation.helpers import (
    as_documents,
    creating_under_english_rules,
    drops,
    kept_ids,
    numbered,
    prose,
    verdicts,
)
from tests.curation.languages import MENUS, TEXTS
from tests.fixtures import chat, summary, write_jsonl
from tokenmill.views.usage import usage_lines

THREE_SETS = "gopher,repetition,fineweb"
BY_LANGUAGE = Rules(False, True, False, quality_rule=QUALITY_BY_LANGUAGE)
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
    (rule_set,) = (key for key, rules in RULES.items() if name in rules)
    texts = [good(0), BREAKS[name], good(1).replace(". ", ".\r\n")]
    assert verdicts(Quality(quality=[rule_set]), texts) == [None, f"{rule_set} {name}", None]
    assert f"{rule_set} {name}" not in verdicts(Quality(quality=[rule_set], quality_thresholds={name: None}), texts)


def test_a_job_counts_each_rule_takes_thresholds_and_names_a_file_that_is_not_prose(mill, tmp_path):
    write_jsonl(
        tmp_path / "en.jsonl",
        numbered([*map(good, range(30)), "That is the shortest of them.", BREAKS["max_short_lines"]]),
    )
    write_jsonl(tmp_path / "code.jsonl", numbered(f"turns = {n} * wheel" for n in range(8)))
    figures = summary(mill(tmp_path, quality="fineweb,gopher", block_bytes=2000))
    assert figures["dropped"] == {"quality: gopher min_words": 9, "quality: fineweb max_short_lines": 1}
    (warning,) = figures["warnings"]
    assert "code.jsonl" in warning and "en.jsonl" not in warning and "prose" in warning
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
        ({"quality": "c5"}, "'c4', 'gopher', 'repetition' or 'fineweb'"),
        ({"quality": "gopher", "quality_thresholds": {"min_words": "many"}}, "must be a finite number"),
        ({"quality": "gopher", "quality_thresholds": {"zh": {"min_word": 3}}}, "Did you mean `min_words`"),
        ({"quality": "gopher", "quality_thresholds": {"zh": {"ja": {}}}}, "must be a finite number"),
        ({"quality": "gopher", "quality_thresholds": {"min_words": {"zh": 3}}}, "not a language|no chosen rule"),
        ({"quality": "gopher", "quality_thresholds": {"xx": {"min_words": 3}}}, "not a language"),
        ({"quality": "gopher", "quality_thresholds": {"xxx": {"min_words": 3}}}, "not a language"),
        ({"quality": "gopher", "quality_thresholds": {"und": {"min_words": 3}}}, "judged as English"),
        ({"quality": "gopher", "quality_thresholds": {"c4_lines": "fineweb"}}, "no chosen rule"),
        ({"quality": "c4", "quality_thresholds": {"c4_lines": "all"}}, "one of menus, original, fineweb"),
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


@pytest.mark.parametrize("name", TEXTS)
def test_prose_is_kept_in_each_language_and_its_junk_is_not(name):
    text = TEXTS[name]
    first, *others = text.split("\n")
    assert verdicts(Quality(quality=f"c4,{THREE_SETS}"), [text, text.replace("\n", "\n\n")]) == [None, None]
    short, spam, copies = text[: len(text) // 5], f"{first[:24]} " * 30, "\n".join([first] * 3 + others)
    menu = "\n".join(text[start : start + 7].strip(" .。।\n") for start in range(0, len(text), 3))
    for rule_set, junk in [("gopher", short), ("repetition", spam), ("repetition", copies), ("fineweb", menu)]:
        (document,) = as_documents([Text(junk)])
        document.measure({LANGUAGE: name[:2]})
        Quality(quality=rule_set).load(b"", BY_LANGUAGE)([document])
        assert document.problem and verdicts(Quality(quality=rule_set), [junk]) != [None], junk


def judged(text, language, wanted=(), **settings):
    (document,) = as_documents([Text(text)])
    document.measure({LANGUAGE: language})
    stage = Quality(**settings)
    stage._wanted = tuple(wanted)
    stage.load(b"", BY_LANGUAGE)([document])
    return document


def test_stop_words_count_in_any_case_and_in_the_script_of_the_text():
    for text, language in [(TEXTS["de"].upper(), "de"), (TEXTS["sr"], "sr"), (TEXTS["sr-Latn"], "sr")]:
        assert judged(text, language, ["stop_words"]).measures["stop_words"] > 3


def test_junk_in_no_language_or_in_a_mistaken_one_is_dropped():
    junk = [" ".join(f"{n * 7919:x}{n}" for n in range(90)), "qwrtz xkcdf plmnb " * 30, "\0\ufffd " * 200, ""]
    assert all(verdicts(Quality(quality="gopher"), junk))
    assert judged(prose(0).replace(" the ", " "), "fi", quality="gopher").problem.reason == "gopher min_stop_words"
    assert not judged(good(0), "zh", quality=THREE_SETS).problem  # its stop words show it to be English


def test_a_language_with_no_thresholds_has_the_rules_that_hold_in_any():
    assert not judged(TEXTS["ru"], "qaa", quality=THREE_SETS).problem
    assert judged(TEXTS["ru"] * 2, "qaa", quality=THREE_SETS).problem


def test_thresholds_are_for_all_languages_or_for_one():
    texts = [TEXTS["zh"], TEXTS["de"], good(0)]
    for given, dropped in [
        ({"min_words": 500}, [True, True, True]),
        ({"Chinese": {"min_words": 500}}, [True, False, False]),
        ({"min_words": 500, "de": {"min_words": None}}, [True, False, True]),
        ({"min_word_length": 9}, [False, True, True]),
    ]:
        assert list(map(bool, verdicts(Quality(quality="gopher", quality_thresholds=given), texts))) == dropped


def test_thresholds_may_name_a_language_that_has_only_three_letters(mill):
    given = {"ceb": {"min_words": 500}, "German": {"min_words": 500}}
    assert summary(mill([TEXTS["de"], good(0)], quality="gopher", quality_thresholds=given))["records_kept"] == 1


def test_the_limits_are_those_of_the_rules_that_are_on():
    stage = Quality(quality="gopher,fineweb", quality_thresholds={"max_words": None, "de": {"min_words": 9}})
    assert stage.limits("und") == stage.limits("en") == stage.limits("")
    assert stage.limits("en")["word_length"] == Limits(3, 10) and stage.limits("en")["words"] == Limits(50, None)
    assert stage.limits("de")["word_length"] == Limits(None, 15) and stage.limits("de")["words"] == Limits(9, None)
    assert stage.limits("zh").keys().isdisjoint(["word_length", "short_lines", "repeated_lines"])


def test_every_wanted_measure_is_given_even_for_a_dropped_text_and_with_no_rules():
    page = f"{MENUS['zh']}\n{TEXTS['zh']}"
    for settings in ({}, {"quality": "gopher", "quality_thresholds": {"max_words": 1}}):
        document = judged(page, "zh", MEASURES, **settings)
        found = document.measures
        assert document.text == page and bool(document.problem) == bool(settings)
        assert found.pop("word_length") is None and found.pop(LANGUAGE) == "zh"
        assert {name: type(value) for name, value in found.items()} | {"word_length": float} == MEASURES
        assert found["boilerplate"] == pytest.approx(1 - len(TEXTS["zh"]) / len(page))


@pytest.mark.parametrize("dedup", [None, "exact"])
def test_the_summary_says_which_rules_were_left_out(mill, dedup):
    texts = [TEXTS["zh"], TEXTS["zh"] + "好。", TEXTS["ja"], TEXTS["ru"], good(0)]
    dataset = mill(texts, quality=THREE_SETS, quality_thresholds={"max_word_length": None}, dedup=dedup)
    figures, rules = summary(dataset), "min_word_length, max_short_lines"
    assert figures["records_kept"] == 5
    assert figures["usage"]["rules_left_out"] == {f"zh: {rules}": 2, f"ja: {rules}": 1, "ru: max_short_lines": 1}
    (line,) = (text for label, text in usage_lines(Snapshot.open(dataset).manifest.usage) if label == "skipped")
    assert line == "rules that do not suit the language: max_short_lines, in 4 records; min_word_length, in 3 records"


def test_a_dataset_from_before_goes_on_judging_all_as_english(mill, tmp_path):
    settings = {"quality": "gopher", "id_column": "id", "append": True}
    pages = numbered([good(0), TEXTS["zh"], good(1), TEXTS["ja"]])
    write_jsonl(tmp_path / "raw/a.jsonl", pages[:2])
    with creating_under_english_rules():
        mill(tmp_path / "raw", output=tmp_path / "old", **settings)
    write_jsonl(tmp_path / "raw/b.jsonl", pages[2:])
    assert kept_ids(mill(tmp_path / "raw", output=tmp_path / "old", **settings)) == [0, 2]
    assert kept_ids(mill(tmp_path / "raw", output=tmp_path / "new", **settings)) == [0, 1, 2, 3]
