"""`--where`, against SQLite, and with the files and conditions that users really have."""

import csv
import random
import re
import sqlite3

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from beam_jobs.curation.where.condition import Condition
from shard_format import DataError, UsageError
from tests.curation.helpers import drops, kept_ids, numbered
from tests.fixtures import chat, summary, write_jsonl

CONDITIONS = [
    "score >= 3 AND lang = 'en'",
    "NOT (score < 2.5 OR lang IN ('de', 'fr'))",
    "score IS NULL OR length(lang) > 2",
    "score * 2 - 1 BETWEEN 2 AND 6",
    "lang LIKE 'e%' AND lang NOT LIKE '%-__' -- no regions",
    "coalesce(score, 0) <> 3 AND upper(trim(lang)) = 'EN'",
    "CASE WHEN lang = 'en' THEN score > 1 ELSE score > 3 END",
    "CAST(score AS DOUBLE) > 2 AND nullif(lang, 'de') IS NOT NULL",
]


@pytest.mark.parametrize("text", CONDITIONS)
def test_the_verdicts_are_sqlites(text):
    rng = random.Random(text)
    rows = [(rng.choice([None, 1, 2.5, 3, 3.5, 5]), rng.choice([None, "en", "de", "en-GB", " en"])) for _ in range(200)]
    records = [{name: value for name, value in zip(("score", "lang"), row, strict=True) if value} for row in rows]
    query = f"WITH t(score, lang) AS (VALUES (?, ?)) SELECT 1 FROM t WHERE {text}"
    expected = [bool(sqlite3.connect(":memory:").execute(query, row).fetchall()) for row in rows]
    assert 0 < sum(expected) < 200
    assert [verdict is None for verdict in Condition(text).verdicts(records)] == expected


@pytest.mark.parametrize(
    ("text", "true_of", "false_of"),
    [
        ("score = 4", {"score": "4.0"}, {"score": "3.5"}),
        ("up > down", {"up": "10", "down": "9"}, {"up": "", "down": "9"}),
        ("zip = '01234'", {"zip": "01234"}, {"zip": "1234"}),
        ("score > 1", {"Score": [2]}, {"score": float("nan")}),
        ("id % 2 = 0", {"id": "1234567890123456780"}, {"id": "1234567890123456781"}),
        ("id != 18446744073709551615", {"id": 2**64 - 2}, {"id": "18446744073709551615"}),
        ("score >= 0.7", {"score": float(np.float32(0.7))}, {"score": 0.69999999}),
        ("TRY_CAST(score AS DOUBLE) >= 3", {"score": [4.0]}, {"score": "NaN"}),
        ("CAST(score AS INTEGER) >= 3", {"score": "4"}, {"score": ""}),
        ("greatest(a, b) > c", {"a": "10", "b": "2", "c": "5"}, {"a": "1", "b": "2", "c": "10"}),
        ("coalesce(a, b) > length(c)", {"a": "", "b": "10", "c": "100"}, {"a": "2", "b": "9", "c": "100"}),
        ("CASE WHEN a = '1' THEN b ELSE 0 END > 3", {"a": "1", "b": "10"}, {"a": "01", "b": "10"}),
        ("ok = true", {"ok": "True"}, {"ok": ""}),
        ("len(turns) >= 2", {"turns": [{"content": "a"}, {"content": [{"text": "b"}]}]}, {"turns": [{}]}),
        ("day::DATE + INTERVAL 1 DAY > '2024-01-01'", {"day": "2024-01-01"}, {"day": "2023-12-30"}),
        ("ok", {"ok": "true"}, {"ok": False}),
        ("list_contains(tags, 'a')", {"tags": ["b", "a"]}, {"tags": []}),
        ("\"my score\" > 1 AND meta.a.b = 'x'", {"my score": 2, "meta": {"a": {"b": "x"}}}, {"my score": 2, "meta": 1}),
        ("day::DATE >= DATE '2024-01-01'", {"day": "2024-02-01"}, {"day": "2023-12-31"}),
        ("url SIMILAR TO '.*[.]edu' AND url ILIKE 'A%'", {"url": "a.edu"}, {"url": "a.edu.com"}),
    ],
)
def test_values_are_read_as_their_files_mean_them(text, true_of, false_of):
    passed, failed = Condition(text).verdicts([true_of, false_of])
    assert (passed, failed.reason) == (None, "where: the condition is not true")


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv"])
def test_each_format_keeps_the_same_records(mill, tmp_path, kind):
    records = numbered(
        {"text": f"mill {n}", "score": n % 12, "meta": {"lang": "de" if n % 5 else "en"}} for n in range(60)
    )
    path = write_jsonl(tmp_path / f"a.{kind}", records)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    if kind == "csv":
        rows = [(each["text"], each["score"], each["meta"]["lang"], each["id"]) for each in records]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "score", "meta.lang", "id"), *rows])
    dataset = mill(path, where="score >= 3 AND meta.lang = 'en'", id_column="id", block_bytes=500)
    assert sorted(map(int, kept_ids(dataset))) == [n for n in range(60) if n % 12 >= 3 and n % 5 == 0]
    assert drops(dataset)[0]["detail"] == "score is 0, meta.lang is …"  # a string is the record's text
    assert "unread_column" not in summary(dataset)["usage"]


