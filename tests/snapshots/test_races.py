"""Every pair of commands, with the second placed at a storage operation of the first, in a folder and in a bucket.

The first is held at that operation until the second has ended, or is waiting for it. `make test` takes a few seeded
places for some pairs, `make test-slow` for the others, and `make test-races` each place for every pair.
"""

import os
import random
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from itertools import chain, count, product

import pytest

from beam_jobs import Recipe, prepare
from beam_jobs.snapshots import locks
from beam_jobs.snapshots.clean import clean
from beam_jobs.snapshots.removal.remove import remove
from beam_jobs.snapshots.undo import undo
from shard_format import TokenmillError
from shard_format.io import storage
from shard_format.manifest import committed_snapshots, load_manifest
from tests.fixtures import write_jsonl
from tests.servers import RepeatingS3, as_s3
from tests.snapshots.helpers import assert_all_valid, documents_in, files_with

SEED = int(os.environ.get("TOKENMILL_RACE_SEED", 0))
TAKES_EACH_PLACE = "TOKENMILL_RACE_SEED" in os.environ
COMMANDS = ("append", "replace", "remove", "undo", "purge", "clean")
SAMPLE = {"folder": {"purge-replace", "remove-undo", "clean-append"}, "bucket": {"append-purge"}}
SECRETS = ("Zebulon lives at the mill", "Quixote lives by the river")
# The two commands of a pair each have their own of these.
REMOVED = ("old stone", "the wheel")
NEW_FILES = ({"n": ["new flour", *SECRETS]}, {"m": ["more flour", *SECRETS]})
CORRECTIONS = ({"a": ["grain turns", SECRETS[0], "the wheel", "mended"]}, {"c": ["river runs", "fixed", SECRETS[1]]})
NIGHTS = (
    {
        "a": ["grain turns", SECRETS[0], "shared water", "the wheel"],
        "b": ["shared water", "old stone", "under the mill"],
        "c": ["river runs", SECRETS[1], "into flour"],
    },
    {"d": ["a later day", SECRETS[0], "while it runs"]},
)


class Scene:
    """A dataset after two nights, whose first two files have since been corrected on disk."""

    def __init__(self, folder, tokenizer, dedup, holdout_fraction):
        self.raw, self.template, self.dedup = folder / "raw", folder / "template", dedup
        self.settings = {"tokenizer": tokenizer, "max_target_length": 64, "id_column": "id", "dedup": dedup}
        self.settings |= {"holdout_fraction": holdout_fraction, "append": True}
        for files in NIGHTS:
            self._write(files)
            self._prepare(files, self.template)
        self._write({name: texts for files in (*NEW_FILES, *CORRECTIONS) for name, texts in files.items()})

    def command(self, name, which, root):
        return {
            "append": partial(self._prepare, NEW_FILES[which], root),
            "replace": partial(self._prepare, CORRECTIONS[which], root, replace_changed=True),
            "remove": partial(remove, root, [self._id(REMOVED[which])]),
            "undo": partial(undo, root),
            "purge": partial(remove, root, [self._id(SECRETS[which])], purge=True),
            "clean": partial(clean, root, grace_seconds=0),
        }[name]

    def expected(self, commands):
        """The documents that are left if these commands run one after the other."""
        states, purged = [(NIGHTS[0], set()), (NIGHTS[0] | NIGHTS[1], set())], set()
        for name, which in commands:
            files, removed = states[-1]
            files = files | {"append": NEW_FILES, "replace": CORRECTIONS}.get(name, ({}, {}))[which]
            states.append((files, removed | ({REMOVED[which]} if name == "remove" else set())))
            purged |= {SECRETS[which]} if name == "purge" else set()
            states = states[:-2] if name == "undo" else states
        files, removed = states[-1]
        texts = [text for own in files.values() for text in own if text not in removed | purged]
        return sorted(set(texts) if self.dedup else texts)

    def _id(self, text):
        files = NIGHTS[0]
        return next(f"{name}{files[name].index(text)}" for name in files if text in files[name])

    def _write(self, files):
        for name, texts in files.items():
            old = NIGHTS[0].get(name, texts)
            ids = [f"{name}{old.index(text)}" if text in old else f"{name}-new" for text in texts]
            write_jsonl(self.raw / f"{name}.jsonl", [{"text": t, "id": i} for t, i in zip(texts, ids, strict=True)])

    def _prepare(self, files, root, **more):
        prepare(Recipe(input=[self.raw / f"{name}.jsonl" for name in files], output=root, **self.settings, **more))


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, tokenizer, bucket):
    """A holdout doubles the operations, and a bucket's are slow."""
    fraction = 0 if bucket else 0.3
    return [Scene(tmp_path_factory.mktemp("scene"), tokenizer, dedup, fraction) for dedup in (None, "exact")]


