"""A user's stage gives what the same edits of the files would, and runs once for a record."""

import gzip
import json
import random
import re
import shutil
from pathlib import Path

import apache_beam as beam
import pytest

from beam_jobs import Prepare, Recipe, launch
from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.steps import Steps
from shard_format import DataError, UsageError
from shard_format.snapshot import Snapshot
from tests.curation.helpers import drops, kept_ids, numbered, prose
from tests.curation.own_stages import SEEN
from tests.fixtures import (
    CHATML,
    chat,
    documents,
    everything,
    masked_texts,
    previewed,
    same,
    segments,
    summary,
    texts,
    write_jsonl,
)
from tests.snapshots.helpers import assert_valid, documents_in, files_with
from tokenmill.views.funnel import losses

LOOKED_AT = 24  # the most of these tests' first records that the launch tries the code on
MARK = "Zanzibar"


def own(*names):
    return [f"tests.curation.own_stages:{name}" for name in names]


def pages(count, seed=0):
    """Some have space round them, some are filler, and some differ from an earlier one only in that space."""
    rng, found = random.Random(seed), []
    for text in documents(count, seed, longest=30):
        text = rng.choice([text, text, text, f"{text} lorem ipsum", rng.choice(found or [text]).strip()])
        found.append(rng.choice(["", " ", "\n\n"]) + text + rng.choice(["", "  "]))
    return numbered(found)


def tidied(records):
    edited = (record | {"text": record["text"].strip(), "size": len(record["text"].strip())} for record in records)
    return [record for record in edited if "lorem ipsum" not in record["text"]]


def running(code, records):
    return [({"text": each} if isinstance(each, str) else each) | {"code": code} for each in records]


def later(name):
    return {key: count for key, count in SEEN[name].items() if key >= LOOKED_AT}


@pytest.fixture(autouse=True)
def nothing_seen():
    SEEN.clear()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"dedup": "exact", "holdout_fraction": 0.3, "block_bytes": 3000},
        {"dedup": "near", "where": "size > 40 AND id % 5 > 0", "keep_columns": "size:number"},
        {"where": "length(text) > 50", "holdout_fraction": 0.3, "holdout_key": "size"},
    ],
)
def test_a_stage_gives_what_the_edited_files_would(mill, oracle, settings):
    records = pages(200)
    dataset = mill(records, stage=own("Tidy"), id_column="id", **settings)
    assert set(later("Tidy").values()) == {1}
    assert SEEN["made"]["Tidy"] == 2  # for the launch, and for the one worker
    expected = mill(tidied(records), id_column="id", **settings)
    assert documents_in(dataset, oracle) == documents_in(expected, oracle)
    assert kept_ids(dataset) == kept_ids(expected)
    if "keep_columns" in settings:
        assert same(everything(dataset), everything(expected))
    assert_valid(dataset, deep=100, trusted=own("Tidy"))


def test_no_code_sees_what_an_earlier_step_has_dropped(mill):
    records = [
        each | {"score": each["id"] % 4, "text": prose(each["id"]) if each["id"] % 7 else "Short."}
        for each in pages(300)
    ]
    records = [each | {"text": each["text"] + " Yes." * (each["id"] % 5)} for each in records]
    where = "grade > 0 AND score > 0 AND size % 2 = 0"
    settings = {"where": where, "sample_fraction": 0.8, "quality": "gopher", "dedup": "near", "id_column": "id"}
    dataset = mill(records, stage=own("Tidy", "Costly"), **settings)
    sampled = set(kept_ids(mill(records, sample_fraction=0.8, id_column="id")))
    for_tidy = [each for each in records if each["score"] and each["id"] % 7 and each["id"] in sampled]
    for_costly = [each["id"] for each in for_tidy if len(each["text"]) % 2 == 0]
    assert SEEN["Tidy"].keys() == {each["id"] for each in for_tidy}
    assert SEEN["Costly"].keys() == set(for_costly) and set(later("Costly").values()) == {1}
    assert kept_ids(dataset) == [number for number in for_costly if number % 3]
    assert [loss.name for loss in losses(Snapshot.open(dataset))] == ["sample", "quality", "where"]


