"""Ids that repeat across raw files, which a corpus mixes in its own."""

import random
import shutil

import pyarrow.parquet as pq
import pytest

from tests.corpus.helpers import curate
from tests.curation.helpers import prose
from tests.fixtures import texts, write_jsonl

CHANGING = {"id_column": "id", "append": True, "replace_changed": True}


class Route:
    """Raw files whose ids are line numbers, and the corpora through which they reach a dataset."""

    def __init__(self, folder, mill, cli):
        self.folder, self.mill, self.cli = folder, mill, cli
        self.raw, self.rows = folder / "raw", folder / "rows"
        self.corpora = [{}]  # each one's settings

    def write(self, name, own):
        records = [{"id": n, "text": text, "odd": n % 2} for n, text in enumerate(own)]
        return write_jsonl(self.raw / f"{name}.jsonl", records)

    def follow(self, **settings):
        self.source = self.raw
        for number, own in enumerate(self.corpora):
            self.source = curate(self.source, self.folder / f"corpus{number}", **CHANGING | own)
        return sorted(texts(self.mill(self.source, output=self.rows, **CHANGING | settings)))

    def remove(self, text, *flags):
        files = {file: pq.ParquetFile(file).read()["text"].to_pylist() for file in self.source.rglob("*.parquet")}
        (place,) = (f"{file}:{own.index(text) + 1}" for file, own in files.items() if text in own)
        assert self.cli("remove", self.rows, "--record", place, *flags)[0] == 0


@pytest.fixture
def route(tmp_path, mill, cli):
    return Route(tmp_path, mill, cli)


def version(name, ending, count=3):
    return [f"{prose(f'{name}{n}', 16)} {ending}" for n in range(count)]


def test_a_correction_keeps_a_record_whose_id_was_removed_from_another_file(route):
    route.write("a", a := version("a", "Old."))
    route.follow()
    route.remove(a[0])
    route.write("b", version("b", "Old."))
    route.follow()
    route.write("b", b := version("b", "New."))
    assert route.follow() == sorted(a[1:] + b)


@pytest.mark.parametrize("corpora", [[{}], [{"partition_by": "odd"}, {}]], ids=["one corpus", "two corpora"])
def test_a_removed_record_stays_out_though_another_file_has_its_id(route, mill, corpora):
    route.corpora = corpora
    route.write("a", a := version("a", "Old."))
    route.write("b", version("b", "Old."))
    route.follow()
    route.remove(a[0])
    direct = mill(route.raw, exclude_removed=route.rows, **CHANGING)
    route.write("a", a := version("a", "New."))
    route.write("b", b := version("b", "New."))
    assert route.follow() == sorted(a[1:] + b)
    assert sorted(texts(mill(route.raw, output=direct, **CHANGING))) == sorted(a[1:] + b)


def test_a_purge_erases_only_its_own_old_version(route, cli):
    for ending in ("Old.", "New."):
        route.write("a", version("a", ending))
        route.write("b", version("b", ending))
        route.follow()
    route.remove(version("a", "New.")[0], "--purge")
    found = [cli("find", route.rows, "--snapshot", 1, "--text", version(name, "Old.")[0])[0] == 0 for name in "ab"]
    assert found == [False, True]


def test_a_raw_file_is_followed_when_another_takes_its_place(route):
    log = route.write("log", old := version("a", "Old."))
    route.follow()
    route.remove(old[0])
    shutil.move(log, route.raw / "log1.jsonl")
    route.write("log", b := version("b", "Another file."))
    assert route.follow() == sorted(old[1:] + b)
    route.write("log1", a := version("a", "New."))
    assert route.follow() == sorted(a[1:] + b)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 4))])
def test_each_split_has_what_the_raw_files_would_give(route, mill, cli, tmp_path, seed):
    rng, direct, holdout = random.Random(seed), tmp_path / "direct", {"holdout_fraction": 0.4}
    route.corpora = [[{}], [{"partition_by": "odd"}], [{}, {}], [{"block_bytes": 400}]][seed % 4]
    files = {name: version(name, "First.", 8) for name in "abc"}
    changed = list(files)
    for step in range(4):
        for name in changed:
            route.write(name, files[name])
        kept = route.follow(**holdout)
        mill(route.raw, output=direct, **CHANGING | holdout)
        assert kept == sorted(texts(direct))
        assert sorted(texts(route.rows / "holdout")) == sorted(texts(direct / "holdout"))

        name, line = rng.choice([(name, n) for name in files for n, text in enumerate(files[name]) if text in kept])
        route.remove(files[name][line])
        assert cli("remove", direct, "--record", f"{route.raw}/{name}.jsonl:{line + 1}")[0] == 0
        changed = rng.sample(sorted(files), rng.randint(1, 2))
        for name in changed:
            files[name] = [f"{text} Edit {step}." if rng.random() < 0.7 else text for text in files[name]]
            if rng.random() < 0.3:  # which shifts the ids
                del files[name][rng.randrange(len(files[name]))]
