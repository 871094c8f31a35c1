"""A dataset's tokenizer folder, and its model, for the job to encode with and for anyone to decode with.

Each library is imported on first use, as a training host need not have it.
"""

import base64
import hashlib
import json
from functools import cached_property
from itertools import groupby
from typing import ClassVar, Protocol

from shard_format.errors import DatasetError
from shard_format.io import storage
from shard_format.manifest import TokenizerInfo

CHAT_TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"  # some models have a second template, for chats with tools


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def read_tokenizer(root: str, info: TokenizerInfo) -> dict[str, bytes]:
    """Reads the files that decide tokens, and checks each against the manifest."""
    files = {}
    for name, expected in info.checksums.items():
        path = f"{root}/{info.folder}/{name}"
        files[name] = storage.read_dataset_file(path)
        if checksum(files[name]) != expected:
            raise DatasetError(
                f"{path} is damaged: its checksum does not match the manifest. Restore it from a copy of the dataset."
            )
    return files


class TokenizerModel(Protocol):
    KIND: ClassVar[str]  # as a manifest names it
    FILE: ClassVar[str]

    def __init__(self, files: dict[str, bytes]) -> None: ...

    def decode(self, ids: list[int]) -> str:
        """Returns the text of the ids, with special tokens spelled out."""

    def markers(self) -> dict[int, str]:
        """Returns the special tokens, and the added ones that look like markup."""


def looks_like_markup(token: str) -> bool:
    """Tells `</tool_response>` and `[INST]` from the added tokens that are only words or white space."""
    return len(token) > 2 and token[0] in "<[" and token[-1] in ">]"


class HuggingFaceModel:
    KIND: ClassVar[str] = "huggingface"
    FILE: ClassVar[str] = "tokenizer.json"

    def __init__(self, files: dict[str, bytes]) -> None:
        import tokenizers

        self.tokenizer = tokenizers.Tokenizer.from_buffer(files[self.FILE])

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def markers(self) -> dict[int, str]:
        added = self.tokenizer.get_added_tokens_decoder().items()
        return {number: token.content for number, token in added if token.special or looks_like_markup(token.content)}


class SentencePieceModel:
    KIND: ClassVar[str] = "sentencepiece"
    FILE: ClassVar[str] = "tokenizer.model"

    def __init__(self, files: dict[str, bytes]) -> None:
        import sentencepiece

        self.processor = sentencepiece.SentencePieceProcessor()
        self.processor.load_from_serialized_proto(files[self.FILE])

    def decode(self, ids: list[int]) -> str:
        parts = []
        known = filter(self.processor.vocab_size().__gt__, ids)  # MaxText's Gemma 3 has an id past the last for images
        for is_control, run in groupby(known, self.processor.is_control):
            if is_control:  # the library would decode these as nothing
                parts += self.processor.id_to_piece(list(run))
            else:
                parts.append(self.processor.decode(list(run)))
        return "".join(parts)

    def markers(self) -> dict[int, str]:
        pieces = enumerate(self.processor.id_to_piece(list(range(self.processor.vocab_size()))))
        return {
            number: piece
            for number, piece in pieces
            if self.processor.is_control(number) or (looks_like_markup(piece) and not self.processor.is_byte(number))
        }


class TiktokenModel:
    KIND: ClassVar[str] = "tiktoken"
    FILE: ClassVar[str] = "tokenizer.tiktoken"
    SETTINGS_FILE: ClassVar[str] = "tiktoken.json"  # the split pattern and the special tokens, which a rank file lacks

    def __init__(self, files: dict[str, bytes]) -> None:
        settings = json.loads(files[self.SETTINGS_FILE])
        self.ranks = self.parse_ranks(files[self.FILE])
        self.pattern: str = settings["pattern"]
        self.specials: dict[str, int] = settings["specials"]

    @staticmethod
    def parse_ranks(content: bytes) -> dict[bytes, int]:
        """Reads lines of a token in base64 and its id. Raises `ValueError` on any other line."""
        lines = (line.split() for line in content.strip().splitlines())
        return {base64.b64decode(token): int(rank) for token, rank in lines}

    def decode(self, ids: list[int]) -> str:
        not_utf8 = b"\xff"  # an id with no token is shown as U+FFFD
        return b"".join([self._spellings.get(token_id, not_utf8) for token_id in ids]).decode(errors="replace")

    def markers(self) -> dict[int, str]:
        return {token_id: text for text, token_id in self.specials.items()}

    @cached_property
    def _spellings(self) -> dict[int, bytes]:
        ordinary = {token_id: token for token, token_id in self.ranks.items()}
        return ordinary | {token_id: text.encode() for text, token_id in self.specials.items()}


class Utf8Model:
    """That of a corpus, which has no file."""

    KIND: ClassVar[str] = "utf-8"
    FILE: ClassVar[str] = ""

    def __init__(self, files: dict[str, bytes]) -> None:
        pass

    def decode(self, ids: list[int]) -> str:
        return bytes(ids).decode(errors="replace")

    def markers(self) -> dict[int, str]:
        return {}


_KINDS: list[type[TokenizerModel]] = [HuggingFaceModel, SentencePieceModel, TiktokenModel, Utf8Model]
MODELS = {model.KIND: model for model in _KINDS}