@pytest.fixture(scope="module")
def bucket(request):
    with as_s3(RepeatingS3()) if request.param == "bucket" else nullcontext() as made:
        yield made


@pytest.fixture(autouse=True)
def as_in_two_processes(monkeypatch):
    """Before Python 3.12, a cached property has one lock for all instances, which the held command could be holding."""
    modules = [module for name, module in sys.modules.items() if name.startswith(("beam_jobs", "shard_format"))]
    for kind in {value for module in modules for value in vars(module).values() if isinstance(value, type)}:
        for member in vars(kind).values():
            if isinstance(member, cached_property):
                monkeypatch.setattr(member, "lock", nullcontext(), raising=False)


def outcome_of(command):
    """Returns None, or a refusal, which must say what to do."""
    try:
        command()
    except TokenmillError as error:
        assert any(words in str(error) for words in ("again", "look at it first", "no append to undo")), error
        assert not any(words in str(error) for words in ("Errno", "The job failed")), error
        return error
    return None


@contextmanager
def before_each_operation(root, hook):
    """Each request to a store, and each read, listing, look-up, write and deletion on a disk."""

    def hooked(call, path, *arguments, **keywords):
        if str(path).startswith(root):
            hook()
        return call(path, *arguments, **keywords)

    names = ["_request", *(["_flush", "_type_of", "sizes"] if storage.is_local(root) else [])]
    with pytest.MonkeyPatch.context() as patch:
        for name in names:
            patch.setattr(storage, name, partial(hooked, getattr(storage, name)))
        yield


def race(root, first, second, place):
    """Returns each command's outcome, and the operations that the first had made before the second began."""
    operations, may_go_on, started = count(), threading.Event(), []

    def hook():
        if not started and next(operations) == place:
            started.append(None)
            started.append(pool.submit(outcome_of, second))
            started[1].add_done_callback(lambda _: may_go_on.set())
            assert may_go_on.wait(60)

    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch, before_each_operation(root, hook):
        patch.setattr(locks, "_pause", lambda: may_go_on.set() or threading.Event().wait(0.02 * random.random()))
        outcome = outcome_of(first)
        if started:
            return [outcome, started[1].result()], place
    return [outcome, outcome_of(second)], next(operations)


def check(scene, dataset, pair, outcomes, oracle):
    assert_all_valid(dataset)
    done = [(name, which) for which, name in enumerate(pair) if outcomes[which] is None and name != "clean"]
    committed = [load_manifest(str(dataset), number).operation for number in committed_snapshots(str(dataset))[2:]]
    assert sorted(committed) == sorted(name for name, _ in done), outcomes
    done.sort(key=lambda each: committed.index(each[0]))
    assert load_manifest(str(dataset)).snapshot == 2 + len(done)
    assert sorted(chain(*documents_in(dataset, oracle))) == scene.expected(done)
    for which, secret in enumerate(SECRETS):
        assert bool(files_with(dataset, secret[:7], oracle)) == (("purge", which) not in done)
    assert not list(dataset.glob("locks/*"))


def pairs():
    for store, pair in product(SAMPLE, product(COMMANDS, repeat=2)):
        name = "-".join(pair)
        marks = () if TAKES_EACH_PLACE or name in SAMPLE[store] else pytest.mark.slow
        yield pytest.param(store, pair, id=f"{store}-{name}", marks=marks)


@pytest.mark.parametrize(("bucket", "pair"), list(pairs()), indirect=["bucket"], scope="module")
def test_two_commands_at_once_give_what_they_would_in_turn_or_a_refusal(pair, scenes, bucket, oracle, tmp_path):
    scene = scenes[("replace" in pair) ^ (SEED % 2)]  # each pair runs with and without deduplication, by turns

    def play(place):
        folder = tmp_path / "dataset"
        root = bucket.upload(scene.template, "dataset") if bucket else str(shutil.copytree(scene.template, folder))
        commands = [scene.command(name, which, root) for which, name in enumerate(pair)]
        outcomes, operations = race(root, *commands, place)
        print(f"at operation {place}: {outcomes}")
        for attempt in range(2):
            check(scene, bucket.download("dataset", folder) if bucket else folder, pair, outcomes, oracle)
            refused = [which for which in (0, 1) if outcomes[which] and pair[which] != "undo"]
            if bucket or not refused:
                shutil.rmtree(folder)
            if not refused:
                return operations
            assert attempt == 0, "the remedy is to run it again"
            outcomes = [outcome_of(commands[which]) if which in refused else outcomes[which] for which in (0, 1)]

    places = range(play(place=None))
    assert len(places) > 10 and (bucket is None or bucket.repeated)
    for place in places if TAKES_EACH_PLACE else random.Random(f"{pair}").sample(places, 1 if bucket else 3):
        play(place)