@pytest.mark.parametrize("task", ["pretrain", "ids", "sft", "dpo", "prompts"])
def test_a_formatter_runs_once_under_deduplication_and_changes_no_row(mill, oracle, tmp_path, task):
    words = [
        f"{text} {MARK if number % 9 == 8 else ''}"
        for number, text in enumerate(prose(n % 8 + n // 9 * 9) for n in range(90))
    ]
    records = {
        "pretrain": words,
        "ids": [{"text": oracle(text)["input_ids"]} for text in words],
        "sft": [chat("Go on.", text) | {"chat_template_kwargs": {"n": 2**70}} for text in words],
        "dpo": [{"prompt": "Go on.", "chosen": text, "rejected": "No."} for text in words],
        "prompts": [chat("Go on.", text) for text in words],
    }[task]
    settings = {
        "task": task.replace("ids", "pretrain"),
        "dedup": "near",
        "max_target_length": 1024,
        "block_bytes": 9000,
    }
    source = write_jsonl(tmp_path / "in.jsonl", numbered(records))
    dataset = mill(source, formatter=own("counted")[0], **settings)
    assert later("counted") == dict.fromkeys(range(LOOKED_AT, 90), 1)
    expected = mill(source, **settings)
    assert same(everything(dataset), everything(expected))
    assert drops(dataset) == drops(expected) != []
    assert not list(Path(dataset).rglob("*.documents.*"))


def test_the_saved_documents_outlive_a_kill_but_not_a_purge_or_the_commit(mill, oracle, tmp_path, monkeypatch):
    settings = {"stage": own("Tidy"), "dedup": "near", "id_column": "id", "append": True, "output": tmp_path / "out"}
    write_jsonl(tmp_path / "raw/a.jsonl", [{"id": -1, "text": "The first night."}, {"id": -2, "text": "Another."}])
    dataset = mill(tmp_path / "raw", **settings)
    records = numbered([*map(prose, range(50)), f"{prose(49)} {MARK}", f"lorem ipsum {MARK * 2}"])
    write_jsonl(tmp_path / "raw/b.jsonl", records)

    def killed():
        with monkeypatch.context() as patch, pytest.raises(DataError):
            patch.setattr(Steps, "write", lambda *_: 1 / 0)
            mill(tmp_path / "raw", **settings)

    killed()
    assert files_with(dataset, MARK, oracle) and not files_with(dataset, MARK * 2, oracle)
    remove(dataset, ["-2"], purge=True)
    assert not files_with(dataset, MARK, oracle)
    killed()
    SEEN.clear()
    mill(tmp_path / "raw", **settings)
    assert later("Tidy") == {}
    assert kept_ids(dataset) == [-1, *range(50)]
    assert not files_with(dataset, MARK, oracle)


def test_a_second_pass_that_misses_the_saved_documents_reads_the_files(mill, tmp_path, monkeypatch):
    records = pages(200)
    settings = {"stage": own("Tidy"), "formatter": own("halves")[0], "dedup": "exact", "block_bytes": 3000}
    source = write_jsonl(tmp_path / "in.jsonl", records)
    shutil.make_archive(tmp_path / "one-unit", "gztar", tmp_path, source.name)
    expected, write = mill(tmp_path / "one-unit.tar.gz", **settings), Steps.write

    def deleting(steps, block):
        for file in (tmp_path / "out").rglob("*.documents.*"):
            file.unlink()
        return write(steps, block)

    monkeypatch.setattr(Steps, "write", deleting)
    dataset = mill(tmp_path / "one-unit.tar.gz", output=tmp_path / "out", **settings)
    assert summary(dataset)["shards"] > 2 and SEEN["halves"][199] == 3
    assert same(everything(dataset), everything(expected))
    assert drops(dataset) == drops(expected)


class TestWhere:
    def test_it_tests_what_a_formatter_adds_and_a_record_that_fails_need_not_be_usable(self, mill):
        records = [record | {"score": record["id"] % 2} for record in numbered(["a", "b", "c", "", "e", "f"])]
        dataset = mill(records, formatter=own("checked")[0], where="is_filled AND score = 1", id_column="id")
        assert texts(dataset) == ["b", "f"]
        assert SEEN["checked"].keys() == {1, 3, 5}
        assert {drop["stage"] for drop in drops(dataset)} == {"where"}

    def test_one_term_may_have_a_column_of_each_kind(self, mill, oracle):
        records = numbered(["a|bbb", "cc|dddd", "e|f"])
        where = "half = 1 AND size > 3 OR id = 2"
        dataset = mill(records, formatter=own("halves")[0], stage=own("Tidy"), where=where)
        assert documents_in(dataset, oracle) == [["dddd", "e", "f"]]

    @pytest.mark.parametrize("old_size", [0, 7, None])
    def test_a_column_that_a_stage_writes_over_is_tested_afterwards(self, mill, old_size):
        records = [record | {"size": old_size} for record in numbered(["a", "bbbb", "cc", "ddddd"])]
        assert texts(mill(records, stage=own("Tidy"), where="size > 3")) == ["bbbb", "ddddd"]

    def test_the_job_stops_if_only_later_records_show_that(self, mill):
        records = [{"text": "a", "score": 5}] * 50 + [{"text": "b", "score": 5, "code": "d.columns['score'] = 0"}]
        with pytest.raises(UsageError, match="The stage Runs sets `score`, but --where tested that column before"):
            mill(records, stage=own("Runs"), where="score > 3")

    def test_a_column_that_few_documents_get_is_found_and_one_that_none_gets_is_refused(self, mill):
        records = [*documents(300, longest=2), {"text": "b", "code": "d.columns['is_spam'] = True"}]
        assert summary(mill(records, stage=own("Runs"), where="is_spam IS NULL"))["records_kept"] == 300
        with pytest.raises(UsageError, match="--where: .*no `spam` in the first records"):
            mill(records, stage=own("Runs"), where="spam IS NULL")

    def test_it_waits_for_a_stage_that_changes_only_what_it_would_drop(self, mill):
        def kept(stage, code):
            records = running(code, numbered({"text": lang, "lang": lang} for lang in ("EN", "en", "fr")))
            return texts(mill(records, stage=own(stage), where="lang = 'en'"))

        assert kept("Runs", "d.columns['lang'] = d.columns['lang'].lower()") == ["EN", "en"]
        assert kept("RunsAndSaysSo", "if d.text == 'EN': d.columns['lang'] = 'en'") == ["EN", "en"]

    @pytest.mark.parametrize(
        ("where", "code"),
        [
            ("is_good", "d.columns.update(is_good=True)"),
            ("is_good", "d.columns |= {'is_good': True}"),
            ("lang = 'en'", "d.columns = {**d.columns, 'lang': 'en'}"),
            ("m.lang = 'en'", "d.columns['m']['lang'] = 'en'"),
            ("m.lang = 'en'", "d.columns['m'] = {'lang': 'en'}"),
        ],
    )
    def test_it_waits_however_a_stage_sets_the_column(self, mill, where, code):
        records = [{"text": lang, "lang": lang, "m": {"lang": lang}, "is_good": lang == "en"} for lang in ("en", "xx")]
        assert texts(mill(running(code, records), stage=own("Runs"), where=where)) == ["en", "xx"]

    def test_the_launch_too_spares_a_stage_what_an_earlier_term_drops(self, mill):
        assert texts(mill(["a", " ", "b"], stage=own("Tidy", "Divides"), where="size > 0")) == ["a", "b"]

    def test_it_still_drops_a_record_with_no_text_and_still_rejects_one_that_it_keeps(self, mill):
        settings = {"stage": own("Tidy"), "where": "text IS NOT NULL AND size > 0"}
        assert texts(mill(["a", {"text": None}], **settings)) == ["a"]
        with pytest.raises(DataError, match="line 2: a column is not text"):
            mill(["a", {"text": 7}], **settings)

    @pytest.mark.parametrize(
        "kind", ["np.float32", "np.float64", "np.float16", "np.array", "(lambda x: np.array([x]))"]
    )
    def test_a_models_score_is_a_number_and_its_nan_is_null(self, mill, kind):
        records = running(f"d.columns['score'] = {kind}(float(d.text))", ["0.75", "nan", "0.5"])
        assert texts(mill(records, stage=own("Runs"), where="score >= 0.7")) == ["0.75"]

    def test_each_of_a_formatters_records_has_its_own_nested_columns(self, mill):
        records = running("d.columns['meta']['size'] = len(d.text)", numbered([{"text": "a|bbbb", "meta": {}}]))
        assert texts(mill(records, formatter=own("halves")[0], stage=own("Runs"), where="meta.size > 3")) == ["bbbb"]

    def test_on_ones_own_records_it_waits_for_a_stage_and_refuses_a_formatters_column(self, tokenizer, tmp_path):
        def run(**settings):
            job = launch(Recipe(output=tmp_path / "out", tokenizer=tokenizer, max_target_length=64, **settings))
            with beam.Pipeline("FnApiRunner") as pipeline:
                pipeline | beam.Create(numbered(["a", "bbbb", "bbbb "])) | Prepare(job)
            return texts(job.root)

        with pytest.raises(RuntimeError, match="The formatter adds `is_filled`"):
            run(formatter=own("checked")[0], where="is_filled IS NOT TRUE")
        assert run(stage=own("Tidy"), where="size > 3", dedup="exact") == ["bbbb"]
        assert SEEN["Tidy"] == {0: 1, 1: 1, 2: 1}

    def test_a_dataset_keeps_the_stage_that_it_waits_for(self, mill):
        settings = {"stage": own("Tidy"), "where": "size > 3", "append": True}
        dataset = mill(["a", "bbbb"], **settings)
        mill([{"text": "ccccc", "size": 0}, {"text": "d", "size": 9}], output=dataset, **settings)
        assert texts(dataset) == ["bbbb", "ccccc"]


@pytest.mark.parametrize("task", ["sft", "dpo", "prompts"])
def test_a_stage_edits_turns(mill, task):
    def records(address):
        asked, answer = f"Write to {address} now.", f"I wrote to {address} today."
        pair = {"prompt": chat(asked)["messages"], "chosen": answer, "rejected": f"Not {address} again."}
        return numbered([pair if task == "dpo" else chat(asked, answer)])

    settings = {"task": task, "max_target_length": 256, "keep_answers": task == "prompts"}
    dataset, expected = (
        mill(records("a@b.example"), stage=own("Mask"), **settings),
        mill(records("someone"), **settings),
    )
    assert Snapshot.open(dataset).read_shard(0) == Snapshot.open(expected).read_shard(0)


def test_a_stage_may_add_a_turn_but_not_set_a_chats_text(mill):
    adding = "d.turns = [{'role': 'system', 'content': 'Be brief.'}, *d.turns]"
    dataset = mill([{"prompt": "a", "completion": "b", "code": adding}], task="sft", stage=own("Runs"))
    assert masked_texts(dataset) == masked_texts(mill([chat("a", "b")], task="sft", system="Be brief."))
    with pytest.raises(DataError, match="Edit a chat's `document.turns`"):
        mill([chat("a", "b") | {"code": "d.text = 'c'"}], task="sft", stage=own("Runs"))


@pytest.mark.parametrize("key", ["site", "text"])
def test_the_holdout_goes_by_the_key_that_a_stage_leaves(mill, key):
    records = [{"text": f"{start}{n}", "site": f"{start}{n}"} for n in range(40) for start in ("", "www.")]
    code = "d.text = d.columns['site'] = d.text.removeprefix('www.')"
    dataset = mill(running(code, records), stage=own("Runs"), holdout_key=key, holdout_fraction=0.4)
    assert texts(f"{dataset}/holdout") and set(texts(dataset)).isdisjoint(texts(f"{dataset}/holdout"))


@pytest.mark.parametrize(
    ("record", "column", "edit"),
    [
        ({"Text": MARK}, "Text", "d.columns['Text'] = 'x'"),
        ({"m": {"b": MARK}}, "m.b", "d.columns['m']['b'] = 'x'"),
        ({"body": MARK}, "body", "d.columns['body'] = 'x'"),
    ],
)
@pytest.mark.parametrize("by_its_column", [True, False])
def test_a_text_and_its_column_stay_one(mill, tmp_path, oracle, record, column, edit, by_its_column):
    file = write_jsonl(tmp_path / "in.jsonl", running(edit if by_its_column else "d.text = 'x'", [record]))
    source = file if column == "Text" else {"path": file, "columns": column}
    dataset = mill(source, stage=own("Runs", "Tidy"), where=f"length({column.upper()}) = 1", keep_columns=column)
    assert [(each.text, each.columns) for each in segments(dataset)] == [("x</s>", {column: "x"})]


@pytest.mark.parametrize(
    ("code", "same_as"),
    [
        ("d.turns[1]['train'] = False", chat("a", {"role": "assistant", "content": "b", "train": False}, "c", "d")),
        ("d.turns[3]['reasoning'] = 'r'", chat("a", "b", "c", {"role": "assistant", "content": "d", "reasoning": "r"})),
        ("d.columns['messages'][0]['content'] = 'e'", chat("e", "b", "c", "d")),
        ("d.columns['system'] = 's'", chat("a", "b", "c", "d") | {"system": "s"}),
        ("d.columns['label'] = False", chat("a", "b", "c", "d") | {"label": False}),
        ("d.turns[1]['weight'] = 0.5", chat("a", {"role": "assistant", "content": "b", "weight": 0.5})),
        ("d.turns[1]['tool_calls'] = 'x'", chat("a", {"role": "assistant", "content": "b", "tool_calls": "x"})),
    ],
)
def test_an_edited_chat_is_read_as_a_files_would_be(tmp_path, tokenizer, code, same_as):
    def shown(record, **settings):
        return previewed(write_jsonl(tmp_path / "in.jsonl", [record]), task="sft", tokenizer=tokenizer, **settings)[0][
            0
        ]

    expected = shown(same_as)
    record = chat("a", "b", "c", "d") | {"system": None, "label": True, "code": code}
    assert expected.partition(". Fix")[0] in shown(record, stage=own("Runs"))
    assert expected != shown(record)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("d.columns['reasoning'] = 'It is fine.'", "adds a column that the task would read.*`reasoning`"),
        ("d.columns['correct'] = False", "adds a column that the task would read.*`correct`"),
        ("d.columns['tools'] = 2", "adds a column that the task would read.*`tools`"),
        ("d.columns['question'] = 'masked'; del d.columns['answer']", "left the document unusable.*Fix the stage Runs"),
        ("d.columns['answer'] = None", "left the document unusable.*Fix the stage Runs"),
    ],
)
def test_a_column_that_would_change_a_chat_by_mistake_stops_the_job(mill, code, message):
    with pytest.raises(DataError, match=message):
        mill([{"question": "q", "answer": "a", "code": code}], task="sft", stage=own("Runs"))