def test_it_spares_the_job_records_that_would_be_bad_and_spans_small_files(mill, tmp_path):
    for number in range(6):
        records = [{"ok": False, "n": number}, chat("hi", "there") | {"ok": True}]
        write_jsonl(tmp_path / f"{number}.jsonl", records[: number % 3])
    figures = summary(mill(tmp_path, where="ok", task="sft"))
    assert (figures["records_read"], figures["records_kept"], len(figures["usage"]["no_record"])) == (6, 2, 2)


def test_an_odd_value_is_a_bad_record_and_costs_only_itself(mill):
    records = numbered({"text": "mill", "score": score} for score in (5, "high", 1, {"a": 1}, "7", 10**30))
    with pytest.raises(DataError, match="line 2: --where cannot be evaluated \\(where score is 'high'"):
        mill(records, where="score > 2")
    assert kept_ids(mill(records, where="score > 2", id_column="id", max_bad_records=2)) == [0, 4, 5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("scroe > 1", "no `scroe` in the first records; the columns are: text, score"),
        ('text = "en"', "single quotes"),
        ("score >", "not a condition in SQL"),
        ("text > 3", "cannot be evaluated"),
        ("1 = 1", "names no column"),
        ("score > random()", "cannot call random"),
        ("score > year(now())", "cannot call now"),
        ("text = current_setting('home_directory')", "cannot call current_setting"),
        ("score > (SELECT count(*) FROM read_csv('{folder}/a.jsonl'))", "cannot hold a subquery"),
        ("score > 1; COPY (SELECT 1) TO '{folder}/out'", "--where"),
        ("score > 1 UNION SELECT 1", "more than one condition"),
        ("score > 1 LIMIT 1", "more than one condition"),
        ("score > avg(score) OVER ()", "cannot hold a window"),
    ],
)
def test_a_bad_condition_is_refused_before_any_work(mill, tmp_path, text, message):
    source = write_jsonl(tmp_path / "a.jsonl", [{"text": "mill", "score": 1}])
    with pytest.raises(UsageError, match=message):
        mill(source, where=text.format(folder=tmp_path), output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def passes(text, /, **record):
    (verdict,) = Condition(text).verdicts([record])
    return verdict is None


def test_a_number_is_compared_as_it_was_written_and_no_nan_is_true():
    for value in (1700000.25, 1700000.125, 0.5, 0.699999988079071, -131072.015625):
        assert passes(f"x >= {value} AND x <= {value}", x=value)
    assert passes("x > 1700000.24", x=1700000.25)
    assert passes("x >= 0.7", x=float(np.float32(0.7)))
    for text in ("up / (up + down) > 0.9", "up % down > 0", "up // down > 0", "pow(up - 1, 0.5) > down"):
        assert not passes(text, up=0, down=0)
        assert not passes(text, up=0.0, down=0.0)
    assert not passes(
        "a / b > 2 AND interval_s > 0 AND t::TIMESTAMP + INTERVAL 1 DAY > t::TIMESTAMP",
        a=0,
        b=0,
        interval_s=1,
        t="2020-01-01",
    )
    assert passes("a % '2' = 1 AND (t::TIMESTAMP - TIMESTAMP '2020-01-01') / 2 > '1 day'", a=3, t="2020-01-09")
    assert passes("pow(" * 15 + "x" + ", 1)" * 15 + " = 2 AND x % (6 / x) = 2 AND x / 0 > 9 AND x / 3 = 2 / 3", x=2)


def test_a_comma_in_a_number_is_read_unless_it_could_mean_two_things():
    for cell, value in {
        "4,5": 4.5,
        "0,125": 0.125,
        "-1.234,5": -1234.5,
        "1,234.5": 1234.5,
        "1,000,000": 1e6,
        "1 234,5": 1234.5,
    }.items():
        assert passes(f"x = {value}", x=cell)
    (verdict,) = Condition("x > 2").verdicts([{"x": "1,234"}])
    decimal, thousands = re.findall(r"TRY_CAST.*?DOUBLE.", verdict.remedy)
    assert passes(f"{decimal} = 1.234 AND {thousands} = 1234", x="1,234")


def test_a_condition_past_the_limits_is_refused_unrun():
    growing = "replace(" * 9 + "text" + ", 'a', 'aaaaaaaaaa')" * 9
    for text in ("x" + " + 1" * 400 + " > 0", "x" + " + 1" * 150 + " > 0", f"length({growing}) > 0"):
        with pytest.raises(UsageError, match="which is the limit"):
            Condition(text)
    assert passes("x" + " + 1" * 60 + " = 60", x=0)
    masks = "".join(f", '{pattern}', '<SOMETHING-WAS-HERE>', 'g')" for pattern in ("https?://", "@", "[0-9]+", "#"))
    assert passes("regexp_replace(" * 4 + "text" + masks + " = 'a'", text="a")
    assert passes("replace(" * 9 + "text" + ", ',', ' ')" * 9 + " = 'a b'", text="a,b")
