"""Files of several parts, and the padding that tapes, `xz` and careless scripts add between those or at the end.

Python's readers of xz, bzip2, tar, zip and Arrow stop without a word at the end of a first part, so we join the parts
or account for the bytes ourselves.
"""

import os
from collections.abc import Callable
from typing import Any

from shard_format import DataError

PADDING = b"\0 \t\r\n"


def skip_padding(stream: Any, count: Callable[[int], object] = int) -> bool:
    """Moves a buffered stream past any, tells `count` how much that was, and returns whether more follows."""
    while ahead := stream.peek(1):
        rest = b"" if ahead == bytes(len(ahead)) else ahead.lstrip(PADDING)  # the first test is far quicker
        count(len(ahead) - len(rest))
        stream.seek(len(ahead) - len(rest), os.SEEK_CUR)
        if rest:
            return True
    return False


def more_after_its_end(what: str, end: int) -> DataError:
    return DataError(
        f"its {what} ends at byte {end:,}, and other bytes follow. They are a later part with a damaged start, or "
        f"something that was added. If they hold no records, keep the rest: head -c {end} FILE > NEW_FILE"
    )


def may_not_be_joined() -> DataError:
    return DataError("it is several files that were joined, which its format does not allow. Give each by itself.")
