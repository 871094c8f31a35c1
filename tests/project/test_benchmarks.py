"""How the benchmarks' rounds become the published table and chart."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.chart import chart
from benchmarks.measuring import ROOT, Result, median_of


def rounds(figures, lower_is_better=False):
    return [Result("work", "peer", figure, "×", 2, f"round of {figure}", lower_is_better) for figure in figures]


@pytest.mark.parametrize(
    ("results", "cells"),
    [
        (rounds([9, 1, 3]), "3.00× (1.00 to 9.00) | ≥ 2× | round of 3"),
        (rounds([3]), "3.00× | ≥ 2× | round of 3"),
        (rounds([3, 1]), "1.00× (1.00 to 3.00) | ≥ 2×, **missed** | round of 1"),
        (rounds([3, 1], lower_is_better=True), "3.00× (1.00 to 3.00) | ≤ 2×, **missed** | round of 3"),
    ],
)
def test_a_row_gives_the_middle_round_or_the_worse_of_two(results, cells):
    assert median_of(results).line() == f"| work | peer | {cells} |"


def test_the_chart_draws_speeds_against_peers_and_nothing_else():
    svg = chart(
        [
            Result("fast", "datatrove", 40, "×", 35, ""),
            Result("slow", "a script over gigatoken", 0.3, "×", None, ""),
            Result("the same verdict", "datatrove", 98.9, "%", 97, ""),
            Result("2 workers", "1 worker", 1.5, "×", 1.8, ""),
        ]
    )
    *bars, _legend = (text.text for text in ElementTree.fromstring(svg).findall("{*}text"))
    assert bars == ["fast, against datatrove", "40.0×", "slow, against a script over gigatoken", "0.3×"]


def test_every_benchmark_can_be_imported():
    done = subprocess.run([sys.executable, "-m", "benchmarks", "unknown"], cwd=ROOT, capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("The benchmarks are: gpt2_large, ")
