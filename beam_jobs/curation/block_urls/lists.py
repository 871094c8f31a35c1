"""Reads block lists into one sorted array of hashes, at 8 bytes an entry.

An entry may be written as `example.com`, `*.example.com`, a URL, a line of a hosts file or `||example.com^`. A comment
starts with `#` or `!`. A comma or a space is taken for part of an address only if at most one line in 20 has one. The
launch reads about a million lines a second.
"""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import xxhash

from beam_jobs.curation.block_urls.keys import Address
from beam_jobs.curation.large_files import opened
from beam_jobs.sources.io import compression
from shard_format import UsageError
from shard_format.arithmetic import Array
from shard_format.tables.attachments import excerpt_of

OPTION = "--block-urls"
_CHARACTERS_AT_ONCE = 1 << 20
_FEW = 20  # if at most one line in so many has a comma or a space, that is part of its address
# Nearly every line is a key already, or has one after a usual start. One pass of this takes those from the others.
_PLAIN_LINE = re.compile(
    r"^(?:(?:0\.0\.0\.0|127\.0\.0\.1)[ \t](?=[^/\n]*+\n)|https?://)?"
    r"(?:www\.(?=[a-z0-9_.-]++/[a-z0-9_])|(?!www\.[^/\n]*+/.))"
    r"([a-z0-9_-]++(?:\.[a-z0-9_-]++)++(?<![0-9])(?:/[a-z0-9_.~=+-]++)*+)/?\n",
    re.MULTILINE,
)
_COMMENT = re.compile(r"^(?:[#!;]|//\s|\[adblock).*|\s[#;].*")
_HOSTS_LINE = re.compile(  # after any other address, a word with no dot is a second column
    r"(?:(?:0|127|255)[0-9.]*|(?:f[0-9a-f]*)?:[0-9a-f:]*(?:%\w+)?|[0-9]+[.:][0-9a-f.:]+(?=\s+\S+\.[a-z]))\s+(.*)"
)
_ADBLOCK_RULE = re.compile(r"\|\|([^^]*)\^")
_IPV6 = re.compile(r"[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*")
_HOST = re.compile(r"[a-z0-9_.-]+|\[[0-9a-f]+\]")
_PORT = re.compile(r"(:[0-9]*)?")
_NOT_ONE_ADDRESS = re.compile(
    r"^[^/]*[@#\ufffd]"  # an e-mail address, Adblock's rule for a part of a page, a bad byte
    r"|\^$|\$[a-z~][a-z~,-]*$"  # Adblock's other rules
)
_SECOND_COLUMN = re.compile(r'\s|[,;|](?:"|\w+://|(?:[a-z][a-z_-]*+|[0-9][0-9.:-]*+)?$)')
_SURELY_TWO = re.compile(r"\t|\shttps?://")


def hashes_of(keys: Iterable[str]) -> Array:
    return np.fromiter([xxhash.xxh3_64_intdigest(key.encode("utf-8", "surrogatepass")) for key in keys], "<u8")


def read_lists(paths: Iterable[str]) -> Array:
    """Raises `UsageError` for a line that is no entry, as what it was meant to block would be trained."""
    parts = [np.empty(0, "<u8")]
    for path in paths:
        with opened(path, OPTION) as file:
            try:
                parts += (hashes_of(_keys_in(lines, path, first)) for first, lines in _stretches(file))
            except compression.ERRORS as error:
                raise UsageError(f"{OPTION} {path} is damaged: {error}. Download it again.") from None
    hashes = np.concatenate(parts)
    hashes.sort()
    if not len(hashes):
        raise UsageError(f"{OPTION}: there is no entry in {', '.join(paths)}. List one domain or address per line.")
    return hashes[np.append(True, hashes[1:] != hashes[:-1])]


def _stretches(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yields whole lines in lower case, with the number of the first."""
    start, first = file.read(8), 1
    file.seek(0)
    codec = next((each for each in compression.CODECS.values() if start.startswith(each.magic)), None)
    data = io.BufferedReader(compression.Decompressed(file, codec) if codec else file)  # type: ignore[type-var]
    with io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]), errors="replace") as text:
        while lines := text.read(_CHARACTERS_AT_ONCE):
            lines += text.readline(_CHARACTERS_AT_ONCE)
            yield first, lines.lower() + "\n"
            first += lines.count("\n")


def _keys_in(lines: str, path: str, first: int) -> list[str]:
    parts = _PLAIN_LINE.split(lines)
    keys = parts[1::2]
    others = "".join(parts[::2]).split("\n")
    may_be_a_table = sum(map(bool, map(_SECOND_COLUMN.search, others))) * _FEW > lines.count("\n")
    for line in others:
        try:
            keys += keys_of_line(line, may_be_a_table=may_be_a_table)
        except ValueError as cause:
            number = first + lines.split("\n").index(line)
            raise UsageError(f"{OPTION} {path}, line {number}: `{excerpt_of(ascii(line)[1:-1])}` {cause}.") from None
    return keys


def keys_of_line(line: str, *, may_be_a_table: bool = True) -> list[str]:
    """Takes it in lower case. Raises `ValueError` with the cause and the remedy."""
    line = _COMMENT.sub("", line.replace("\ufeff", "").strip()).strip()
    if hosts := _HOSTS_LINE.fullmatch(line):
        return [_key_of(name) for name in hosts[1].partition("#")[0].split() if "." in name]  # and not localhost
    keys = [_key_of(line)] if line else []
    if (may_be_a_table and _SECOND_COLUMN.search(line)) or _SURELY_TWO.search(line):
        raise ValueError(
            "seems to have a second column. Remove it, or if it is part of the address, "
            "write a space as %20, a comma as %2C, `;` as %3B and `|` as %7C"
        )
    return keys


def _key_of(entry: str) -> str:
    if rule := _ADBLOCK_RULE.fullmatch(entry):
        entry = rule[1]
    elif _IPV6.fullmatch(entry):
        entry = f"[{entry}]"
    address = Address.of(entry.replace("*.", "", 1) if re.match(r"(\S*://)?\*\.", entry) else entry)
    if (last := address.route or address.folders)[-1:] == ["*"]:
        last.pop()
    if "\0" in entry:
        raise ValueError("is not text. If the file is an archive, unpack it, and give the lists in it")
    if "*" in address.host or (entry.endswith("*") and not entry.endswith("/*")):
        raise ValueError("has a wildcard. Only `*.` before a domain and `/*` after an address are understood")
    if address.is_numeric and re.fullmatch(r"[0-9a-f.:]+/[0-9]{1,3}", entry):
        raise ValueError("is a range of IP addresses. List each address, or start a page's address with http://")
    if not _HOST.fullmatch(address.host) or not _PORT.fullmatch(address.port) or _NOT_ONE_ADDRESS.search(entry):
        raise ValueError("is neither a domain nor an address. Fix it, in UTF-8, or comment it out with #")
    return address.key()
