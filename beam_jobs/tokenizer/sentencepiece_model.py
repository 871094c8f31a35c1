"""A SentencePiece model, such as Llama 2's or Gemma's."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from beam_jobs.tokenizer.reference import FetchedTokenizer, Reference, alias
from shard_format import UsageError
from shard_format.saved_tokenizer import SentencePieceModel, looks_like_markup

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4  # types of piece


def _parsed(content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    return ModelProto.FromString(content)


def fetch(path: str, content: bytes, add_tokens: tuple[str, ...]) -> FetchedTokenizer:
    """Checks that the bytes are a model, and reads its special tokens."""
    files = {SentencePieceModel.FILE: content}
    try:
        processor = SentencePieceModel(files).processor
    except (RuntimeError, ValueError):
        raise UsageError(f"{path} is not a SentencePiece model, a tiktoken file or a tokenizer.json.") from None
    new_tokens = tuple(text for text in add_tokens if processor.id_to_piece(processor.piece_to_id(text)) != text)
    if new_tokens:
        spec = _parsed(content)
        for text in new_tokens:
            spec.pieces.add(piece=text, type=_CONTROL)
        files = {SentencePieceModel.FILE: spec.SerializeToString()}
    ids = {"bos": processor.bos_id(), "eos": processor.eos_id(), "pad": processor.pad_id(), "unk": processor.unk_id()}
    present = {role: token_id for role, token_id in ids.items() if token_id >= 0}
    return FetchedTokenizer(
        kind=SentencePieceModel.KIND,
        files=files,
        vocab_size=processor.vocab_size() + len(new_tokens),
        bos_id=present.get("bos"),
        eos_id=present.get("eos"),
        pad_id=present.get("pad"),
        unk_id=present.get("unk"),
        adds_bos="bos" in present,
        named_tokens={f"{role}_token": processor.id_to_piece(token_id) for role, token_id in present.items()},
        new_tokens=new_tokens,
    )


class SentencePiece(Reference):
    model: SentencePieceModel

    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"sentencepiece {version('sentencepiece')}"
        spec = _parsed(files[SentencePieceModel.FILE])
        self.markers = {}
        self.findable = [piece.piece for piece in spec.pieces if piece.type == _USER_DEFINED]
        for token_id, piece in enumerate(spec.pieces):
            # Gemma's turn markers are user-defined pieces, which sentencepiece finds in any text.
            is_markup = piece.type == _USER_DEFINED and looks_like_markup(piece.piece)
            if piece.type == _CONTROL or (is_markup and piece.piece in (template or "")):
                self.markers[piece.piece] = token_id
                piece.piece = alias(token_id)
                if template is not None:  # a control piece is never found in text, not even under its alias
                    piece.type = _USER_DEFINED
            elif piece.type == _UNKNOWN:
                piece.piece = alias(token_id)
        self.specials = set(self.markers)
        self._marker_ids = set(self.markers.values())
        self._renamed = spec.SerializeToString()
        self.model = SentencePieceModel({SentencePieceModel.FILE: self._renamed})

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        encoded = self.model.processor.encode(texts, num_threads=1)
        return [self._without_space_before_marker(text, ids) for text, ids in zip(texts, encoded, strict=True)]

    def _without_space_before_marker(self, text: str, ids: list[int]) -> list[int]:
        """Removes the space that the model puts before any text, if the text starts with a marker such as BOS."""
        is_second_a_marker = len(ids) > 1 and ids[0] not in self._marker_ids and ids[1] in self._marker_ids
        return ids[1:] if is_second_a_marker and text.startswith(alias(ids[1])) else ids
