"""All that a corpus has of a document beside its text."""

from typing import Any

import msgspec

from shard_format.rows.payloads.payload import Payload


class Cells(msgspec.Struct, array_like=True, gc=False):
    values: list[Any]  # one for each of the corpus's columns
    folder: str = ""  # of its partition. A shard's name has that, so it is known only until the shard is written.


class CorpusColumns(Payload):
    name = "columns"

    def encode(self, value: Cells) -> bytes:
        return msgspec.msgpack.encode(value)

    def decode(self, content: bytes) -> Cells:
        return msgspec.msgpack.decode(content, type=Cells)

    def as_columns(self, value: Cells) -> dict[str, Any]:
        return {}
