"""Builds the benchmark corpora: web-like pages from the public samples, and prose and code from Debian's packages.

The fast engines cache words, so no document is repeated. The web-like pages have only the samples' words, and so suit
those caches better than a real crawl does: the prose and code are the harder case.
"""

import gzip
import hashlib
import json
import os
import random
import re
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from backports import zstd

from beam_jobs import Recipe
from beam_jobs.sources.discovery.listing import input_files
from beam_jobs.sources.formats.table import read_piece
from beam_jobs.tasks import task_for
from benchmarks.measuring import WORK

FILES = 8  # datatrove spreads its work by file, so each corpus has enough of them
PROSE = {
    "linux-doc-6.1": ("*.rst.gz", "*.txt.gz", "*.yaml.gz", "*.rst.txt"),
    "python3.11-doc": ("*.rst.txt",),
    "perl-doc": ("*.pod",),
    "manpages-de": ("*.[1-8]*.gz",),
    "manpages-ja": ("*.[1-8]*.gz",),
    "manpages-zh": ("*.[1-8]*.gz",),
    "manpages-ru": ("*.[1-8]*.gz",),
}


def prose() -> Path:
    """Documentation and a dictionary, in English, German, Japanese, Chinese and Russian."""
    return _corpus("prose", _prose())


def large() -> Path:
    """The prose and the Linux source tree: over 1 GB."""
    return _corpus("large", chain(_prose(), _linux()))


def medium() -> Path:
    """Three of the large corpus's eight files."""
    folder = WORK / "medium"
    folder.mkdir(exist_ok=True)
    for file in sorted(large().iterdir())[:3]:
        if not (folder / file.name).exists():
            (folder / file.name).hardlink_to(file)
    return folder


def tenth() -> Path:
    """Every tenth document of the large corpus."""
    return _corpus("tenth", (text.encode() for text in islice(texts(large()), 0, None, 10)))


def scored() -> Path:
    """The large corpus with two columns for a condition, which one record in a hundred fails."""
    folder = WORK / "scored"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=WORK))
        for file in large().iterdir():
            with file.open("rb") as lines, (draft / file.name).open("wb") as output:
                for number, line in enumerate(lines):
                    output.write(b'{"score": %d, "meta": {"lang": "en"}, ' % (number % 100) + line[1:])
        draft.rename(folder)
    return folder


def stored_as(suffix: str) -> Path:
    """The large corpus as `.jsonl.gz`, `.jsonl.zst` or `.parquet` files, each at its library's usual settings."""
    folder = WORK / f"large{suffix}"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=WORK))
        for file in large().iterdir():
            _WRITERS[suffix](file, draft / f"{file.stem}{suffix}")
        draft.rename(folder)
    return folder


def _write_parquet(source: Path, target: Path) -> None:
    with source.open("rb") as lines:
        table = pa.table({"text": [json.loads(line)["text"] for line in lines]})
    pq.write_table(table, target, row_group_size=1000)  # as Hugging Face's datasets have


_WRITERS = {
    ".jsonl.gz": lambda source, target: target.write_bytes(gzip.compress(source.read_bytes(), 6)),
    ".jsonl.zst": lambda source, target: target.write_bytes(zstd.compress(source.read_bytes())),
    ".parquet": _write_parquet,
}


def in_one_gzip_file(corpus: Path) -> Path:
    folder = WORK / f"{corpus.name}-in-one"
    if not folder.exists():
        draft = Path(tempfile.mkdtemp(dir=WORK))
        with gzip.open(draft / "all.jsonl.gz", "wb", 6) as output:
            output.writelines(file.read_bytes() for file in sorted(corpus.iterdir()))
        draft.rename(folder)
    return folder


def gsm8k() -> Path:
    return samples() / "chat/gsm8k_test.jsonl"


def c4() -> list[str]:
    """The distinct pages among the samples of C4."""
    patterns = ("c4_array_record/*", "c4_parquet/*", "c4_tfds/**/*.tfrecord*")
    recipe = Recipe(
        input=[f"{samples()}/text/{each}" for each in patterns], output=WORK, max_target_length=1, split="all"
    )
    records = (record for file in input_files(recipe) for _, record in read_piece(file, task_for(recipe).reading))
    return list(dict.fromkeys(record["text"] for record in records))