@pytest.mark.parametrize("code", ["del d.columns['m']", "del d.columns['m']['to']", "d.columns['m']['to'] = None"])
def test_a_column_that_a_stage_deletes_is_not_stored(mill, oracle, code):
    records = [{"text": "a", "m": {"to": MARK}, "code": code}, {"text": "b", "m": {"to": "all"}}]
    dataset = mill(records, stage=own("Runs"), keep_columns="m.to", id_column="m.to")
    assert [each.columns for each in segments(dataset)] == [{"m.to": None}, {"m.to": "all"}]
    assert not files_with(dataset, MARK, oracle)


def test_a_stage_may_send_a_document_to_another_process(mill):
    code = "import pickle; d.columns = pickle.loads(pickle.dumps(d)).columns | {'text': 'b'}"
    assert texts(mill(running(code, ["a"]), stage=own("Runs"))) == ["b"]


def test_a_kept_answer_goes_with_the_completion_that_it_was(mill):
    records = numbered(
        [{"question": "q a@b", "answer": "to a@b"}, {"question": "q", "answer": "a@b", "ground_truth": "7"}]
    )
    dataset = mill(records, task="prompts", keep_answers=True, stage=own("Mask"))
    assert [each.columns for each in segments(dataset)] == [
        {"question": "q someone", "answer": "to someone"},
        {"question": "q", "answer": "7"},
    ]


