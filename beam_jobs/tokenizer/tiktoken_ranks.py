"""A tiktoken rank file, such as Llama 3's."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import orjson
import tiktoken

from beam_jobs.tokenizer.reference import Reference, alias
from shard_format import UsageError
from shard_format.tokenizer_files import MODEL_FILES, TIKTOKEN_SETTINGS

_MODEL = MODEL_FILES["tiktoken"]


@dataclass(frozen=True)
class _Encoding:
    """What a rank file does not say."""

    ranks: int
    pattern: str
    specials: dict[str, int]
    bos: str | None
    eos: str


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACE}"
)
_LLAMA3_NAMES = [
    *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1", "finetune_right_pad_id"),
    *("reserved_special_token_2", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"),
    *(f"reserved_special_token_{n}" for n in range(3, 248)),
]
_LLAMA3_SPECIALS = {f"<|{name}|>": 128000 + n for n, name in enumerate(_LLAMA3_NAMES)}
_END = "<|endoftext|>"
_ENCODINGS = {
    "llama3": _Encoding(128000, f"{_WORDS}|{_SPACE}", _LLAMA3_SPECIALS, "<|begin_of_text|>", "<|end_of_text|>"),
    "r50k_base": _Encoding(50256, _GPT2, {_END: 50256}, None, _END),
    "cl100k_base": _Encoding(100256, rf"{_WORDS}|\s+$|{_SPACE}", {_END: 100257}, None, _END),
    "o200k_base": _Encoding(199998, _O200K, {_END: 199999}, None, _END),
}


def _ranks(content: bytes) -> dict[bytes, int]:
    return {base64.b64decode(token): int(rank) for token, rank in map(bytes.split, content.strip().splitlines())}


def resolve(path: str, content: bytes, name: str | None) -> tuple[dict[str, bytes], dict[str, Any]]:
    try:
        size = max(_ranks(content).values()) + 1
    except ValueError as error:
        raise UsageError(f"{path} is not a whole tiktoken file: {error}") from None
    encoding = _ENCODINGS.get(name) if name else next((e for e in _ENCODINGS.values() if e.ranks == size), None)
    if encoding is None or size > encoding.ranks:
        raise UsageError(
            f"A tiktoken file does not say how text is split, and {path}, with {size} ranks, does not fit "
            f"{name or 'a known encoding'}. Give --tiktoken-encoding: {', '.join(_ENCODINGS)}."
        )
    named = {"eos_token": encoding.eos} | ({"bos_token": encoding.bos} if encoding.bos else {})
    facts = {
        "vocab_size": max(encoding.specials.values()) + 1,
        "bos_id": encoding.specials[encoding.bos] if encoding.bos else None,
        "eos_id": encoding.specials[encoding.eos],
        "pad_id": encoding.specials.get("<|finetune_right_pad_id|>"),
        "unk_id": None,
        "adds_bos": encoding.bos is not None,
        "named_tokens": named,
    }
    settings = orjson.dumps({"pattern": encoding.pattern, "specials": encoding.specials})
    return {_MODEL: content, TIKTOKEN_SETTINGS: settings}, facts


class Tiktoken(Reference):
    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"tiktoken {version('tiktoken')}"
        settings = orjson.loads(files[TIKTOKEN_SETTINGS])
        self.markers = settings["specials"]
        self.specials = set(self.markers)
        self._pattern, self._ranks = settings["pattern"], _ranks(files[_MODEL])
        self._aliases = {alias(number): number for number in self.markers.values()}
        self._allowed = set(self._aliases) if template is not None else set()
        self._encoding = tiktoken.Encoding(
            "saved", pat_str=self._pattern, mergeable_ranks=self._ranks, special_tokens=self._aliases
        )

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        return [self._encoding.encode(text, allowed_special=self._allowed, disallowed_special=()) for text in texts]

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def engine_model(self) -> bytes:
        """A tokenizer.json with a merge for every way to cut a token in two: the engines refuse Llama 3's ranks."""
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        letters = {byte: 256 + n for n, byte in enumerate(b for b in range(256) if b not in printable)}
        vocab = {token.decode("latin-1").translate(letters): rank for token, rank in self._ranks.items()}
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(vocab, key=vocab.__getitem__)
            for cut in range(1, len(token))
            if token[:cut] in vocab and token[cut:] in vocab
        ]
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        split = {"type": "Split", "pattern": {"Regex": self._pattern}, "behavior": "Isolated", "invert": False}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        return orjson.dumps(
            {
                "added_tokens": [{"id": number, "content": text, **flags} for text, number in self._aliases.items()],
                "normalizer": None,
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
                "decoder": byte_level,
                "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
            }
        )