def web_pages(count: int = 160_000) -> Path:
    """Web-like pages of about 2.3 KB: paragraphs of C4's sentences, in random order."""

    def pages() -> Iterator[bytes]:
        rng = random.Random(0)
        sentences = sorted({each for text in c4() for each in re.split(r"(?<=[.!?])\s+|\n", text) if each})
        for _ in range(count):
            paragraphs = (" ".join(rng.choices(sentences, k=rng.randint(1, 6))) for _ in range(rng.randint(2, 10)))
            yield "\n".join(paragraphs).encode()

    return _corpus(f"web-pages-{count}", pages())


def samples() -> Path:
    if "TOKENMILL_TEST_DATA" not in os.environ:
        raise SystemExit("This benchmark needs the public samples: set TOKENMILL_TEST_DATA (see docs/contributing.md).")
    return Path(os.environ["TOKENMILL_TEST_DATA"])


def one_line() -> Path:
    return _corpus("one-line", iter([b"Start-up alone."]))


def chats(count: int = 100_000) -> Path:
    """Chats of one to four exchanges, whose turns are the web-like pages' paragraphs, each used once."""
    folder = WORK / f"web-chats-{count}"
    if not folder.exists():
        rng = random.Random(0)
        paragraphs = iter(
            dict.fromkeys(p for text in texts(web_pages()) for p in text.split("\n") if 80 < len(p) < 3000)
        )
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=WORK, delete=False) as file:
            for _ in range(count):
                turns = [
                    {"role": role, "content": next(paragraphs)} for role in ("user", "assistant") * rng.randint(1, 4)
                ]
                file.write(json.dumps({"messages": turns}, ensure_ascii=False) + "\n")
        folder.mkdir()
        os.rename(file.name, folder / "chats.jsonl")
    return folder


def size(corpus: Path) -> int:
    return sum(file.stat().st_size for file in corpus.iterdir())


def texts(corpus: Path) -> Iterator[str]:
    for file in sorted(corpus.iterdir()):
        with file.open("rb") as lines:
            yield from (json.loads(line)["text"] for line in lines)


def _corpus(name: str, documents: Iterator[bytes]) -> Path:
    folder = WORK / name
    if folder.exists():
        return folder
    WORK.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(dir=WORK))
    files = [(draft / f"part-{i}.jsonl").open("w", encoding="utf-8") for i in range(FILES)]
    seen = set()
    for document in documents:
        digest = hashlib.md5(document).digest()
        text = document.decode("utf-8", errors="ignore")
        if digest not in seen and text.strip():
            seen.add(digest)
            files[digest[0] % FILES].write(json.dumps({"text": text}, ensure_ascii=False) + "\n")
    for file in files:
        file.close()
    return draft.rename(folder)


def unpacked(package: str) -> Path:
    folder = WORK / "packages" / package
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as download:
            subprocess.run(["apt-get", "download", "-qq", package], cwd=download, check=True)
            subprocess.run(["dpkg", "-x", next(Path(download).iterdir()), folder], check=True)
    return folder


def _prose() -> Iterator[bytes]:
    for package, patterns in PROSE.items():
        root = unpacked(package)
        for file in sorted(chain.from_iterable(root.rglob(pattern) for pattern in patterns)):
            if not file.is_symlink():
                yield gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    dictionary = next(unpacked("dict-gcide").rglob("*.dict.dz"))
    yield from re.split(rb"\n\n(?=\S)", gzip.decompress(dictionary.read_bytes()))  # a document an entry


def _linux() -> Iterator[bytes]:
    with tarfile.open(next(unpacked("linux-source-6.1").rglob("*.tar.xz")), "r|xz") as tree:
        for member in tree:
            content = tree.extractfile(member) if member.isfile() else None
            if content and member.name.endswith((".c", ".h", ".S", ".dts", ".dtsi")) and not _generated(member):
                yield content.read()


def _generated(member: tarfile.TarInfo) -> bool:
    """AMD's register tables are 400 MB of near-identical lines, which would flatter a word cache."""
    return "/asic_reg/" in member.name
