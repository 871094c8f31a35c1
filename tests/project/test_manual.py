"""The manual: its commands run and print what it shows, its reference is the code's, and its links lead somewhere."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures import ROOT
from tests.project.manual import FENCE, follow, shows
from tokenmill.cli import COMMANDS, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TOPICS = [
    "recipes",
    "rows",
    "holdout",
    "tokenizers",
    "pipelines",
    "curation",
    "quality",
    "corpus",
    "filters",
    "own-code",
    "chats",
    "reader",
    "inspecting",
    "changing",
    "steering",
    "values",
    "exporting",
    "pathways",
]


def follow_in(folder, *pages):
    """Follows the pages as in a fresh clone with the sample files. Returns how many results were checked."""
    (folder / "examples").symlink_to(ROOT / "examples")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    settings = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "JAX_NUM_CPU_DEVICES": "1"}
    for command in (["examples/sample_data.py"], ["-m", "tests.project.manual", *(ROOT / page for page in pages)]):
        done = subprocess.run([sys.executable, *command], cwd=folder, env=settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    return int(done.stdout.split()[-5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["concepts", *(f"guides/{each.stem}" for each in PAGES if each.parent.name == "guides")]
)
def test_a_guide_gives_the_results_that_it_shows(tmp_path, page):
    assert follow_in(tmp_path, f"docs/{page}.md") >= 3


@pytest.mark.slow
def test_the_readme_and_the_topics_run_one_after_another(tmp_path):
    assert follow_in(tmp_path, "README.md", *(f"docs/{name}.md" for name in TOPICS)) >= 2


@pytest.mark.slow
def test_the_example_of_each_command_runs(tmp_path):
    follow_in(tmp_path, "docs/reference/commands.md")
    assert {"pages.html", "pages-megatron.idx"} <= {path.name for path in (tmp_path / "out").iterdir()}


def test_a_page_that_shows_another_result_fails(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\necho 3 rows kept\n```\n\n```output\n3 … kept\n```\n")
    assert follow([page]) == 1
    page.write_text(page.read_text().replace("3 …", "4 …"))
    with pytest.raises(AssertionError, match="3 rows kept"):
        follow([page])
    assert not shows("a\nb\nc", "a\nc")


@pytest.mark.parametrize("command", COMMANDS)
def test_each_commands_help_has_an_example_of_it(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"\n  tokenmill {command} " in capsys.readouterr().out.partition("example:")[2]


def test_the_reference_is_what_the_code_says():
    for path, text in runpy.run_path(str(ROOT / "docs/make_reference.py"))["pages"]().items():
        assert path.read_text() == text, "Run `make docs`."


def prose(page):
    return FENCE.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_heading_or_a_file_and_every_page_is_linked():
    reached = {ROOT / "README.md"}
    for page in PAGES:
        for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = (page.parent / name).resolve() if name else page
            assert target.exists(), f"{page.name}: {link}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {link}"
            reached.add(target)
    assert reached >= set(PAGES)