def test_an_id_that_a_stage_adds_reaches_the_later_ones(mill):
    records = running("d.columns['key'] = np.int64(len(d.text))", ["the mill", "no"])
    dataset = mill(records, stage=own("Runs", "OnlyTheMill"), id_column="key")
    assert (kept_ids(dataset), [drop["id"] for drop in drops(dataset)]) == (["8"], ["2"])


def test_a_blocks_size_counts_the_columns_that_it_holds_for_a_stage(mill, tmp_path):
    source = tmp_path / "in.jsonl.gz"
    source.write_bytes(gzip.compress(b"".join(b'{"text": "a", "html": "%s"}\n' % (b"x" * 1000) for _ in range(30))))
    assert [summary(mill(source, stage=each, block_bytes=4000))["shards"] for each in ([], own("Tidy"))] == [1, 5]


def test_a_chat_that_json_cannot_hold_is_the_same_under_deduplication(mill, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ v }}" + CHATML)
    settings = {"task": "sft", "formatter": own("with_a_tuple")[0], "chat_template": template, "max_target_length": 99}
    assert masked_texts(mill([chat("a", "b")], dedup="exact", **settings))[0].startswith("(1, {2: 3})")


def test_decontamination_sees_the_edited_text_however_it_was_set(mill, tmp_path):
    item = prose(1, 24)
    benchmark = write_jsonl(tmp_path / "quiz.jsonl", [{"question": item}])
    code = f"d.text = {item!r}"
    dataset = mill(["a_b", {"text": "c", "code": code}], stage=own("Runs", "Unescape"), decontaminate=benchmark)
    assert texts(dataset) == ["a b"]


