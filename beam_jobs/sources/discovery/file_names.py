"""What a file's name says: its format, its split, or that it is not data."""

import re
from typing import NamedTuple

from beam_jobs.settings.choices import ARCHIVES, Format
from beam_jobs.sources.io.compression import CODECS, full_name

TRAIN, HELD_OUT = "train", "holdout"
_CONTAINERS = (*ARCHIVES, Format.WARC, Format.WET)

_EXTENSIONS = {
    **dict.fromkeys(("json", "jsonl", "ndjson", "jsonlines", "traj"), Format.JSON),
    **dict.fromkeys(("parquet", "pq"), Format.PARQUET),
    **dict.fromkeys(("arrow", "arrows", "feather", "ipc"), Format.ARROW),
    **dict.fromkeys(("txt", "text", "md", "rst"), Format.TEXT),
    **dict.fromkeys(("tfrecord", "tfrecords", "tfrec"), Format.TFRECORD),
    **dict.fromkeys(("array_record", "arrayrecord"), Format.ARRAY_RECORD),
    **dict.fromkeys(("html", "htm", "xhtml"), Format.HTML),
    **dict.fromkeys(("bin", "idx"), Format.MEGATRON),
    "npy": Format.TOKENS,
    "warc": Format.WARC,
    "wet": Format.WET,
    "csv": Format.CSV,
    "tsv": Format.TSV,
    "tar": Format.TAR,
    "zip": Format.ZIP,
}
_NAME = re.compile(r".*\.(\w+)(?:-\d+(?:-of-\d+)?)?", re.DOTALL)
_TAR_OF_OPENWEBTEXT = re.compile(r"urlsf_subset\d+-\d+_data")
_BOOKKEEPING = re.compile(
    r"\..*|~\$.*|_SUCCESS|_DONE|_FAILURE|_(common_)?metadata|_(started|committed)_.*|_temporary|_delta_log|__MACOSX"
    r"|__pycache__|.*\.(crc|done|lock)|.*_\$folder\$|Thumbs\.db|desktop\.ini|dataset_infos?\.json"
    r"|.*[-_](doc|document|sample|shuffle|dataset)_(idx|index)\.npy|.*Dataset.*-description\.txt",  # Megatron's cache
    re.IGNORECASE | re.DOTALL,
)
_ABOUT_THE_DATA = (
    r"((?i:README([-_.]\w{1,5})?|LICEN[CS]E|CHANGELOG|requirements(-\w+)?)|LICEN[CS]E[-_.][A-Z0-9]+|NOTICE|COPYING"
    r"|CITATION|CHANGES|CONTRIBUTING|DATASHEET|CHECKSUMS?|(MD5|SHA\d+)SUMS)(?i:\.(md|txt|rst))?"
)
_IN_CAPITALS, _IN_ANY_CASE = re.compile(_ABOUT_THE_DATA), re.compile(_ABOUT_THE_DATA, re.IGNORECASE)
_PROGRAMS = re.compile(
    r"py[ix]?|[cm]?[jt]s|[jt]sx|java|kts?|scala|groovy|clj[sc]?|[ch](pp|xx|\+\+)?|cc|hh|cuh?|cs|fsx?|vb|go|rs|zig|nim|d"
    r"|rb|php|p[lm]|swift|mm?|dart|(ba|z)?sh|ps1|bat|lua|jl|r|hs|mli?|erl|exs?|elm|lisp|el|scm|rkt|lean|f(90|95)?|asm"
    r"|s?v|vhdl?|sol|tf|vue|svelte"
)
_MARKUP = (".md", ".rst")
_SCRIPTS_AND_NOTES = (".py", ".sh", ".ipynb", ".yaml", ".yml", ".toml", ".cff", ".bib")
PHOTO_EXTENSIONS = ("png", "jpg", "jpeg", "jfif", "gif", "webp", "bmp", "tif", "tiff", "avif", "heic", "heif", "jxl")
_PHOTOS = tuple(f".{extension}" for extension in PHOTO_EXTENSIONS)
# The words by which Hugging Face's `datasets` knows a split, and those for a holdout.
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
    **dict.fromkeys((f"{verb}{space}out" for verb in ("hold", "held") for space in ("", "-", "_")), HELD_OUT),
}
_BETWEEN_WORDS = r"[-._ =0-9]"
_SPLIT_WORD = re.compile(rf"(?:^|{_BETWEEN_WORDS})({'|'.join(_SPLITS)})(?:set|data)?(?=$|{_BETWEEN_WORDS})")
_NO_PART_OF_A_TITLE = re.compile(r"^split=|-\d+-of-\d+.*|(\.[a-z_]\w*)?(\.(gz|zst|zstd|bz2|xz))?$")


