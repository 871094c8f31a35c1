"""Random sequences of operations on a corpus and its dataset. After each, it must hold what a plain model does, and
give a new run the documents that a fresh `prepare` would, less the removed ones, in the same shares.

To add an operation, give `World` a method that does it and updates the model, and a place in both lists below.
With `-m slow`, `TOKENMILL_MODEL_SEEDS=200` runs more sequences.
"""

import gzip
import json
import os
import random
import shutil
import warnings
import zlib
from contextlib import suppress
from itertools import chain, count

import numpy as np
import pytest

from beam_jobs import Recipe, prepare
from beam_jobs.maintain.verify import verify
from beam_jobs.snapshots import tables
from beam_jobs.snapshots.clean import clean
from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.snapshots.undo import undo
from reader import GrainPipelineBuilder, RemovalWarning
from shard_format import DatasetError, UsageError
from shard_format.io import storage
from shard_format.snapshot import Snapshot
from tests.fixtures import documents, summary, write_jsonl
from tests.snapshots.helpers import assert_valid, documents_in, files_with

SEEDS = range(int(os.environ.get("TOKENMILL_MODEL_SEEDS", 4)))
REPEATED = documents(6, seed=0)
OPERATIONS = {
    "new_file": 5,
    "append": 4,
    "prepare": 1,
    "kill": 4,
    "move": 1,
    "rename": 1,
    "copy": 1,
    "touch": 2,
    "edit": 1,
    "delete": 1,
    "clean": 2,
    "undo": 1,
    "remove": 2,
    "purge": 1,
    "replace": 4,
    "repair": 1,
    "read": 2,
}
EACH_ONCE = [
    *("prepare", "new_file", "kill", "append", "move", "rename", "copy", "touch", "edit", "clean", "remove", "undo"),
    *("read", "purge", "delete", "replace", "repair"),
]


class Killed(Exception):
    """Raised at every write from some moment on, so that nothing can tidy up."""


def _id_of(text):
    return f"{zlib.crc32(text.encode()):08x}"


class Reader:
    """A run that resumes with other settings each time. No token may come twice in its one epoch, nor a removed one."""

    def __init__(self, rng):
        self.rng, self.state, self.seen = rng, None, set()

    def go_on(self, dataset, removed):
        builder = GrainPipelineBuilder(dataset).shuffle(0).split_rows(self.rng.choice([16, 40, 64]))
        batches = iter(builder.batch({0: self.rng.choice([2, 5]), 4: 3}, drop_remainder=False).build())
        if self.state:
            with warnings.catch_warnings(action="ignore", category=RemovalWarning):
                batches.set_state(self.state)
            batches.move_to_snapshot()
        batches.skip(self.rng.randrange(2))
        for _, batch in zip(range(3), batches, strict=False):
            traced = batches.trace()
            assert sum(each.length for each in traced) == np.count_nonzero(batch["inputs_segmentation"])
            assert {each.id for each in traced}.isdisjoint(map(_id_of, removed))
            places = {(each.row, each.id, each.record, each.offset + n) for each in traced for n in range(each.length)}
            assert self.seen.isdisjoint(places)
            self.seen |= places
        self.state = json.loads(json.dumps(batches.get_state()))


