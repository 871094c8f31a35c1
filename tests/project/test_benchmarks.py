"""How the benchmarks' rounds become the published table and chart."""

import shutil
import subprocess
import sys
from xml.etree import ElementTree

from benchmarks.measuring import ROOT, Result, median_of
from benchmarks.publishing import publish


def test_a_row_gives_the_middle_round_and_the_range():
    rounds = [Result("work", "peer", figure, "×", f"round of {figure}") for figure in (9, 1, 3)]
    assert median_of(rounds).line() == "| work | peer | 3.00× (1.00 to 9.00) | round of 3 |"
    assert median_of(rounds[2:]).line() == "| work | peer | 3.00× | round of 3 |"


def test_publishing_replaces_the_table_and_draws_the_speeds(tmp_path):
    page = shutil.copy(ROOT / "docs/performance.md", tmp_path / "page.md")
    before = page.read_text()
    results = [
        Result("fast", "datatrove", 40, "×", ""),
        Result("slow", "a <script>", 0.3, "×", ""),
        Result("start", "Beam", 1.3, "× its time", ""),
    ]
    publish(results, page)
    start, table, end = page.read_text().replace("<!-- end", "<!-- make bench").split("<!-- make bench -->")
    assert before.startswith(start)
    assert before.endswith(end)
    assert [line.split(" | ")[0] for line in table.splitlines()[3:7]] == ["| fast", "| slow", "| start", ""]
    *bars, _legend = (text.text for text in ElementTree.parse(tmp_path / "page.svg").findall("{*}text"))
    assert bars == ["fast, against datatrove", "40.0×", "slow, against a <script>", "0.3×"]


def test_every_benchmark_can_be_imported():
    done = subprocess.run([sys.executable, "-m", "benchmarks", "unknown"], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("The benchmarks are: prepare_text, ")
