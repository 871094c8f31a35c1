"""A folder of source code is a corpus, and a folder of data with some scripts is not."""

import shutil
import zipfile

import pytest

from beam_jobs import Recipe
from beam_jobs.sources.discovery.listing import input_files
from shard_format import UsageError
from tests.curation.helpers import kept_ids
from tests.fixtures import CASES, summary, texts, write_jsonl

REPO = CASES / "files/python-repo/repo"
PROGRAMS = [f"pkg/m{number}.py" for number in range(5)]
MANY = {f"src/m{number}.rs": 100 for number in range(12)}


def folder_of(folder, sizes):
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x" * size)
    return folder


def chosen(source, **settings):
    files = input_files(Recipe(input=source, output="unused", max_target_length=8, **settings))
    return [file.path.removeprefix(f"{source}/") for file in files]


def test_each_file_is_a_document_with_its_path_in_a_folder_a_glob_or_an_archive(mill, tmp_path, cli):
    names = ["guide.md", *PROGRAMS]
    dataset = mill(REPO, id_column="path")
    assert (texts(dataset), kept_ids(dataset)) == ([(REPO / name).read_text() for name in names], names)
    assert summary(dataset)["warnings"] == []
    assert cli("verify", dataset, "--deep")[0] == 0
    archive = shutil.make_archive(tmp_path / "repo", "gztar", REPO.parent)
    with zipfile.ZipFile(from_a_mac := shutil.make_archive(tmp_path / "repo", "zip", REPO.parent), "a") as more:
        more.writestr("__MACOSX/repo/._guide.md", "")
    for source in (archive, from_a_mac, f"{REPO}/**/*.py"):
        assert sorted(kept_ids(mill(source, id_column="path", where="path LIKE 'pkg/%'"))) == PROGRAMS


def test_a_holdout_by_path_survives_edits_and_moves(mill, tmp_path):
    def held_out(folder, size):
        sizes = {f"m{number}.py": size + number for number in range(40)}
        dataset = mill(folder_of(folder, sizes), id_column="path", holdout_key="path", holdout_fraction=0.3)
        return kept_ids(f"{dataset}/holdout")

    assert held_out(tmp_path / "a", 1) == held_out(tmp_path / "b", 50) != []


@pytest.mark.parametrize(
    ("read", "others"),
    [
        ({"eval.py": 9, "model.py": 9, "tests/test_a.py": 9, "train.py": 9}, {"LICENSE": 99, "logo.png": 999}),
        ({"Makefile": 9, "README.md": 9, "a.js": 9, "b.ts": 9}, {"package.json": 9, "node_modules/x/c.js": 9}),
        (MANY, {"data/sample.jsonl": 99, "font.ttf": 9999}),
        ({"a.py": 9, "b.py": 9}, {"tests/fixture.csv": 9999}),
        ({"train.json": 9}, {"a.py": 99, "b.py": 99}),
        ({"train.jsonl": 9}, {"a.py": 99, "b.py": 99, "c.js": 99}),
        ({"corpus.txt": 999}, {"a.py": 9, "b.py": 9}),
        ({f"page{number}.md": 9 for number in range(12)}, {"conf.py": 99}),
        ({"train/a.py": 9, "train/b.py": 9}, {"test/a.py": 9}),
    ],
)
def test_a_project_is_told_from_data(tmp_path, read, others):
    assert chosen(folder_of(tmp_path, read | others)) == sorted(read)


def test_where_that_is_unclear_the_job_stops_unless_the_dataset_has_chosen(mill, tmp_path):
    write_jsonl(tmp_path / "raw/a.jsonl", ["word " * 999])
    dataset = mill(tmp_path / "raw")
    folder_of(tmp_path / "raw", MANY)
    with pytest.raises(UsageError, match="--format code.*a glob"):
        mill(tmp_path / "raw")
    assert len(texts(mill(tmp_path / "raw", format="code"))) == len(MANY)
    folder_of(tmp_path / "raw", dict.fromkeys(MANY, 9999))
    assert len(texts(mill(tmp_path / "raw", output=dataset, append=True))) == 1


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"corpus.cs": 9, "corpus.en": 9}, "does not tell its format"),
        ({"corpus.conll": 9999, "a.py": 9, "b.py": 9}, "does not tell its format"),
        ({"news.cs": 9, "news.pl": 9, "news.en": 9}, "--format code"),
        (MANY | {"data/train.jsonl": 9}, "--format code"),
        ({"a.txt": 9, "a.py": 99, "b.py": 99}, "--format code"),
        ({"cacerts.txt": 9999} | {f"m{number}.py": 9 for number in range(6)}, "--format code"),
    ],
)
def test_what_may_be_no_project_is_not_read_as_one(tmp_path, sizes, message):
    with pytest.raises(UsageError, match=message):
        chosen(folder_of(tmp_path, sizes))
