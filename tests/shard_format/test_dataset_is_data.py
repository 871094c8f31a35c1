"""Opening a dataset runs no code that it names, and touches no path outside its folder."""

import json
import shutil
import zlib

import numpy as np
import pytest

from reader import DatasetError, GrainPipelineBuilder
from tests.fixtures import documents, everything, same

OUTSIDE = ["../outside", "shards/../../outside", "/tmp/outside", "file:///outside", "a::file://b", "~/outside"]


@pytest.fixture
def copy(web, tmp_path):
    return shutil.copytree(web, tmp_path / "copy")


def edit_manifest(dataset, edit):
    for file in (dataset / "manifest.json", dataset / "snapshots/000001.json"):
        manifest = json.loads(file.read_text())
        edit(manifest)
        file.write_text(json.dumps(manifest))


def edit_index(dataset, **first_entry):
    (file,) = dataset.glob("tables/index-*")
    index = np.load(file)
    for name, value in first_entry.items():
        index[name][0] = value
    np.save(file, index)
    edit_manifest(dataset, lambda manifest: manifest["index"].update(crc32=zlib.crc32(file.read_bytes())))


@pytest.mark.parametrize("path", OUTSIDE)
@pytest.mark.parametrize("key", ["index", "inputs", "rejects", "tokenizer", "tokenizer file", "shard"])
def test_a_path_that_leads_outside_is_refused(copy, cli, key, path):
    edits = {
        "index": lambda manifest: manifest["index"].update(path=path),
        "inputs": lambda manifest: manifest["inputs"].update(path=path),
        "rejects": lambda manifest: manifest.update(rejects=[path]),
        "tokenizer": lambda manifest: manifest["tokenizer"].update(folder=path),
        "tokenizer file": lambda manifest: manifest["tokenizer"]["checksums"].update({path: "0"}),
    }
    if key == "shard":
        edit_index(copy, path=path)
    else:
        edit_manifest(copy, edits[key])
    with pytest.raises(DatasetError, match="is not a path inside the dataset"):
        everything(copy)
    for arguments in (["verify", "--repair"], ["clean", "--grace-hours=0"], ["inspect", "--row=0"]):
        assert "is not a path inside the dataset" in cli(*arguments, copy)[2]


def test_a_later_key_is_ignored_and_an_unknown_task_is_refused(web, copy):
    edit_manifest(copy, lambda manifest: manifest["layout"].update(later=1))
    assert same(everything(copy), everything(web))
    edit_manifest(copy, lambda manifest: manifest["layout"].update(task="later"))
    with pytest.raises(DatasetError, match="does not know the task 'later'"):
        GrainPipelineBuilder(copy).batch(1).build()


@pytest.mark.parametrize("change", [-1, 1])
def test_a_count_of_rows_that_is_not_the_indexs_is_refused(copy, change):
    edit_manifest(copy, lambda manifest: manifest["tally"].update(rows=manifest["tally"]["rows"] + change))
    with pytest.raises(DatasetError, match="rows, but the index gives"):
        next(iter(GrainPipelineBuilder(copy).batch(1).build()))


ON_TWO_WORKERS = pytest.param(["--deep", "--workers=2"], marks=pytest.mark.slow)


@pytest.mark.parametrize("flags", [["--deep"], ["--repair"], ON_TWO_WORKERS, ["--deep", "--formatter=a:b"]])
def test_a_formatter_is_imported_only_if_the_user_names_it_too(mill, write_module, tmp_path, cli, flags):
    text = "open('imported', 'w').close()\ndef same(record): return record\n"
    write_module("marking.py", text)
    dataset = mill(documents(9), formatter="marking:same", output=tmp_path / "out")
    write_module("marking.py", text)
    (tmp_path / "imported").unlink()
    if "--repair" in flags:
        next(tmp_path.glob("out/shards/*")).unlink()
    status, _, errors = cli("verify", dataset, *flags)
    assert (status, (tmp_path / "imported").exists()) == (2, False)
    assert "'marking:same'" in errors
    assert cli("verify", dataset, flags[0], "--formatter=marking:same")[0] == 0
