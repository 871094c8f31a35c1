"""Names the cause when a file is not what its name or `--encoding` says. Nothing is read in another way."""

import codecs

from beam_jobs.sources.io.compression import CODECS, codec, full_name
from shard_format import DataError

HEAD_BYTES = 512
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_SUFFIXES = {
    **{CODECS[suffix].magic: suffix for suffix in (".gz", ".zst", ".xz")},
    CODECS[".bz2"].magic + b"91AY&SY": ".bz2",  # with the start of a block, as a text may start with `BZh`
    b"PK\x03\x04": ".zip",
    b"PAR1\x15": ".parquet",
    b"ARROW1\x00": ".arrow",
    **dict.fromkeys((b"WARC/1.0\r\n", b"WARC/1.1\r\n"), ".warc"),
}
_SIGNATURES = (_LFS_POINTER, *_SUFFIXES)
_TAR_MARK = slice(257, 262)


def check_signature(path: str, head: bytes) -> None:
    """Raises if the first bytes are those of a kind of file that the name does not give."""
    if head.startswith(_LFS_POINTER):
        raise DataError(
            f"{path} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository, or download it anew."
        )
    suffix = next((suffix for start, suffix in _SUFFIXES.items() if head.startswith(start)), None)
    if head[_TAR_MARK] == b"ustar" and b"\0" in head[:100]:
        suffix = ".tar"
    if suffix and suffix not in full_name(path).replace(".wet", ".warc"):
        raise DataError(
            f"{path} is a {suffix} file under another name. Add {suffix} to its name, and give no --format."
        )


def check_readable(path: str, head: bytes) -> None:
    """For a file that failed to parse, raises if its first stored bytes tell why."""
    check_signature(path, head)
    if head.startswith(b"FEA1"):
        raise DataError(f"{path} is Feather's first version, which is not supported. Save it again with pyarrow.")
    is_plain_text = head and head.isascii() and b"\0" not in head
    if (named := codec(path)) and (is_plain_text or head[_TAR_MARK] == b"ustar"):
        raise DataError(f"{path} is not compressed with {named.name}. If it holds the data, take that from its name.")


def check_is_text(path: str, head: bytes, encoding: str) -> None:
    """Raises if the first bytes cannot be text in this encoding. UTF-16 read as UTF-8 is valid, but half NULs."""
    if not head.startswith((*_SIGNATURES, b"\xff\xfe", b"\xfe\xff")) and b"\0" not in head:  # nearly always
        return
    check_signature(path, head)
    if encoding.startswith(("utf-16", "utf-32")):
        return
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        likely = "utf-32" if head.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    elif head.count(0) > max(1, len(head) // 5):
        likely = "utf-16-be" if head[0] == 0 else "utf-16-le"
    else:
        return
    raise DataError(
        f"{path} is not {encoding} text: it starts with a UTF-16 mark, or with many NULs. If it is text, give it "
        f"--encoding {likely}. In a recipe, one input can have its own `encoding`."
    )