def test_token_ids_are_decoded_for_a_stage(mill, web):
    expected = [text for text in texts(web) if "mill" in text]
    assert texts(mill(web, stage=own("OnlyTheMill"), tokenizer=None, dedup="exact")) == expected


def test_the_drops_are_shown_under_the_stages_name_with_a_bounded_number_of_reasons(mill, tmp_path, tokenizer, cli):
    source = write_jsonl(tmp_path / "in.jsonl", numbered(["lorem ipsum", " the mill ", *["other"] * 60]))
    settings = {"stage": ",".join(own("Tidy", "OnlyTheMill")), "id_column": "id"}
    dataset = mill(source, **settings)
    assert [(drop["stage"], drop["reason"]) for drop in drops(dataset)[:2]] == [
        ("stage Tidy", "stage Tidy: it is filler"),
        ("stage OnlyTheMill", "stage OnlyTheMill: no mill in record 2"),
    ]
    assert [loss[:2] for loss in losses(Snapshot.open(dataset))] == [("stage Tidy", 1), ("stage OnlyTheMill", 60)]
    assert len(summary(dataset)["dropped"]) == 42
    assert previewed(source, tokenizer=tokenizer, **settings)[0][:2] == ["stage Tidy: it is filler", "«the mill</s>»"]
    SEEN.clear()
    assert json.loads(cli("dropped", dataset, "--text", "--json", "--limit=1")[1])["text"] == "lorem ipsum"
    assert cli("report", dataset, "--output", tmp_path / "report.html")[0] == 0
    assert "stage OnlyTheMill" in (tmp_path / "report.html").read_text()
    assert not SEEN


