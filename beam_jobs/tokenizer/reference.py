"""What every reference tokenizer offers, and how spelled special tokens are kept as text.

Each tokenizer is loaded with its special tokens renamed to aliases that hold a random key. Text can then never
spell one, in the reference or in a fast engine. A chat template's own markers are rewritten to their aliases,
so that a whole chat is still encoded in one call, with the tokenizer's own rules for the space around them.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from shard_format import UsageError
from shard_format.arithmetic import Array, groups
from shard_format.saved_tokenizer import TokenizerModel

KEY = secrets.token_hex(8)
_CHARACTERS_AT_ONCE = 1 << 18  # the libraries use tens of bytes for each character

Encoder = Callable[[Sequence[str]], list[Array]]


def alias(token_id: int) -> str:
    """Returns the name under which a special token is loaded."""
    return f"<{KEY}{token_id}>"


@dataclass(frozen=True)
class FetchedTokenizer:
    """A tokenizer as it was found at launch: the files to save, and what they say."""

    kind: str
    files: dict[str, bytes]
    vocab_size: int
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    unk_id: int | None
    adds_bos: bool
    named_tokens: dict[str, str]
    new_tokens: tuple[str, ...] = ()  # those of --add-tokens that made the vocabulary larger


class Reference(ABC):
    """Defines the right ids. It is built from the saved files and the chat template's text, or None for plain text."""

    name: str  # the library and its version
    model: TokenizerModel  # with its markers renamed
    markers: dict[str, int]  # the tokens that now answer only to their aliases, by their true spelling
    specials: set[str]  # the markers that no content may spell
    added_words: Sequence[str] = ()  # the added tokens that any text may spell
    findable: Sequence[str] = ()  # likewise, SentencePiece's user-defined pieces
    is_normalised = False  # whether it rewrites text by Unicode tables that are the library's, and not the model's
    _renamed: bytes

    @abstractmethod
    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        """Returns the ids of a few texts, with nothing added."""

    def engine_model(self) -> bytes:
        """Returns the renamed model, as a fast engine loads it."""
        return self._renamed

    def trusted(self, tokens: tuple[str, ...]) -> set[str]:
        """Returns the markers among --trust-tokens. Refuses what is no token at all."""
        if unknown := set(tokens).difference(self.markers, self.added_words, self.findable):
            raise UsageError(f"--trust-tokens: {min(unknown)} is not a special token. Add it with --add-tokens too.")
        return set(tokens) & self.markers.keys()

    def encode(self, texts: Sequence[str]) -> list[Array]:
        """Returns the ids of any number of texts, in bounded memory."""
        encoded = []
        for group in groups(texts, _CHARACTERS_AT_ONCE):
            encoded += [np.array(ids, np.uint32) for ids in self.encode_some(group)]
        return encoded