def format_of(path: str, given: Format | None = None) -> Format | None:
    """Returns TFRecord for `c4-train.tfrecord-00000-of-01024`, and JSON for `A.JSONL.GZ`.

    A format that the user gave comes first, but for an archive, where it is the members'.
    """
    name = full_name(path)
    for suffix in CODECS:
        name = name.removesuffix(suffix)
    match = _NAME.fullmatch(name)
    if not match:
        return Format.TAR if _TAR_OF_OPENWEBTEXT.fullmatch(name) else given
    named = _EXTENSIONS.get(match[1])
    return named if named in _CONTAINERS else given or named


def is_bookkeeping(name: str) -> bool:
    """Returns whether a file, or a folder above it, is hidden or is another tool's own."""
    return any(_BOOKKEEPING.fullmatch(part) for part in name.split("/"))


def is_about_the_data(name: str, *, among_text: bool = True) -> bool:
    """Returns whether a file is a README, a licence or the like. Among text, `notice.txt` may be a document."""
    return (_IN_CAPITALS if among_text else _IN_ANY_CASE).fullmatch(name.rpartition("/")[2]) is not None


def is_program(name: str) -> bool:
    stem, _, extension = name.rpartition("/")[2].lower().rpartition(".")
    return bool(stem) and _PROGRAMS.fullmatch(extension) is not None


def is_markup(name: str) -> bool:
    return name.lower().endswith(_MARKUP)


def is_photo(name: str) -> bool:
    return name[-8:].lower().endswith(_PHOTOS)


def is_code_or_picture(name: str) -> bool:
    return name.lower().endswith((*_SCRIPTS_AND_NOTES, *_PHOTOS, ".svg"))


class SplitName(NamedTuple):
    split: str
    other_words: tuple[str, ...]  # of the same file's or folder's name: `c` for `c4-train.00.json`


def split_name(name: str) -> SplitName | None:
    """Finds a split's word in a path. A name that is only that word comes first, and then the innermost."""
    if not _SPLIT_WORD.search(name.lower().replace("/", " ")):  # nearly always, in a large corpus
        return None
    found = []
    for part in reversed(name.lower().split("/")):
        title = _NO_PART_OF_A_TITLE.sub("", part)
        title = title if _SPLIT_WORD.search(title) else part  # as in `wiki.test`
        splits = {_SPLITS[word] for word in _SPLIT_WORD.findall(title)}
        if len(splits) == 1:
            others = filter(None, re.split(_BETWEEN_WORDS, _SPLIT_WORD.sub(" ", title)))
            found.append(SplitName(splits.pop(), tuple(others)))
    return min(found, key=lambda each: bool(each.other_words), default=None)


def split_of(name: str) -> str | None:
    """Returns `validation` for `dev/a.jsonl` and for `c4-val.00.json`."""
    found = split_name(name)
    return found.split if found else None


def is_of_split(name: str, split: str) -> bool:
    """Returns whether a name has a usual split's word, or else the split's own name, such as `test_sft`."""
    if split.lower() in _SPLITS:
        return split_of(name) == _SPLITS[split.lower()]
    return re.search(rf"(?:^|/|{_BETWEEN_WORDS}){re.escape(split)}(?:$|/|[-. ])", name) is not None
