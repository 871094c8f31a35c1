"""Every real template gives the outcome that template_results.md claims for it, on each kind of chat."""

import re

import pytest

from tests.chat import conformance
from tests.fixtures import ROOT, TEMPLATES, needs_assets, needs_data

pytestmark = needs_assets
PAGE = (ROOT / "docs/templates.md").read_text()
RESULTS = (ROOT / "tests/chat/template_results.md").read_text()
TABLE = re.findall(r"^\| ([a-z0-9_, ]+) \| (.+) \|$", RESULTS, re.MULTILINE)
DOCUMENTED = {name: refusals for names, refusals in TABLE for name in names.split(", ")}
# From families that differ in their headers, terminators, tool calls and reasoning.
SAMPLE = ("glm4moe", "gptoss", "mistral_v2", "idefics3", "deepseekv3", "llama3_1", "qwen3_v2")
NAMES = [pytest.param(name, marks=() if name in SAMPLE else pytest.mark.slow) for name in conformance.template_names()]


@pytest.mark.parametrize("name", NAMES)
def test_a_real_template_is_exact_but_for_its_documented_refusals(name):
    assert conformance.refusals(conformance.check(TEMPLATES / f"{name}.jinja")) == DOCUMENTED[name]


@needs_data
@pytest.mark.parametrize("name", conformance.other_templates())
@pytest.mark.slow
def test_a_template_from_elsewhere_is_exact_on_all_that_transformers_renders(name):
    outcomes = conformance.check(conformance.other_templates()[name])
    assert conformance.our_refusals(outcomes) == "none"


def test_the_table_lists_every_template_and_the_manual_gives_its_totals():
    assert sorted(DOCUMENTED) == conformance.template_names()
    assert DOCUMENTED.keys() >= set(SAMPLE)
    runs = len(DOCUMENTED) * len(conformance.CHATS)
    kinds = [kinds for cell in DOCUMENTED.values() for kinds in re.findall(r"(?:^|; )([a-z, ]+):", cell)]
    refused = sum(len(each.split(", ")) for each in kinds)
    assert f"Of those {runs} runs, {runs - refused} are exact and {refused} are refused" in PAGE