def test_a_repair_runs_a_stage_only_if_it_is_named(mill, cli):
    dataset = mill(pages(100), stage=own("Tidy"), where="size > 9", holdout_fraction=0.3, dedup="exact")
    shards = {path: path.read_bytes() for path in Path(dataset).rglob("*.array_record")}
    for path in shards:
        path.unlink()
    SEEN.clear()
    status, _, errors = cli("verify", dataset, "--repair")
    assert (status, SEEN) == (2, {}) and "name it with --stage" in errors
    assert cli("verify", dataset, "--repair", "--stage", *own("Tidy"))[0] == 0
    assert {path: path.read_bytes() for path in shards} == shards


def test_a_removed_record_stays_out_though_a_stage_edits_it(mill, tmp_path, oracle):
    settings = {"stage": own("Tidy"), "id_column": "id", "dedup": "exact", "append": True}
    dataset = mill(numbered([f"  {MARK} ", "b", f"lorem ipsum {MARK}"]), **settings)
    remove(dataset, ["0"], purge=True)
    mill([{"id": 7, "text": f"{MARK}\n"}, {"id": 8, "text": "c"}], output=dataset, **settings)
    assert texts(dataset) == ["b", "c"] and not files_with(dataset, MARK, oracle)
    assert texts(mill([f"  {MARK} ", "d"], exclude_removed=dataset)) == ["d"]