class World:
    def __init__(self, folder, seed, tokenizer, oracle, dedup, other):
        self.rng, self.numbers, self.oracle = random.Random(seed), count(1), oracle
        self.raw, self.output = folder / "raw", folder / "out"
        self.settings = {"tokenizer": tokenizer, "max_target_length": 64, "block_bytes": 3000, "holdout_fraction": 0.3}
        self.settings |= {"dedup": dedup, "id_column": "id"}
        self.dedup, self.other = dedup, other
        self.raw.mkdir()
        # The model. A content is a tuple of documents.
        self.files = {}  # the content of each input, by its name
        self.snapshots = []  # the contents that each snapshot holds
        self.appends = []  # those of the snapshots that an undo can go back to
        self.removed = []  # the documents that each snapshot has been rid of
        self.undoable = []  # those of the snapshots that an undo can go back to
        self.reader = Reader(self.rng)
        self.purged = set()
        self.names = {}  # one that each content has had
        self.fresh = {}  # what one job makes of each set of contents

    @property
    def held(self):
        return self.snapshots[-1] if self.snapshots else frozenset()

    def new_file(self):
        number = next(self.numbers)
        name = f"{number}.jsonl{self.rng.choice(['', '.gz'])}"
        repeated = self.rng.sample(REPEATED, 3)
        self._write(name, (*documents(self.rng.choice([15, 40]), seed=number), *repeated))

    def append(self):
        self._run(append=True)

    def prepare(self):
        if self.snapshots and set(self.files.values()) != self.held:
            with pytest.raises(UsageError, match="other inputs"):
                self._prepare(append=False)
        else:
            self._run(append=False)

    def kill(self):
        """Dies at a random write. Any later run resumes it, whatever has become of the files by then."""
        writes, last, flush = count(), self.rng.randrange(35), storage._flush

        def dying(local):
            if next(writes) >= last:
                raise Killed
            flush(local)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(storage, "_flush", dying)
            try:
                self._prepare(append=True)
            except Exception:
                assert next(writes) > last
        if len(list(self.output.glob("snapshots/*.json"))) > len(self.snapshots):
            self._commit_files()
            self.append()  # which publishes it

    def move(self):
        self.raw = self.raw.rename(self.raw.with_name(f"raw-{next(self.numbers)}"))

    def rename(self):
        old = self._any_file()
        new = f"{next(self.numbers)}-{old}"
        (self.raw / old).rename(self.raw / new)
        self.files[new] = self.files.pop(old)

    def copy(self):
        """Only a file that is in the dataset for good: two copies in one run are both kept."""
        old = self._any_file()
        if self.appends and self.files[old] in self.appends[0]:
            new = f"{next(self.numbers)}-{old}"
            shutil.copy(self.raw / old, self.raw / new)
            self.files[new] = self.files[old]

    def touch(self):
        os.utime(self.raw / self._any_file(), (self.rng.randrange(10**9),) * 2)

    def edit(self):
        """Changes a file, and puts its time back. If the dataset holds it, that is refused."""
        name = self._any_file()
        content, stamp = self.files[name], (self.raw / name).stat().st_mtime_ns
        if list(self.files.values()).count(content) > 1:  # with its copy there, it would be a new file
            return
        if content in self.held:
            self.append()  # so that the dataset has seen it at its present path
        mark = f"{next(self.numbers):03}"
        self._write(name, tuple(mark + text[3:] for text in content))
        os.utime(self.raw / name, ns=(stamp, stamp))
        if content in self.held:
            with pytest.raises(UsageError, match="has changed since"):
                self._prepare(append=True)
            self._write(name, content)

    def delete(self):
        if len(self.files) > 1:
            name = self._any_file()
            (self.raw / name).unlink()
            del self.files[name]

    def clean(self):
        with suppress(DatasetError):  # no run has started
            clean(str(self.output), grace_seconds=0)

    def undo(self):
        if len(self.appends) > 1:
            undo(str(self.output))
            self.appends.pop()
            self.undoable.pop()
            self.snapshots.append(self.appends[-1])
            self.removed.append(self.undoable[-1])
            self.reader = Reader(self.rng)  # it may have been reading the rows that were undone

    def remove(self, purge=False):
        if texts := sorted({text for content in self.held for text in content} - self.removed[-1]) if self.held else []:
            text = self.rng.choice([text for text in texts if text in REPEATED or self.rng.random() < 0.1] or texts)
            remove(str(self.output), [_id_of(text)], purge=purge)
            self._commit(self.held, self.removed[-1] | {text})
            if purge:
                self.purged.add(text)
                self.removed = [each | {text} for each in self.removed]
                self.undoable = [each | {text} for each in self.undoable]

    def purge(self):
        self.remove(purge=True)

    def replace(self):
        """Corrects a file. It keeps some of its documents, which may be those that others were dropped for."""
        self._restore_deleted_files()
        self.append()
        name = self._any_file()
        old = self.files[name]
        if list(self.files.values()).count(old) == 1:
            kept = [text for text in old if self.rng.random() < 0.4]
            self._write(name, (*documents(10, seed=next(self.numbers)), *kept, *self.rng.sample(REPEATED, 1)))
            prepare(Recipe(input=self.raw, output=self.output, append=True, replace_changed=True, **self.settings))
            self._commit(self.held - {old} | {self.files[name]}, self.removed[-1])
            self.appends, self.undoable = self.appends[-1:], self.undoable[-1:]  # before it, the file had changed

    def repair(self):
        """Loses every shard of the newest snapshot."""
        if self.snapshots:
            self._restore_deleted_files()
            self.append()  # which finds the files that have moved
            for split in Snapshot.open(self.output).splits():
                for shard in range(len(split.index)):
                    os.remove(split.shard_path(shard))
                assert verify(split, repair=True).problems == []

    def read(self):
        if self.snapshots:
            self.reader.go_on(self.output, self.removed[-1])

    def check(self, snapshot=None):
        if not self.snapshots:
            assert not (self.output / "manifest.json").exists()
            return
        main = Snapshot.open(self.output, snapshot)
        assert main.manifest.snapshot == (snapshot or len(self.snapshots))
        assert_valid(self.output, snapshot)
        held, removed = self.snapshots[main.manifest.snapshot - 1], self.removed[main.manifest.snapshot - 1]
        sides = documents_in(self.output, self.oracle, snapshot)
        read = [text for content in held for text in content if text not in removed]
        assert sorted(chain(*sides)) == sorted(set(read) if self.dedup else read)
        assert sides == [[text for text in side if text not in removed] for side in self._fresh(held)]
        if snapshot is None:
            self._check_shares()
            for text in (text for text in self.purged if len(text) > 30):
                assert files_with(self.output, text[:30], self.oracle) == []

    def _fresh(self, contents):
        """Returns each split's documents after one `prepare` of these files."""
        if contents not in self.fresh:
            folder = self.output.with_name(f"fresh-{len(self.fresh)}")
            for number, content in enumerate(contents):
                write_jsonl(folder / f"raw/{number}.jsonl", [{"text": text, "id": _id_of(text)} for text in content])
            prepare(Recipe(input=folder / "raw", output=folder / "out", **self.settings))
            self.fresh[contents] = documents_in(folder / "out", self.oracle)
        return self.fresh[contents]

    def _check_shares(self):
        """Half of a new mixture's tokens are this dataset's. It reads whole epochs, as rows differ in their fill."""
        mixture = GrainPipelineBuilder.mix({self.output: 1, self.other: 1}, max_epochs={self.output: 3})
        builder = mixture.shuffle(0).with_source_ids().batch(5000)
        ids = next(iter(builder.build()))["source_ids"]
        own = np.flatnonzero(ids[:, 0] == 0)
        ours, theirs = (np.count_nonzero(ids[: own[-1] + 1] == source) for source in (0, 1))
        assert ours == 3 * summary(self.output)["tokens"]
        assert ours / (ours + theirs) == pytest.approx(0.5, abs=0.02)

    def _restore_deleted_files(self):
        for content in sorted(self.held - set(self.files.values())):
            self._write(f"{next(self.numbers)}-{self.names[content]}", content)

    def _run(self, append):
        self._prepare(append)
        if not set(self.files.values()) <= self.held:
            self._commit_files()

    def _prepare(self, append):
        prepare(Recipe(input=self.raw, output=self.output, append=append, **self.settings))

    def _commit_files(self):
        self._commit(self.held | set(self.files.values()), self.removed[-1] if self.removed else frozenset())

    def _commit(self, contents, removed):
        self.snapshots.append(contents)
        self.appends.append(contents)
        self.removed.append(removed)
        self.undoable.append(removed)

    def _any_file(self):
        return self.rng.choice(sorted(self.files))

    def _write(self, name, content):
        data = "".join(json.dumps({"text": text, "id": _id_of(text)}) + "\n" for text in content).encode()
        (self.raw / name).write_bytes(gzip.compress(data, mtime=0) if name.endswith(".gz") else data)
        self.files[name], self.names[content] = content, name


@pytest.mark.parametrize("seed", [None, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SEEDS)])
def test_the_dataset_holds_what_the_model_does(tmp_path, tokenizer, oracle, web, monkeypatch, seed):
    """With no seed, it does each operation once."""
    is_random, seed = seed is not None, 1 if seed is None else seed
    if seed % 2:  # tables in parts, which real datasets reach only after 32 snapshots
        monkeypatch.setattr(tables, "SNAPSHOTS_WITH_WHOLE_TABLES", 1)
        monkeypatch.setattr(tables, "_PARTS_JOINED", 2)
    world = World(tmp_path, seed, tokenizer, oracle, dedup="exact" if seed % 4 in (1, 2) else None, other=web)
    operations = world.rng.choices(list(OPERATIONS), OPERATIONS.values(), k=40) if is_random else EACH_ONCE
    for operation in ["new_file", *operations, "append"]:
        print(operation)
        getattr(world, operation)()
        world.check()
    for snapshot in range(1, len(world.snapshots) + 1):
        world.check(snapshot)
