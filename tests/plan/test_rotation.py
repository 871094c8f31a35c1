"""Log rotation: many files have one path in turn, and the ids of each start at 0."""

import gzip
import json
import random
import re
import shlex

import pytest

from shard_format import UsageError
from shard_format.snapshot import Snapshot
from tests.curation.helpers import prose
from tests.fixtures import segments, write_jsonl

SETTINGS = {"id_column": "id", "append": True, "max_target_length": 256}


def lines(name, count=3):
    return [prose(f"{name}{n}", 16) for n in range(count)]


def held(dataset):
    """A segment is a document, where `texts` would join those with one path and number."""
    return sorted(Snapshot.open(dataset).model.decode(each.tokens.tolist()[:-1]) for each in segments(dataset))


class Logs:
    def __init__(self, folder, mill, cli):
        self.raw, self.rows, self.mill, self.cli = folder / "logs", folder / "rows", mill, cli

    def path(self, age=0):
        return self.raw / (f"app.{age}.jsonl" if age else "app.jsonl")

    def write(self, texts, age=0):
        write_jsonl(self.path(age), [{"id": n, "text": text} for n, text in enumerate(texts)])
        return texts

    def rotate(self, texts, keep=2):
        for age in reversed(range(keep)):
            if self.path(age).exists():
                self.path(age).replace(self.path(age + 1))
        return self.write(texts)

    def follow(self, **settings):
        return held(self.mill(self.raw, **{"output": self.rows} | SETTINGS | settings))

    def remove(self, name, *flags):
        return self.cli("remove", self.rows, "--record", f"{self.path()}:{name}", *flags)

    def remove_as_found(self, text, *flags):
        (advice,) = re.findall("to remove it: (.*)", self.cli("find", self.rows, "--text", text)[1])
        assert self.cli("remove", self.rows, *shlex.split(advice), *flags)[0] == 0
        return shlex.split(advice)


@pytest.fixture
def logs(tmp_path, mill, cli):
    return Logs(tmp_path, mill, cli)


@pytest.mark.parametrize("times_chunked", [0, 1, 2])
@pytest.mark.parametrize("which", [0, 1])
def test_a_name_that_two_records_have_removes_only_the_chosen_one(logs, mill, tmp_path, which, times_chunked):
    a = logs.write(lines("a"))
    logs.follow()
    b = logs.rotate(lines("b"))
    logs.follow()
    for _ in range(times_chunked):
        logs.rows = mill(logs.rows, max_target_length=512)
    for name in ("2", "2@3"):
        assert logs.remove(name, "--purge")[0] == 2
    logs.remove_as_found([a, b][which][1], "--purge")
    left = sorted({*a, *b} - {[a, b][which][1]})
    assert held(logs.rows) == left
    assert logs.follow(output=tmp_path / "new", exclude_removed=logs.rows) == left


def test_a_name_never_comes_to_mean_another_files_record(logs, cli):
    a = logs.write(lines("a"))
    logs.follow()
    b = logs.rotate(lines("b"))
    logs.follow()
    name = logs.remove_as_found(a[1])
    a = logs.write([f"{text} Corrected." for text in a], age=1)
    logs.follow(replace_changed=True)
    assert "--snapshot" in cli("remove", logs.rows, *name, "--purge")[2]
    assert cli("remove", logs.rows, *name, "--purge", "--snapshot", 2)[0] == 0
    assert held(logs.rows) == sorted([a[0], a[2], *b])


def test_a_file_that_takes_anothers_place_has_ids_of_its_own(logs, tmp_path):
    a = logs.write(lines("a"))
    logs.follow()
    assert logs.remove(1)[0] == 0
    b = logs.rotate(lines("b"))
    assert logs.follow() == logs.follow(output=tmp_path / "new", exclude_removed=logs.rows) == sorted(a[1:] + b)
    b = logs.write([f"{text} Corrected." for text in b])
    assert logs.follow(replace_changed=True) == sorted(a[1:] + b)


def test_a_rejected_line_of_one_file_needs_no_tag(logs):
    logs.write([*lines("a"), None])
    logs.follow(max_bad_records=1)
    logs.rotate(lines("b"))
    logs.follow(max_bad_records=1)
    assert logs.remove(4)[0] == 0


def test_the_live_log_may_be_empty_after_each_rotation(logs):
    everything = []
    for name in "abc":
        logs.write(lines(name))
        logs.follow()
        if name == "a":
            logs.remove(2)
        everything += logs.write(lines(name, 5))
        logs.rotate([])
        assert logs.follow(replace_changed=True) == sorted(everything[:1] + everything[2:])