BANNING = """
class Banned:
    def __init__(self):
        self.first = open("first.txt").read()

    def __call__(self, documents):
        for document in documents:
            if document.text in (self.first, open("second.txt").read()):
                document.drop("it is banned")
"""


@pytest.mark.parametrize("what", ["module banning", "file first.txt", "file second.txt"])
def test_a_stage_is_tracked_as_a_formatter_is(nightly, write_module, what):
    files = {"banning.py": BANNING, "first.txt": "a", "second.txt": "b"}
    for name, text in files.items():
        write_module(name, text)
    nightly(1, stage="banning:Banned")
    write_module("banning.py", f"# A comment.\n{BANNING}")
    nightly(2, stage="banning:Banned")
    name = what.split()[1] + (".py" if "module" in what else "")
    write_module(name, files[name] + "\nLIMIT = 3\n")
    with pytest.raises(UsageError, match=f"has changed since it made .*: {what}\\. ") as refusal:
        nightly(3, stage="banning:Banned")
    code = re.search(r"--accept-formatter (\w+)", str(refusal.value))[1]
    assert summary(nightly(3, stage="banning:Banned", accept_formatter=code))["snapshot"] == 3
    with pytest.raises(UsageError, match="another recipe: stage"):
        nightly(4)


@pytest.mark.parametrize(
    ("stages", "code", "message"),
    [
        (["nowhere:Tidy"], "", "Cannot import the stage nowhere:Tidy"),
        (own("halves"), "", "must be a class with a method `__call__"),
        (own("NeedsAModel"), "", "NeedsAModel failed: TypeError"),
        (own("Runs"), "d.columns = None", "must leave `document.columns` a dict"),
        (own("Runs"), "d.id = 'new'", "must not set `document.id`"),
        (own("Runs"), "documents[0] = {}", "must change each document in place"),
        (own("Runs"), "d.text = 'b' * 2000", "line 51: a stage left the document unusable .*too large"),
        (own("Runs"), "d.text, d.columns['text'] = 'b', 'c'", "line 51: .*was edited, and so were they"),
        (own("Tidy", "Tidy"), "", "more than one stage Tidy"),
        (own("Filters"), "", "must change each document in place, and return nothing"),
        (own("Runs"), "documents.remove(d)", "must change each document in place"),
        (own("Runs"), f"raise KeyError('{MARK}')", f"Runs failed, at line .* of .*own_stages.py: KeyError..{MARK}"),
        (own("Runs"), "d.text = None", "line 51: a stage left the document unusable .*`text` is null"),
        (own("Runs"), "d.text = '\\ud800'", "line 51: a stage left the document unusable .*lone surrogate"),
    ],
)
def test_a_stage_that_cannot_work_stops_the_job_with_its_cause(mill, tmp_path, oracle, stages, code, message):
    with pytest.raises((UsageError, DataError), match=message):
        mill(
            [*documents(50, longest=2), {"text": "a", "code": code}],
            stage=stages,
            max_record_bytes=999,
            output=tmp_path / "out",
        )
    assert not (tmp_path / "out/manifest.json").exists() and not files_with(tmp_path / "out", MARK, oracle)
