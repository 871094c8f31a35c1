"""Dataclasses to JSON and back, with their types checked.

msgspec converts the values, and the standard library reads and writes the text: only it accepts the lone surrogates
that stand for bad bytes in a file's name.
"""

import hashlib
import io
import json
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import msgspec

from shard_format.io.json_stream import JsonStream

T = TypeVar("T")
to_plain = msgspec.to_builtins  # gives a value as dicts, lists and scalars


def from_plain(plain: object, kind: type[T]) -> T:
    """Builds a `kind`, or raises `ValueError`. Keys that a later release added are ignored."""
    try:
        return msgspec.convert(plain, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def encode(value: object, **style: Any) -> bytes:
    """Returns the value as JSON. `style` is passed to `json.dumps`."""
    return json.dumps(to_plain(value), **style).encode()


def decode(content: bytes, kind: type[T]) -> T:
    """Parses JSON as a `kind`, or raises `ValueError`."""
    return from_plain(json.loads(content), kind)


class ArrayWriter:
    """Writes a JSON array an object at a time, for a table that may be too large to hold."""

    def __init__(self, file: IO[bytes] | io.BufferedIOBase) -> None:
        self._file = file
        self._separator = b""
        self._offset = file.write(b"[")

    def add(self, item: object) -> tuple[int, int]:
        """Writes an item, and returns the range of bytes that it takes."""
        content = encode(item)
        self._offset += self._file.write(self._separator + content)
        self._separator = b",\n"
        return self._offset - len(content), self._offset

    def finish(self) -> None:
        self._file.write(b"]")


def decode_items(file: Any, kind: type[T]) -> Iterator[T]:
    """Parses a binary file's JSON array of objects, one at a time. Raises `ValueError` if it is anything else."""
    with io.TextIOWrapper(file, "utf-8") as text:
        for item, _ in JsonStream(text).items():
            yield from_plain(item, kind)


def digest(value: Any, length: int = 16) -> str:
    """Returns a short, stable hash of a JSON value. Fingerprints, unit keys and folder names are made of these."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:length]