def test_a_compressed_log_is_followed(logs):
    def add(name, texts, first=0):
        logs.raw.mkdir(exist_ok=True)
        with gzip.open(logs.raw / name, "at") as file:
            file.writelines(json.dumps({"id": n, "text": text}) + "\n" for n, text in enumerate(texts, first))
        return texts

    a = add("app.jsonl.gz", lines("a"))
    logs.follow()
    logs.remove_as_found(a.pop(1))
    a += add("app.jsonl.gz", lines("more"), 3)
    (logs.raw / "app.jsonl.gz").rename(logs.raw / "app.1.jsonl.gz")
    b = add("app.jsonl.gz", lines("b"))
    assert logs.follow(replace_changed=True) == sorted(a + b)


@pytest.mark.parametrize("more", [0, 2], ids=["a backup", "joined to other records"])
def test_a_copy_of_the_old_version_does_not_hide_a_correction(logs, tmp_path, more):
    a = logs.write(lines("a", 5))
    logs.follow()
    logs.remove(2)
    logs.write(a + lines("b", more), age=1)
    logs.write([a[0], corrected := f"{a[1]} Corrected.", *a[2:]])
    assert corrected not in logs.follow(output=tmp_path / "new", exclude_removed=logs.rows)
    assert corrected not in logs.follow(replace_changed=True)


def test_old_logs_may_be_deleted_but_not_the_last_to_have_the_path(logs):
    everything = []
    for name in "abcde":
        everything += logs.rotate(lines(name))
        assert logs.follow() == sorted(everything)
    logs.write(lines("f"))
    with pytest.raises(UsageError, match="app.jsonl has changed"):
        logs.follow()
    assert logs.follow(replace_changed=True) == sorted(everything[:-3] + lines("f"))


def test_a_rotated_log_is_corrected_while_the_live_one_grows(logs):
    a = logs.write(lines("a"))
    logs.follow()
    logs.remove(2)
    logs.rotate(lines("b"))
    logs.follow()
    a, b = logs.write([f"{text} Corrected." for text in a], age=1), logs.write(lines("b", 5))
    assert logs.follow(replace_changed=True) == sorted([a[0], a[2], *b])


@pytest.mark.parametrize("count", [3, 5], ids=["as it was", "grown"])
def test_another_dataset_follows_a_rotation_that_the_first_has_not_seen(logs, tmp_path, count):
    logs.write(lines("a"))
    logs.follow()
    logs.remove(2)
    a, b = logs.write(lines("a", count)), logs.rotate(lines("b"))
    new = {"output": tmp_path / "new", "exclude_removed": logs.rows}
    assert logs.follow(**new) == sorted([a[0], *a[2:], *b])
    a = logs.write([f"{text} Corrected." for text in a], age=1)
    assert logs.follow(replace_changed=True, **new) == sorted([a[0], *a[2:], *b])


def test_another_dataset_follows_a_file_that_was_moved_and_corrected(logs, tmp_path):
    a = logs.write(lines("a"))
    logs.follow()
    logs.remove(2)
    logs.raw = logs.raw.rename(tmp_path / "moved")
    logs.follow()
    a = logs.write([f"{text} Corrected." for text in a])
    assert logs.follow(output=tmp_path / "new", exclude_removed=logs.rows) == sorted([a[0], a[2]])


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))])
def test_two_datasets_hold_all_that_was_logged_and_not_removed(logs, tmp_path, seed):
    rng, keep = random.Random(seed), 1 + seed % 2
    files, removed = [logs.write(lines("first", 5))], set()  # the newest first; a record is known by its first words
    second = {"output": tmp_path / "second", "exclude_removed": logs.rows}
    for night in range(7):
        wanted = sorted(text for own in files for text in own if text.partition(" Edit")[0] not in removed)
        assert logs.follow(replace_changed=True) == wanted
        assert logs.follow(replace_changed=True, **second) == wanted

        text = rng.choice([text for own in files[:2] for text in own if text in wanted])
        logs.remove_as_found(text)
        removed.add(text.partition(" Edit")[0])

        if rng.random() < 0.6:
            files[0] = logs.write(files[0] + lines(f"more{night}", 2))
        if rng.random() < 0.6:
            files.insert(0, logs.rotate(lines(f"night{night}"), keep))
        elif len(files) > 1:
            files[1] = logs.write([f"{text} Edit {night}." for text in files[1]], age=1)
