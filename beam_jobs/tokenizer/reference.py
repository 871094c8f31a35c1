"""What every reference tokenizer offers, and how spelled special tokens are kept as text.

Each tokenizer is loaded with its special tokens renamed to aliases that hold a random key. Text can then never
spell one, in the reference or in a fast engine. A chat template's own markers are rewritten to their aliases,
so that a whole chat is still encoded in one call, with the tokenizer's own rules for the space around them.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from shard_format.rows import Array

KEY = secrets.token_hex(8)


def alias(token_id: int) -> str:
    return f"<{KEY}{token_id}>"


Encoder = Callable[[Sequence[str]], list[Array]]


class Reference(ABC):
    """Defines the right ids. `markers` are the tokens that now answer only to their aliases.

    One is built from the saved files and the text of the chat template, which is None for pretraining.
    """

    name: str
    markers: dict[str, int]
    specials: set[str]  # the markers that no content may spell

    @abstractmethod
    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def engine_model(self) -> bytes:
        """The renamed model, as a fast engine loads it."""

    def encode(self, texts: Sequence[str]) -> list[Array]:
        # The libraries use tens of bytes for each character, so they get a little at a time.
        return [np.array(ids, np.uint32) for group in groups(texts, 1 << 18) for ids in self.encode_some(group)]


def groups(texts: Sequence[str], characters: int) -> Iterator[list[str]]:
    """Runs of texts, each of about that many characters."""
    ends = np.cumsum(np.fromiter(map(len, texts), np.int64, len(texts)) + 8) // characters
    start = 0
    for stop in [*np.flatnonzero(np.diff(ends)) + 1, len(texts)]:
        yield list(texts[start:stop])
        start = stop


def looks_like_markup(token: str) -> bool:
    """Tells `</tool_response>` and `[INST]` from the added tokens that are only words or white space."""
    return len(token) > 2 and token[0] in "<[" and token[-1] in ">]"
