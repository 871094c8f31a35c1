"""A tiktoken rank file, such as Llama 3's."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version

import orjson
import regex
import tiktoken

from beam_jobs.tokenizer.reference import KEY, FetchedTokenizer, Reference, alias
from shard_format import UsageError
from shard_format.saved_tokenizer import TiktokenModel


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
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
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


def fetch(path: str, content: bytes, encoding_name: str | None, add_tokens: tuple[str, ...]) -> FetchedTokenizer:
    """Checks that the bytes are ranks, and adds the split pattern and special tokens of their encoding."""
    try:
        ranks = max(TiktokenModel.parse_ranks(content).values()) + 1
    except ValueError as error:
        raise UsageError(f"{path} is not a whole tiktoken file: {error}") from None
    by_size = {encoding.ranks: encoding for encoding in _ENCODINGS.values()}
    encoding = _ENCODINGS.get(encoding_name) if encoding_name else by_size.get(ranks)
    if encoding is None or ranks > encoding.ranks:
        raise UsageError(
            f"A tiktoken file does not say how text is split, and {path}, with {ranks} ranks, does not fit "
            f"{encoding_name or 'a known encoding'}. Give --tiktoken-encoding: {', '.join(_ENCODINGS)}."
        )
    new_tokens = tuple(text for text in add_tokens if text not in encoding.specials)
    first_new = max(encoding.specials.values()) + 1
    specials = encoding.specials | {text: token_id for token_id, text in enumerate(new_tokens, first_new)}
    settings = orjson.dumps({"pattern": encoding.pattern, "specials": specials})
    return FetchedTokenizer(
        kind=TiktokenModel.KIND,
        files={TiktokenModel.FILE: content, TiktokenModel.SETTINGS_FILE: settings},
        vocab_size=first_new + len(new_tokens),
        bos_id=encoding.specials[encoding.bos] if encoding.bos else None,
        eos_id=encoding.specials[encoding.eos],
        pad_id=encoding.specials.get("<|finetune_right_pad_id|>"),
        unk_id=None,
        adds_bos=encoding.bos is not None,
        named_tokens={"eos_token": encoding.eos} | ({"bos_token": encoding.bos} if encoding.bos else {}),
        new_tokens=new_tokens,
    )


class Tiktoken(Reference):
    model: TiktokenModel

    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"tiktoken {version('tiktoken')}"
        self.model = TiktokenModel(files)
        self.markers = self.model.specials
        self.specials = set(self.markers)
        self.model.specials = {alias(token_id): token_id for token_id in self.markers.values()}
        self._allowed = set() if template is None else set(self.model.specials)
        self._encoding = tiktoken.Encoding(
            "saved", pat_str=self.model.pattern, mergeable_ranks=self.model.ranks, special_tokens=self.model.specials
        )

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> list[int]:
        try:
            return self._encoding.encode(text, allowed_special=self._allowed, disallowed_special=())
        except ValueError:  # its pattern matcher runs out of stack on about a million spaces
            return self._encode_split_here(text)

    def _encode_split_here(self, text: str) -> list[int]:
        """Splits the text by the same pattern with another matcher, and has tiktoken merge each piece."""
        ids = []
        for part in regex.split(rf"(<{KEY}\d+>)", text):
            if part in self._allowed:
                ids.append(self.model.specials[part])
                continue
            for piece in regex.findall(self.model.pattern, part):
                ids += self._unsplit.encode_ordinary(piece)
        return ids

    @cached_property
    def _unsplit(self) -> tiktoken.Encoding:
        return tiktoken.Encoding("unsplit", pat_str="(?s).+", mergeable_ranks=self.model.ranks, special_tokens={})

    def engine_model(self) -> bytes:
        """Returns the ranks as a tokenizer.json, as the engines refuse Llama 3's rank file."""
        vocab = _byte_level_vocab(self.model.ranks)
        merges = [  # one for every way to cut a token into two tokens, in the order of their ranks
            (token[:cut], token[cut:])
            for token in sorted(vocab, key=lambda token: vocab[token])
            for cut in range(1, len(token))
            if token[:cut] in vocab and token[cut:] in vocab
        ]
        flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
        split = {"type": "Split", "pattern": {"Regex": self.model.pattern}, "behavior": "Isolated", "invert": False}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        added = [{"id": token_id, "content": text, **flags} for text, token_id in self.model.specials.items()]
        return orjson.dumps(
            {
                "added_tokens": added,
                "normalizer": None,
                "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, byte_level]},
                "decoder": byte_level,
                "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab, "merges": merges},
            }
        )


def _byte_level_vocab(ranks: dict[bytes, int]) -> dict[str, int]:
    """Spells each token as byte-level BPE does: a printable byte as itself, and any other as a letter from U+0100."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    unprintable = [byte for byte in range(256) if byte not in printable]
    letters = {byte: 256 + number for number, byte in enumerate(unprintable)}
    return {token.decode("latin-1").translate(letters): rank for token, rank in ranks.items()}
