"""Takes rows of arrays from any number of senders to any number of receivers, in few elements.

An element from each sender to each receiver would be the square of their number. So rows go by way of a square grid of
*relays*. A sender gives a parcel to each relay in its row of the grid, and a relay gives one to each receiver in its
column. That takes two shuffles, and `width * (senders + receivers)` elements.

The grid is 16 wide up to 38 million records, and grows to 256 at 8.6 billion. From there on, a block or a partition
costs a round 256 elements, at any size.
"""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shard_format.arithmetic import Array, by_group

_LARGE_PARCEL = 1 << 17  # bytes
_RECEIVER = np.dtype("<u4")

Parcel = tuple[int, bytes, bytes]  # which type of rows, the receiver of each, and the rows
Relay = tuple[int, int]  # a row and a column
Address = tuple[int, int]  # a receiver, and which part of its mail: 0, unless that may be divided


class Mail(NamedTuple):
    rows: Array
    receivers: Array | int  # one for each row, or one for all


class Inbox(NamedTuple):
    """A receiver's rows, in no order. Their types are told apart by their fields' names."""

    parcels: Iterable[Parcel]  # a runner lets these be read again, and need not hold them

    def take(self, dtype: np.dtype[Any]) -> Array:
        (rows,) = self.in_parts(dtype, math.inf)
        return rows

    def in_parts(self, dtype: np.dtype[Any], size: float) -> Iterator[Array]:
        """Yields about that many bytes at a time."""
        wanted, joined = _kind_of(dtype), bytearray()
        for kind, _, rows in self.parcels:
            joined += rows if kind == wanted else b""
            if len(joined) >= size:
                yield np.frombuffer(joined, dtype)
                joined = bytearray()
        yield np.frombuffer(joined, dtype)


def posted(mail: Mail, sender: int, width: int, *, may_divide: bool) -> Iterator[tuple[Relay, Parcel]]:
    """With `may_divide`, much mail for one receiver travels alone, so no worker gets all of a popular one's."""
    receivers = np.broadcast_to(mail.receivers, len(mail.rows)).astype(_RECEIVER)
    # Not `sender % width`: blocks write much to themselves, and all that would meet on the grid's diagonal.
    row, columns = (sender + sender // width) % width, receivers % width
    if may_divide:
        _, which, counts = np.unique(receivers, return_inverse=True, return_counts=True)
        columns = np.where(counts[which] * mail.rows.itemsize > _LARGE_PARCEL, width + receivers, columns)
    for column, own in by_group(columns):
        parcel = (_kind_of(mail.rows.dtype), receivers[own].tobytes(), _as_bytes(mail.rows, own))
        yield (row if column < width else width + sender, column), parcel


def relayed(relay: Relay, parcels: Iterable[Parcel], *, may_divide: bool) -> Iterator[tuple[Address, Parcel]]:
    joined: dict[int, tuple[bytearray, bytearray]] = defaultdict(lambda: (bytearray(), bytearray()))
    for kind, *parts in parcels:
        for whole, part in zip(joined[kind], parts, strict=True):
            whole += part
    for kind, (addressed, content) in joined.items():
        receivers = np.frombuffer(addressed, _RECEIVER)
        table = np.frombuffer(content, f"V{len(content) // len(receivers)}")
        for receiver, own in by_group(receivers):
            rows = _as_bytes(table, own)
            yield (receiver, 1 + relay[0] if may_divide and len(rows) > _LARGE_PARCEL else 0), (kind, b"", rows)


def _as_bytes(rows: Array, places: Array) -> bytes:
    """numpy would copy rows that have fields one field at a time."""
    return rows.view(f"V{rows.itemsize}").take(places).tobytes()


def _kind_of(dtype: np.dtype[Any]) -> int:
    return zlib.crc32(repr(dtype.names).encode())
