"""A SentencePiece model, such as Llama 2's or Gemma's."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import sentencepiece
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from beam_jobs.tokenizer.reference import Reference, alias, looks_like_markup
from shard_format import UsageError
from shard_format.tokenizer_files import MODEL_FILES

_MODEL = MODEL_FILES["sentencepiece"]
_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4


def _model_class() -> Any:
    """Only the pieces; protobuf carries the other fields along. sentencepiece's own class needs a protobuf
    release that Beam does not allow."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    piece = file.message_type.add(name="Piece")
    piece.field.add(name="piece", number=1, type=field.TYPE_STRING)
    piece.field.add(name="type", number=3, type=field.TYPE_INT32)
    model = file.message_type.add(name="Model")
    model.field.add(name="pieces", number=1, type_name=".Piece", label=field.LABEL_REPEATED)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def resolve(path: str, content: bytes) -> tuple[dict[str, bytes], dict[str, Any]]:
    try:
        model = sentencepiece.SentencePieceProcessor()
        model.load_from_serialized_proto(content)
    except (RuntimeError, ValueError):
        raise UsageError(f"{path} is not a SentencePiece model, a tiktoken file or a tokenizer.json.") from None
    found = {"bos": model.bos_id(), "eos": model.eos_id(), "pad": model.pad_id(), "unk": model.unk_id()}
    facts = {
        "vocab_size": model.vocab_size(),
        **{f"{role}_id": number if number >= 0 else None for role, number in found.items()},
        "adds_bos": model.bos_id() >= 0,
        "named_tokens": {f"{role}_token": model.id_to_piece(number) for role, number in found.items() if number >= 0},
    }
    return {_MODEL: content}, facts


class SentencePiece(Reference):
    def __init__(self, files: dict[str, bytes], template: str | None) -> None:
        self.name = f"sentencepiece {version('sentencepiece')}"
        spec = _model_class().FromString(files[_MODEL])
        self.markers = {}
        for number, piece in enumerate(spec.pieces):
            # Gemma's turn markers are user-defined pieces, which sentencepiece finds in any text.
            is_markup = piece.type == _USER_DEFINED and looks_like_markup(piece.piece)
            if piece.type == _CONTROL or (is_markup and piece.piece in (template or "")):
                self.markers[piece.piece] = number
                piece.piece = alias(number)
                if template is not None:
                    piece.type = _USER_DEFINED
            elif piece.type == _UNKNOWN:
                piece.piece = alias(number)
        self.specials = set(self.markers)
        self._spec: bytes = spec.SerializeToString()
        self._model = sentencepiece.SentencePieceProcessor(model_proto=self._spec)
        self._marker_ids = set(self.markers.values())

    def encode_some(self, texts: list[str]) -> Sequence[Sequence[int]]:
        encoded = self._model.encode(texts, num_threads=1)
        # The space that the model puts before a text does not belong before a leading marker, such as BOS.
        return [ids[1:] if self._leads(text, ids) else ids for text, ids in zip(texts, encoded, strict=True)]

    def _leads(self, text: str, ids: list[int]) -> bool:
        markers = self._marker_ids
        return len(ids) > 1 and ids[0] not in markers and ids[1] in markers and text.startswith(alias(ids[1]))

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))

    def engine_model(self) -> bytes:
        return self._spec
