"""`data/`: the newest snapshot's shards under plain names, for the programs that know nothing of snapshots.

Workers write only to `shards/`, so no run that dies leaves a file here. A file is named by its place in the index. So
its name stays when a removal rewrites it, and a dataset that was prepared from it sees a changed file, not a new one.

The commit links or copies the shards, a file at a time, and the next command that changes the corpus finishes one that
was cut short. Moving them would halve a bucket's size, but two commits at once could then lose a file.
"""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from beam_jobs.corpus.partitions import Folders
from shard_format import UsageError
from shard_format.io import storage
from shard_format.manifest import MANIFEST, committed_snapshots, load_manifest, snapshot_path
from shard_format.snapshot import Snapshot
from shard_format.tables.shards import indexed_shard
from shard_format.tally import Group

DATA = "data"
_INSIDE = re.compile(rf"(?P<root>.+)/{DATA}(/[^/*?[]+)?")
_FILE = re.compile(rf"(?P<root>.+)/{DATA}(/[^/]+)?/\d{{8}}\.parquet")
_FILES_AT_ONCE = 32
_CARD_NAME = "README.md"
_CARD = f"""\
---
configs:
- config_name: default
  data_files: "{DATA}/**/*.parquet"
---
A corpus that `tokenmill curate` wrote. Its documents are in `{DATA}/`, and `tokenmill inspect` describes it.
"""


def data_files(corpus: Snapshot) -> dict[str, str]:
    """Returns each file's path, with its shard's, in the order of the index."""
    folders, found = Folders(corpus.manifest), {}
    for number, shard in enumerate(map(indexed_shard, corpus.index)):
        parts = (corpus.root, DATA, folders.of(shard.stem), f"{number:08d}.parquet")
        found["/".join(filter(None, parts))] = f"{corpus.root}/{shard.path}"
    return found


def show(corpus: Snapshot) -> None:
    """Brings `data/` from the snapshot of `manifest.json` to this one, or from anywhere between, after a kill."""
    root, has_manifest = corpus.root, storage.exists(f"{corpus.root}/{MANIFEST}")
    shown = Snapshot.open(root) if has_manifest else None
    first = shown.manifest.snapshot if shown else 0
    if first >= corpus.manifest.snapshot:
        return
    wanted, stale = data_files(corpus), set[str]()
    for number in range(first, corpus.manifest.snapshot):
        earlier = Snapshot.open(root, number) if number > first else shown
        stale.update(path for path, _ in (data_files(earlier) if earlier else {}).items() ^ wanted.items())
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(storage.remove, stale - wanted.keys()))
        list(pool.map(lambda path: storage.copy(wanted[path], path), sorted(stale & wanted.keys())))
    if not storage.exists(f"{root}/{_CARD_NAME}"):  # without one, `datasets` would take the folder's JSON for the data
        storage.write(f"{root}/{_CARD_NAME}", _CARD.encode())


def corpus_holding(path: str) -> str | None:
    """Returns the folder of the corpus that a path is, or whose `data/` or partition it is."""
    inside = None if path.endswith(".parquet") else _INSIDE.fullmatch(path)
    return next(filter(is_a_corpus, (path, *([inside["root"]] if inside else []))), None)


def files_in(path: str) -> list[str] | None:
    """Returns the files of a corpus, or of one of its partitions. For any other path it returns None."""
    if (root := corpus_holding(path)) is None:
        return None
    files = list(data_files(Snapshot.open(root)))
    if chosen := [file for file in files if file.startswith(f"{path}/")]:
        return chosen
    partition = Group.PARTITION.key(path.rpartition("/")[2])
    if any(load_manifest(root, number).counts[partition] for number in committed_snapshots(root)):
        raise UsageError(
            f"An undo has taken all of {path} out of its corpus, but a dataset made from it still has those "
            "documents. To drop them, run that dataset's append without this input, and with --replace-changed. If "
            "the dataset has no other input, delete it."
        )
    folders = sorted({file.split("/")[-2] for file in files} - {DATA})
    raise UsageError(f"The corpus {root} has no partition {path}. It has: {', '.join(folders) or 'none'}.")


def root_by_name(path: str) -> str | None:
    """Returns the folder of a file's corpus, if it is named as a corpus's files are. It may be gone, or none."""
    return found["root"] if (found := _FILE.fullmatch(path)) else None


def corpora_of(paths: Iterable[str]) -> list[str]:
    """Returns the folders of the corpora that these files are in."""
    return sorted(filter(is_a_corpus, set(filter(None, map(root_by_name, paths)))))


def strays(corpus: Snapshot) -> list[str]:
    """Returns the files of `data/` that other programs would read, though this snapshot does not have them."""
    paths = (f"{corpus.root}/{DATA}/{name}" for name in storage.listing(f"{corpus.root}/{DATA}"))
    return sorted({path for path in paths if path.endswith(".parquet")} - data_files(corpus).keys())


def is_a_corpus(root: str) -> bool:
    """It may have no `manifest.json` yet, and only some of its files."""
    return storage.exists(snapshot_path(root, 1)) and load_manifest(root, 1).layout.is_a_corpus
