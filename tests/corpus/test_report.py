"""A corpus's report, against counts that are made here."""

import re

import pytest

from shard_format.snapshot import Snapshot
from shard_format.tables.attachments import Kind, attachments_of_kind, load_array
from tests.commands.test_report import BROWSER, HOSTILE, rendered
from tests.corpus.helpers import curate
from tests.curation.helpers import prose
from tests.fixtures import summary, write_jsonl
from tokenmill.views import distributions
from tokenmill.views.distributions import Distributions
from tokenmill.views.funnel import text_losses

STAGE = """
class Cut:
    def __call__(self, documents):
        for document in documents:
            document.text = document.text.removesuffix(" Größe")
"""
# The first six are too short, the last has a low score, and the one before it is a copy.
TEXTS = [f"{prose(n, 8 * n + 8)} Größe" for n in [*range(18), 17, 18]]
RECORDS = [
    {"text": text, "url": f"https://www.{'ab'[n % 2]}.example/{n}", "score": 1 if n == 19 else 4}
    for n, text in enumerate(TEXTS)
]
SETTINGS = {"quality": "gopher", "quality_thresholds": {"min_stop_words": None}, "where": "score >= 3"}


@pytest.mark.parametrize("dedup", [None, "exact"])
def test_the_funnel_accounts_for_every_byte(write_module, tmp_path, dedup):
    write_module("cutting.py", STAGE)
    source = write_jsonl(tmp_path / "a.jsonl", RECORDS)
    corpus = curate(source, tmp_path / "out", stage="cutting:Cut", dedup=dedup, **SETTINGS)
    sizes = [len(text.encode()) for text in TEXTS]
    assert summary(corpus)["text_bytes_read"] == sum(sizes)
    steps = text_losses(Snapshot.open(corpus), sum(sizes))
    expected = [("where", sizes[19]), ("quality", sum(sizes[:6])), ("edits", 13 * 8)]
    assert [step[:2] for step in steps] == expected + [("duplicate", sizes[18] - 8)] * bool(dedup)
    assert steps[-1].left == summary(corpus)["text_bytes"]


@pytest.mark.parametrize("dedup", [None, "near"])
def test_each_measure_has_the_dropped_documents_and_its_threshold(tmp_path, dedup):
    corpus = curate(write_jsonl(tmp_path / "a.jsonl", RECORDS), tmp_path / "out", dedup=dedup, **SETTINGS)
    found = Distributions(Snapshot.open(corpus))
    everything = found.of_all()
    charts = {chart.name: chart for chart in everything.charts}
    assert (everything.documents, everything.kept) == (20, 13)
    words, score = charts["words"], charts["score"]
    assert [(each.value, each.beyond) for each in words.thresholds] == [(50, 6 / 19), (100_000, 0)]
    assert words.percentiles[1] == 81 and words.thresholds[1].place is None
    edge = int(words.thresholds[0].place * words.axis.bins)
    assert any(words.heights[:edge]) and not any(words.kept_heights[:edge])
    assert [(each.value, each.is_lowest, each.beyond) for each in score.thresholds] == [(3, True, 1 / 20)]
    assert not charts["repeated_lines"].thresholds
    assert [group[:3] for group in found.by("domain")] == [("a.example", 10, 7), ("b.example", 10, 6)]
    assert sum(group.documents for group in found.by("language")) == 19


def test_a_large_corpus_is_sampled_and_a_replaced_file_left_out(tmp_path, monkeypatch):
    write_jsonl(tmp_path / "raw/a.jsonl", RECORDS)
    write_jsonl(tmp_path / "raw/b.jsonl", RECORDS[:4])
    curate(tmp_path / "raw", tmp_path / "out", block_bytes=None)
    write_jsonl(tmp_path / "raw/a.jsonl", RECORDS[:16])
    corpus = Snapshot.open(
        curate(tmp_path / "raw", tmp_path / "out", block_bytes=None, append=True, replace_changed=True)
    )
    assert Distributions(corpus).of_all().documents == 20
    monkeypatch.setattr(distributions, "_MOST_DOCUMENTS", 20)
    sampled = Distributions(corpus)
    assert (len(sampled.survey.is_kept), sampled.of_all().documents) == (10, 20)


def test_any_numbers_are_drawn_and_removed_records_are_not(tmp_path, cli):
    more = ({"Rank": n, "meta": {"score": n / 10}, "at": 17 * 10**17 + n} for n in range(20))
    records = [
        record | own | {"url": f"https://s{own['Rank']}.example/"} for record, own in zip(RECORDS, more, strict=True)
    ]
    settings = {"where": "rank >= 2 AND meta.score < 1.5", "id_column": "url"}
    corpus = curate(write_jsonl(tmp_path / "a.jsonl", records), tmp_path / "out", **settings)
    assert cli("remove", corpus, "--id", "https://s5.example/")[0] == 0
    assert cli("remove", corpus, "--id", "https://s6.example/", "--purge")[0] == 0
    everything = Distributions(snapshot := Snapshot.open(corpus)).of_all()
    charts = {chart.name: chart for chart in everything.charts}
    assert (everything.documents, everything.kept, max(charts["at"].heights)) == (18, 11, 1)
    assert [charts[name].thresholds[0].value for name in ("Rank", "meta.score")] == [2, 1.5]
    surveys = (each for line in snapshot.inputs for each in attachments_of_kind(line.attachments, Kind.SURVEY))
    domains = {domain for each in surveys for domain in load_array(snapshot.root, each)["domain"]}
    assert b"s7.example" in domains and b"s6.example" not in domains


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.slow
def test_a_browser_shows_it_and_users_text_stays_text(tmp_path, cli):
    hostile = {"text": f"{HOSTILE} {prose(0)}", "url": "https://<img src=x>/", "score": 4, "<img src=x>": 1}
    source = write_jsonl(tmp_path / "a.jsonl", [hostile, *RECORDS])
    corpus = curate(source, tmp_path / "out", where="score >= 3", partition_by="score")
    assert cli("report", corpus, "--output", tmp_path / "report.html")[0] == 0
    page = rendered(tmp_path / "report.html")
    assert "<img" not in page and "<script" not in page
    assert "&lt;/pre&gt;&lt;img src=x" in page
    assert "4.8% are under 3" in page and re.search(r"<b>a\.example</b> · 10 documents", page)
    assert page.count("<svg") > 60
